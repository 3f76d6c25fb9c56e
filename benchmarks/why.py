"""`slurmkit why JOB` on a 1 GB log, beside grep -F. Exits 1 if a goal is missed.

It writes 1.1 GB to the temporary directory.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from goals import report

JOB = 79_512_345
LINES = (
    "_slurm_rpc_submit_batch_job: JobId={job} InitPrio={other} usec=560",
    "sched: Allocate JobId={job} NodeList=node{node} #CPUs=16 Partition=batch",
    "_job_complete: JobId={job} WEXITSTATUS 0",
    "_job_complete: JobId={job} done",
)
REQUEUE = (LINES[1], "requeue job JobId={job} due to failure of node node{node}", "Requeuing JobId={job}")


def lines_of(job, templates, rng):
    stamp = f"[2026-03-{rng.randint(1, 28):02}T{rng.randint(0, 23):02}:{rng.randint(0, 59):02}:07.{job % 1000:03}]"
    words = {"job": job, "other": rng.randint(1, 99999), "node": rng.randint(1, 999)}
    return "".join(f"{stamp} {template.format(**words)}\n" for template in templates)


def write_log(path, megabytes):
    """The job comes last, so that every line before it must be counted."""
    rng = random.Random(1)
    block = "".join(lines_of(job, LINES, rng) for job in range(79_400_000, 79_430_000)).encode()
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(block)
        file.write(lines_of(JOB, REQUEUE, rng).encode())


def measure(argv):
    """Seconds, and the output."""
    began = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        seconds = time.perf_counter() - began
    return seconds, printed


def peak_megabytes(argv):
    """Through a small parent, since a child's peak starts from its parent's."""
    code = "import os, sys; os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]); import resource as r; "
    code += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-c", code, *argv]).split()[-1]) * 1024 / 1e6


def main():
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in (100, 1000):
            path = Path(folder, f"{megabytes}.log")
            write_log(path, megabytes)
            why = [sys.executable, "-m", "slurmkit", "why", str(JOB), "--json", "--log", os.fspath(path)]
            rounds = [(measure(why), measure(["grep", "-F", str(JOB), path])) for _ in range(5)]
            assert json.loads(rounds[0][0][1])["requeues"][0]["cause"] == "node_failure"
            seconds[megabytes], grep = (min(one[which][0] for one in rounds) for which in (0, 1))
            peak = peak_megabytes(why)
            print(f"{megabytes:5} MB: why {seconds[megabytes]:.2f} s in {peak:.0f} MB, grep -F {grep:.2f} s")
    goals = [
        ("times grep -F", seconds[1000] / grep, 3),
        ("MB of memory", peak, 100),
        ("times as long for 10 times the log", seconds[1000] / seconds[100], 11),
    ]
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main())
