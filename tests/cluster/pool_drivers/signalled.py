"""Send USR1 to a pool's running tasks: one that handles it, one that does not, and a program that does not.

python signalled.py WHERE HOW, where HOW is scancel's options, or the --signal that Slurm is to send by itself.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from behaviour import count_run, wait_until
from warned import has_signal_step

import slurmkit

where, how = sys.argv[1:]
is_timed = how.startswith("--signal=USR1@")


def work(name, folder):
    caught = []
    if name == "handles":
        signal.signal(signal.SIGUSR1, lambda *_: caught.append(count_run(folder / "caught")))
    count_run(folder / f"began-{name}-{os.environ['SLURM_JOB_ID']}")
    if name == "program":
        return subprocess.call(["sh", "-c", "until [ -e done ]; do sleep 0.2; done"], cwd=folder)
    wait_until((folder / "done").exists, 300)
    return len(caught)


def is_listening(job):
    """A worker job has a step for that."""
    return where != "jobs" or "--batch" in how or has_signal_step(job)


options = {"sbatch": [how, "--time=10"] if is_timed else []} if where == "jobs" else {}
with tempfile.TemporaryDirectory(dir=".") as name, slurmkit.Executor(3, where=where, **options) as pool:
    folder = Path(name).resolve()
    futures = [pool.submit(work, name, folder) for name in ("handles", "ignores", "program")]
    wait_until(lambda: len(list(folder.glob("began-*"))) == 3)
    if not is_timed:
        jobs = {path.name.rpartition("-")[2] for path in folder.glob("began-*")}
        wait_until(lambda: all(map(is_listening, jobs)))
        time.sleep(1)
        subprocess.run(["scancel", *how.split(), *jobs], check=True)
    wait_until((folder / "caught").exists)
    time.sleep(2)  # for any harm to show
    (folder / "done").touch()
    print([future.result() for future in futures], pool.summary().retries, pool.submit(abs, -1).result())
