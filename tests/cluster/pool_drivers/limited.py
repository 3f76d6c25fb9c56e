"""Run a task in a worker's job, and print its result or its error. python limited.py OPTIONS [FILLER]

OPTIONS are the pool's, as a Python dict. FILLER is a job to cancel once the pool has looked at the limit that it fills.
With - for FILLER, the driver stops waiting then.
"""

import ast
import subprocess
import sys

from behaviour import wait_until

import slurmkit
from slurmkit.pool.placements import job_limits

options, *filler = sys.argv[1:]
looks = []


def counted(function):
    def call(*arguments):
        looks.append(why := function(*arguments))
        return why

    return call


job_limits.why_never_starts = counted(job_limits.why_never_starts)
job_limits.why_never_accepted = counted(job_limits.why_never_accepted)
with slurmkit.Executor(1, where="jobs", **ast.literal_eval(options)) as pool:
    future = pool.submit(str, "ran")
    if filler:
        wait_until(lambda: looks)
        if filler == ["-"]:
            print("waits", looks)
            pool.shutdown(cancel_futures=True)
            sys.exit()
        subprocess.run(["scancel", *filler], check=True)
    print(repr(future.exception()) if future.exception() else future.result(), looks if filler else "")
