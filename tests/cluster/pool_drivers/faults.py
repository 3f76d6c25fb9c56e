"""Each way in which Slurm can take a worker away, done to a task's first attempt. Prints the outcomes, as JSON.

python faults.py RETRIES NODE FAULT...
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import slurmkit


def suffer(fault, folder):
    with open(folder / fault, "a") as attempts:
        attempts.write("x")
        if attempts.tell() > 1:
            return "survived"
    job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    assert "Requeue=0" in subprocess.check_output(["scontrol", "show", "job", job], text=True)
    if fault == "cancelled":
        subprocess.run(["scancel", job], check=True)
    elif fault == "killed":
        os.kill(os.getppid(), signal.SIGKILL)
    elif fault == "preempted":
        node = os.environ["SLURMD_NODENAME"]
        urgent = ["sbatch", "-Q", "-p", "urgent", "-w", node, "--exclusive", "--mem=100", "-o", os.devnull, "--wrap=:"]
        subprocess.run(urgent, env=slurmkit.clean_env(), check=True)
    elif fault == "out_of_memory":
        hoard = b"x" * (600 << 20)  # noqa: F841
    elif fault == "out_of_time":
        subprocess.run(["scontrol", "update", f"JobId={job}", "EndTime=now+1"], check=True)
    time.sleep(300)
    return "nothing happened"


def outcome(future):
    return f"{type(error).__name__}: {error}" if (error := future.exception()) else future.result()


retries, faults = int(sys.argv[1]), sys.argv[3:]
with tempfile.TemporaryDirectory(dir=".") as name:
    folder, resolved = Path(name).resolve(), []
    with slurmkit.Executor(where="jobs", retries=retries, memory_per_worker="400M", sbatch=["-w", sys.argv[2]]) as pool:
        futures = {fault: pool.submit(suffer, fault, folder) for fault in faults}
        for future in futures.values():
            future.add_done_callback(resolved.append)
    assert len(resolved) == len(futures)
    print(json.dumps({fault: [len((folder / fault).read_text()), outcome(futures[fault])] for fault in faults}))
