"""A pool whose workers fall silent, with its timers shortened. Prints the task's attempts and outcome.

python silent.py WHERE suspended|hung RETRIES NAME. To be suspended, the task writes its job's id to NAME.
"""

import os
import signal
import sys
from pathlib import Path

from behaviour import count_run, wait_until

import slurmkit
from slurmkit.pool.placements import background
from slurmkit.pool.transport import driver

driver.SILENCE_SECONDS = 8
background.POLL_RANGE_SECONDS = (0.5, 1)
where, fault, retries, name = sys.argv[1:]


def work():
    if count_run(f"{name}.runs") == 1 and fault == "hung":
        os.kill(os.getppid(), signal.SIGSTOP)
    elif fault == "suspended":
        Path(name).write_text(os.environ["SLURM_JOB_ID"])
        wait_until(Path(f"{name}.resumed").exists)
    return "done"


with slurmkit.Executor(1, where=where, retries=int(retries)) as pool:
    future = pool.submit(work)
print(len(Path(f"{name}.runs").read_text()), future.exception() or future.result())
