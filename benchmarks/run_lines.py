"""`slurmkit run` on 10,000 short lines, beside xargs, GNU parallel and HyperQueue: python -m benchmarks.run_lines

Run it as root: HyperQueue listens on every interface, so it gets a network namespace of its own.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import slurmkit
from benchmarks.goals import report
from benchmarks.spread import spread

LINES, ROUNDS = 10_000, 3
PLAIN, WITH_A_SHELL = "true", "true >/dev/null"
HYPERQUEUE = """import os, sys
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
workers, *command = sys.argv[1:]
with LocalCluster(server_dir=os.path.abspath("hq-server"), worker_config=WorkerConfig(cores=int(workers))) as cluster:
    job, client = Job(), cluster.client()
    for line in sys.stdin.read().splitlines():
        job.program([*command, line], stdout=None, stderr=None)
    assert client.wait_for_jobs([client.submit(job)])
"""
ALONE = ["unshare", "-n", "-u", "sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "sh"]


def commands(line):
    """Each tool starts a plain line's program directly if it can, and gives any other line to bash."""
    workers, shell = str(slurmkit.workers()), [] if line == PLAIN else ["bash", "-c"]
    xargs = ["xargs", "-P", workers, "-d", "\\n", "-n", "1"]
    return {
        "slurmkit run": [sys.executable, "-m", "slurmkit", "run", "-j", workers, "--journal", "journal", "-"],
        "xargs": [*xargs, *(shell or [PLAIN])],
        "xargs sh -c": [*xargs, "sh", "-c"],
        "GNU parallel": ["parallel", "--will-cite", "-j", workers],
        "HyperQueue": [*ALONE, sys.executable, "-c", HYPERQUEUE, workers, *shell],
    }


def seconds(command, line):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "lines"), "w+") as lines:
        lines.write(f"{line}\n" * LINES)
        lines.seek(0)
        began = time.perf_counter()
        subprocess.run(command, stdin=lines, cwd=folder, capture_output=True, timeout=1800, check=True)
        return time.perf_counter() - began


def main():
    goals = []
    for line in (PLAIN, WITH_A_SHELL):
        rounds = [{name: seconds(command, line) for name, command in commands(line).items()} for _ in range(ROUNDS)]
        print(f"{LINES} lines of `{line}`: seconds, and the ratio of slurmkit's to them")
        for name in rounds[0]:
            ratios = [each["slurmkit run"] / each[name] for each in rounds]
            print(f"  {name:14}{spread([each[name] for each in rounds], '.1f'):24}{spread(ratios)}")
            if most := {"xargs": 1.2, "GNU parallel": 1, "HyperQueue": 1}.get(name):
                goals.append((f"times {name} on `{line}`", statistics.median(ratios), most))
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main())
