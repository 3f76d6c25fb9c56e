"""`slurmkit why JOB` on a 1 GB log, beside grep -F, and on a job that was requeued many times.

It writes 1.1 GB to the temporary directory, and exits 1 if a goal is missed.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from goals import report

JOB = 79_512_345
WHY = [sys.executable, "-m", "slurmkit", "why", str(JOB), "--json"]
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


def write_requeues(folder, count):
    """One job's attempts on eight nodes in turn, in the controller's log and the nodes'."""
    logs = {name: [] for name in ("slurmctld", *(f"slurmd-node{node}" for node in range(8)))}
    for attempt in range(count):
        node, began = attempt % 8, datetime(2026, 1, 1) + timedelta(seconds=400 * attempt + attempt * attempt % 90)
        stopped = f"[{JOB}.batch] error: *** JOB {JOB} ON node{node} CANCELLED AT {began:%FT%T} DUE TO NODE FAILURE ***"
        for name, seconds, text in (
            ("slurmctld", 0, REQUEUE[0]),
            (f"slurmd-node{node}", 0, f"Launching batch job {JOB} for UID 1000"),
            ("slurmctld", 60, f"error: Nodes node{node} not responding, setting DOWN"),
            ("slurmctld", 60, REQUEUE[1]),
            (f"slurmd-node{node}", 60, stopped),
            ("slurmctld", 61, REQUEUE[2]),
        ):
            logs[name].append(f"[{began + timedelta(seconds=seconds):%FT%T}] {text.format(job=JOB, node=node)}\n")
    for name, lines in logs.items():
        Path(folder, f"{name}.log").write_text("".join(lines))
    return [f"--log={folder}/{name}.log" for name in logs]


def requeue_goals():
    seconds, peak = {}, {}
    for count in (100, 1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            why = [*WHY, *write_requeues(folder, count)]
            rounds = [measure(why) for _ in range(3)]
            assert [one["cause"] for one in json.loads(rounds[0][1])["requeues"]] == ["node_failure"] * count
            seconds[count], peak[count] = min(took for took, _ in rounds), peak_megabytes(why)
            print(f"{count:6} requeues: {seconds[count]:.2f} s in {peak[count]:.0f} MB")
    return [
        (f"times the {what} for 10 times the requeues", max(of[1000] / of[100], of[10_000] / of[1000]), 10)
        for what, of in (("time", seconds), ("memory", peak))
    ]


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
            why = [*WHY, "--log", os.fspath(path)]
            rounds = [(measure(why), measure(["grep", "-F", str(JOB), path])) for _ in range(5)]
            assert json.loads(rounds[0][0][1])["requeues"][0]["cause"] == "node_failure"
            seconds[megabytes], grep = (min(one[which][0] for one in rounds) for which in (0, 1))
            peak = peak_megabytes(why)
            print(f"{megabytes:5} MB: why {seconds[megabytes]:.2f} s in {peak:.0f} MB, grep -F {grep:.2f} s")
    goals = [
        ("times grep -F", seconds[1000] / grep, 1.5),
        ("MB of memory", peak, 100),
        ("times as long for 10 times the log", seconds[1000] / seconds[100], 11),
    ]
    return report(*goals, *requeue_goals())


if __name__ == "__main__":
    sys.exit(main())
