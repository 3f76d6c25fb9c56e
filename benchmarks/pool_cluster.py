"""The pool beside release 0.1.0, dask and Parsl, on the lab's real Slurm. Needs what the cluster tests need.

python -m benchmarks.pool_cluster [--slurm VERSION] [--baseline COMMIT] [--pools A,B] [--rounds N] [WORKLOAD]...

The workloads are tail, phases, svd, stages, tiny, first, memory and seventy.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.pool_peers import GRAPHS, PHASES
from benchmarks.spread import spread
from tests.cluster import harness

RELEASED = "42031a6"
OURS = ("slurmkit", "released")
POOLS = (*OURS, "slurmkit-tuned", "dask_client", "dask", "dask-tuned", "parsl", "parsl-tuned")
GRAPH_POOLS = ("slurmkit", "baseline", "dask_client", "dask")
INSTALL_COMMIT = """set -e
mkdir {0}-source && tar -C {0}-source -xf {0}.tar
/opt/venv/bin/pip install -q --target /job/{0} './{0}-source[cluster]'"""
INSTALL_PEERS = "/opt/venv/bin/pip install -q --target /job/peers dask-jobqueue parsl"
# Tasks only sleep, so pools share the cluster; but each starts its workers in a moment of its own.
STAGGER_SECONDS = 15
WATCH = """: >queue.log; while [[ ! -e stop ]]; do
  squeue -h -t running,completing -o "$EPOCHREALTIME %A %k" >>queue.log; sleep 0.1
done; rm stop"""
FIRST_RESULT = """import sys, time
began = time.perf_counter()
import slurmkit
with slurmkit.Executor(2, where=sys.argv[1]) as pool:
    pool.submit(int).result()
    print(time.perf_counter() - began)"""
SUBMISSIONS = {"local": "", "allocation": "salloc -Q -N2", "jobs": ""}


def run_python(cluster, pool, arguments, submission=""):
    """Returns the JSON that it printed last."""
    folders = {"slurmkit": "", "dask_client": "", "released": "/job/released", "baseline": "/job/baseline"}
    folder = folders.get(pool.partition("-")[0], "/job/peers")
    paths = f"PYTHONPATH={folder} PATH={folder}/bin:$PATH" if folder else ""
    done = cluster.run(f"{paths} {submission} python {arguments}", timeout=900)
    return json.loads(done.stdout.splitlines()[-1])


def wait_for_empty_queue(cluster):
    cluster.run("while [[ $(squeue -h) ]]; do sleep 0.5; done", check=False)


def held_spans(cluster):
    """By their comment, when each of those jobs was first and last seen holding its CPUs."""
    spans = {}
    for seen, job, comment in map(str.split, (cluster.folder / "queue.log").read_text().split("\n")[:-1]):
        spans.setdefault(comment, {}).setdefault(job, [float(seen), None])[1] = float(seen)
    return spans


def holding(report, spans):
    """The wall time, the time for which jobs were held, and the medians of that before and after their tasks."""
    by_job = {}
    for job, *times in report["tasks"]:
        by_job.setdefault(job, []).extend(times)
    before = [min(times) - spans[job][0] for job, times in by_job.items()]
    after = [max(spans[job][1] - max(times), 0) for job, times in by_job.items()]
    held = sum(last - first for first, last in spans.values())
    return report["wall"], held, *(statistics.median(each) for each in (before, after) if each)


def compare_holding(cluster, workloads, pools, rounds):
    """Start one run after another, in a shuffled order, since a pool's neighbours slow the start of its workers."""
    cases = [(load, pool) for load in workloads for pool in pools if load in PHASES or pool in GRAPH_POOLS]
    runs = [(*case, turn) for turn in range(rounds) for case in random.Random(turn).sample(cases, len(cases))]

    def run(number):
        time.sleep(number * STAGGER_SECONDS)
        workload, pool, _ = runs[number]
        report = run_python(cluster, pool, f"pool_peers.py {workload} {pool} {number}")
        cluster.run(f"while squeue -h -o %k | grep -qx {number}; do sleep 1; done")
        figures = holding(report, held_spans(cluster)[str(number)])
        # At once, so that a later run's failure does not lose it. A high load makes the figures worthless.
        print(workload, pool, *(f"{each:.1f}" for each in figures), f"load {os.getloadavg()[0]:.0f}", flush=True)
        return figures

    with ThreadPoolExecutor(len(runs) + 1) as threads:
        threads.submit(cluster.run, WATCH, timeout=7200)
        try:
            figures = dict(zip(runs, threads.map(run, range(len(runs)))))
        finally:
            cluster.write("stop", "")
    print(f"{'':24}{'wall':24}{'held':24}{'before a first task':24}after a last task")
    for workload, pool in cases:
        columns = zip(*(figures[workload, pool, turn] for turn in range(rounds)))
        print(f"{workload:8}{pool:16}" + "".join(f"{spread(column, '.1f'):24}" for column in columns), flush=True)


def compare_rates(cluster, pools, count):
    pools = [pool for pool in pools if pool not in ("slurmkit-tuned", "dask-tuned")]  # those tune only scaling
    rounds = [
        {pool: run_python(cluster, pool, f"pool_peers.py tiny {pool} tiny") for pool in pools} for _ in range(count)
    ]
    for way in ("futures", "map"):
        print(f"{way:16}{'tasks a second':40}slurmkit's ratio to it")
        for pool in pools:
            rates = [each[pool][way] for each in rounds]
            ratios = [each["slurmkit"][way] / each[pool][way] for each in rounds]
            print(f"{pool:16}{spread(rates, ',.0f'):40}{spread(ratios)}")


def compare_first_results(cluster):
    script = cluster.write("first.py", FIRST_RESULT)
    print(f"{'first result':16}{OURS[0]:24}{OURS[1]:24}ratio")
    for where, submission in SUBMISSIONS.items():
        rounds = []
        for _ in range(12):
            rounds.append([run_python(cluster, pool, f"{script} {where}", submission) for pool in OURS])
            wait_for_empty_queue(cluster)
        ours, theirs = zip(*rounds[1:])
        print(f"{where:16}{spread(ours):24}{spread(theirs):24}{spread([our / their for our, their in rounds[1:]])}")


def compare_memory(cluster):
    for where in ("local", "allocation"):
        for pool in OURS:
            rounds = [run_python(cluster, pool, f"pool_memory.py {where}", SUBMISSIONS[where]) for _ in range(3)]
            print(f"{pool}, {where}")
            for figure in rounds[0]:
                print(f"  {figure:48}{spread([each[figure] for each in rounds], '.1f')}")


def seventy(cluster):
    shutil.copy(harness.CHECKOUT / "tests/cluster/pool_drivers/tail.py", cluster.folder)
    report = json.loads(cluster.run("python tail.py 70 120 5 2", timeout=1800).stdout)
    idle = report.pop("idle_seconds")
    print(f"{report}\n{len(idle)} idle jobs left the queue {idle[0]} to {idle[-1]} s after their last task; linger=2")


HOLDING = (*PHASES, *GRAPHS)
OTHERS = {"first": compare_first_results, "memory": compare_memory, "seventy": seventy}
WORKLOADS = (*HOLDING, "tiny", *OTHERS)


def install(cluster, name, commit):
    archive = ["git", "archive", "--output", cluster.folder / f"{name}.tar", commit]
    subprocess.run(archive, cwd=harness.CHECKOUT, check=True)
    harness.run_without_cluster(cluster.version, cluster.folder, INSTALL_COMMIT.format(name))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slurm", default="24.11", choices=harness.VERSIONS[1:])  # Parsl needs Python 3.10
    parser.add_argument("--baseline", metavar="COMMIT", help="also measure that commit's Executor")
    parser.add_argument("--pools", default=",".join(POOLS))
    parser.add_argument("--rounds", type=int, help="by default 5 for tiny, and 3 for the workloads that hold workers")
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    workloads, pools = arguments.workloads, arguments.pools.split(",") + ["baseline"] * bool(arguments.baseline)
    with harness.start(arguments.slurm) as cluster:
        for name in ("pool_peers.py", "pool_graphs.py", "pool_memory.py"):
            shutil.copy(Path(__file__).with_name(name), cluster.folder)
        if set(workloads) != {"seventy"}:
            harness.run_without_cluster(arguments.slurm, cluster.folder, INSTALL_PEERS)
            if "released" in pools or {"first", "memory"} & set(workloads):
                install(cluster, "released", RELEASED)
        if arguments.baseline:
            install(cluster, "baseline", arguments.baseline)
        if held := [workload for workload in HOLDING if workload in workloads]:
            compare_holding(cluster, held, pools, arguments.rounds or 3)
        if "tiny" in workloads:
            compare_rates(cluster, pools, arguments.rounds or 5)
        for workload in filter(OTHERS.__contains__, workloads):
            OTHERS[workload](cluster)


if __name__ == "__main__":
    main()
