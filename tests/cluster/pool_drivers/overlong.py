"""Run a task that its first job's time limit ends, and print how often it began, and its outcome.

python overlong.py WHEN, where WHEN is `early` or `late` in the life of that job.
"""

import sys
import time
from pathlib import Path

from behaviour import count_run

import slurmkit
from slurmkit.pool.placements.losses import EARLY_SECONDS

runs = Path(f"{sys.argv[1]}.runs").resolve()


def work():
    if count_run(runs) == 1:
        time.sleep(600)
    return "done"


with slurmkit.Executor(1, where="jobs", sbatch=["--time=1"], linger=600) as pool:
    if sys.argv[1] == "late":
        pool.submit(int).result()
        time.sleep(EARLY_SECONDS + 1)
    future = pool.submit(work)
    outcome = repr(future.exception()) if future.exception() else future.result()
print(len(runs.read_text()), outcome)
