"""Lose a worker's job or step, and print the kind of the cause. python lost.py WHERE FAULT"""

import os
import signal
import subprocess
import sys
import time

import slurmkit
from slurmkit.pool.placements.placement import Placement

where, fault = sys.argv[1:]
dismiss = Placement.dismiss


def tell(placement, group, cause):
    print(cause.kind.name)
    dismiss(placement, group, cause)


def work():
    job = os.environ["SLURM_JOB_ID"]
    if fault == "cancelled":
        target = job if where == "jobs" else f"{job}.{os.environ['SLURM_STEP_ID']}"
        # scancel is in the step that it ends, and may be killed first. The task must not end because of that.
        if (status := subprocess.call(["scancel", target])) > 0:
            raise RuntimeError(f"scancel exited with {status}")
    elif fault == "killed":
        os.kill(os.getppid(), signal.SIGKILL)
    elif fault == "memory":
        os.kill(os.getppid(), signal.SIGSTOP)  # or the agent would end this task before Slurm ends the job
    held = b"x" * (400 << 20) if fault == "memory" else b""
    time.sleep(300)
    return len(held)


Placement.dismiss = tell
with slurmkit.Executor(1, where=where, retries=0, sbatch=["--mem=300"]) as pool:
    print(repr(pool.submit(work).exception()), file=sys.stderr)
