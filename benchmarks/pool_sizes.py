"""Tasks of skewed memory and of mixed CPUs, beside the peers: python -m benchmarks.pool_sizes [memory] [cpus]

Tasks hold their memory and sleep, so a small machine stands for a node of 16 CPUs. Each contender runs in a network
namespace that has only loopback, since the peers listen on every interface. That needs root.
"""

import argparse
import heapq
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.goals import report

CPUS, NODE_MIB, SHARE_MIB, TASKS, SECONDS = 16, 1500, 25, 100, 1.0
# The shares of memory that a task needs, from 1 to 20.
SKEWS = {
    "one in ten is large": lambda draw: 20 if draw.random() < 0.1 else 1,
    "Pareto": lambda draw: min(draw.paretovariate(1.0), 20),
    "even": lambda draw: draw.uniform(1, 20),
}
MIXES = {"1 to 8 CPUs": lambda draw: draw.randint(1, 8), "a few of 16": lambda draw: draw.choice([1] * 8 + [2, 4, 16])}
MIXED_TASKS = 50
CONTENDERS = Path(__file__).with_name("pool_sizes_peers.py")


def first_fit(tasks):
    """Return how long it takes to start each task as soon as it fits, at no cost."""
    waiting, running, free, now = list(tasks), [], CPUS, 0.0
    while waiting or running:
        for cpus, seconds in list(waiting):
            if cpus <= free:
                waiting.remove((cpus, seconds))
                heapq.heappush(running, (now + seconds, cpus))
                free -= cpus
        now, cpus = heapq.heappop(running)
        free += cpus
    return now


def _rss_mib(process):
    try:
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) >> 20
    except psutil.Error:
        return 0


def measure(contender, tasks):
    """Return a contender's seconds, and the most MiB that its processes were seen to hold together."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slurm.conf").write_text(
            "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill"
        )
        # As in a batch job at a site where Slurm polls memory.
        job = f"ulimit -m {NODE_MIB << 10}; export SLURM_JOB_ID=1 SLURM_TASK_PID=$$ SLURM_CONF=$PWD/slurm.conf"
        script = f'ip link set lo up; {job if contender.startswith("slurmkit") else ":"}; exec "$@"'
        command = [
            "unshare",
            "--net",
            "sh",
            "-c",
            f"sh -c '{script}' sh \"$@\"; true",
            "sh",
            sys.executable,
            CONTENDERS,
        ]
        arguments = [contender, json.dumps([CPUS, NODE_MIB, tasks])]
        environ, most = {**os.environ, "SLURMKIT_CPUS": str(CPUS)}, 0
        with Path(folder, "log").open("w+") as log:
            process = psutil.Popen(
                [*command, *arguments], cwd=folder, env=environ, stdout=log, stderr=subprocess.STDOUT
            )
            while process.poll() is None:
                most = max(most, _rss_mib(process))
                time.sleep(0.2)
            if not Path(folder, "seconds").exists():
                raise SystemExit(f"{contender} failed:\n{Path(log.name).read_text()[-3000:]}")
        return float(Path(folder, "seconds").read_text()), most


def skewed_memory(rounds):
    goals = []
    for name, shares in SKEWS.items():
        rows = {"slurmkit": [], "slurmkit_for_the_largest": []}
        for seed in range(rounds):
            draw = random.Random(f"{name} {seed}")
            tasks = [(round(shares(draw) * SHARE_MIB), SECONDS) for _ in range(TASKS)]
            for contender, row in rows.items():
                row.append(measure(contender, tasks))
        for contender, row in rows.items():
            print(f"{name}, {contender}: {', '.join(f'{seconds:.1f} s in {mib} MiB' for seconds, mib in row)}")
        ratio = statistics.median(ours / theirs for (ours, _), (theirs, _) in zip(*rows.values()))
        goals.append((f"times the time of a pool for the largest: {name}", ratio, 0.5))
    return goals


def mixed_cpus(rounds):
    goals = []
    for name, cpus in MIXES.items():
        rows = {contender: [] for contender in ("slurmkit_cpus", "dask", "executorlib", "hyperqueue")}
        for seed in range(rounds):
            draw = random.Random(f"{name} {seed}")
            tasks = [(cpus(draw), draw.uniform(0.5, 2.5)) for _ in range(MIXED_TASKS)]
            for contender, row in rows.items():
                row.append(measure(contender, tasks)[0] / first_fit(tasks))
        for contender, row in rows.items():
            print(f"{name}, {contender}: {', '.join(f'{ratio:.2f}' for ratio in row)} times first fit")
        ours, *peers = map(statistics.median, rows.values())
        goals += [(f"times first fit: {name}", ours, 1.15), (f"times the best peer: {name}", ours / min(peers), 1)]
    return goals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "cpus"], help="memory, cpus or both")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    goals = skewed_memory(options.rounds) if "memory" in options.parts else []
    return report(*goals, *(mixed_cpus(options.rounds) if "cpus" in options.parts else []))


if __name__ == "__main__":
    sys.exit(main())
