"""The pool beside release 0.1.0, dask and Parsl, on the lab's real Slurm. Needs what the cluster tests need.

python -m benchmarks.pool_cluster [--slurm VERSION] [tail | phases | tiny | first | memory | seventy]...
"""

import argparse
import json
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.spread import spread
from tests.cluster import harness

RELEASED = "42031a6"
OURS = ("slurmkit", "released")
POOLS = (*OURS, "slurmkit-tuned", "dask", "dask-tuned", "parsl", "parsl-tuned")
INSTALL = """set -e
mkdir source && tar -C source -xf released.tar
/opt/venv/bin/pip install -q --target /job/released './source[cluster]'
/opt/venv/bin/pip install -q --target /job/peers dask-jobqueue parsl"""
# Tasks only sleep, so pools share the cluster; but each starts its workers in a quiet moment of its own.
STAGGER_SECONDS = 14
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
    folder = {"slurmkit": "", "released": "/job/released"}.get(pool.partition("-")[0], "/job/peers")
    paths = f"PYTHONPATH={folder} PATH={folder}/bin:$PATH" if folder else ""
    done = cluster.run(f"{paths} {submission} python {arguments}", timeout=900)
    return json.loads(done.stdout.splitlines()[-1])


def wait_for_empty_queue(cluster):
    cluster.run("while [[ $(squeue -h) ]]; do sleep 0.5; done", check=False)


def held_spans(cluster, comment):
    """When each job was first and last seen holding its CPUs."""
    spans = {}
    for seen, job, of in map(str.split, (cluster.folder / "queue.log").read_text().splitlines()):
        if of == comment:
            spans.setdefault(job, [float(seen), None])[1] = float(seen)
    return spans


def hold_once(cluster, workload, pools):
    """By pool: the wall time, the time for which jobs were held, and the median of that after their last tasks."""

    def run(pool):
        time.sleep(pools.index(pool) * STAGGER_SECONDS)
        return run_python(cluster, pool, f"pool_peers.py {workload} {pool}")

    with ThreadPoolExecutor(len(pools) + 1) as threads:
        threads.submit(cluster.run, WATCH, timeout=3600)
        try:
            reports = list(threads.map(run, pools))
            wait_for_empty_queue(cluster)
        finally:
            cluster.write("stop", "")
    figures = {}
    for pool, report in zip(pools, reports):
        spans = held_spans(cluster, f"{workload}/{pool}")
        idle = [max(spans[job][1] - ended, 0) for job, ended in report["last_task"].items()]
        figures[pool] = report["wall"], sum(last - first for first, last in spans.values()), statistics.median(idle)
    return figures


def compare_holding(cluster, workload):
    # The first to start has the quietest machine, so the order changes.
    rounds = [hold_once(cluster, workload, POOLS[turn:] + POOLS[:turn]) for turn in (0, 1, 3)]
    print(f"{workload:16}{'wall':24}{'held':24}held after a worker's last task")
    for pool in POOLS:
        wall, held, idle = zip(*(figures[pool] for figures in rounds))
        print(f"{pool:16}{spread(wall, '.0f'):24}{spread(held, '.0f'):24}{spread(idle, '.1f')}")


def compare_rates(cluster, workload):
    pools = [pool for pool in POOLS if pool not in ("slurmkit-tuned", "dask-tuned")]  # those tune only scaling
    rounds = [{pool: run_python(cluster, pool, f"pool_peers.py tiny {pool}") for pool in pools} for _ in range(5)]
    for way in ("futures", "map"):
        print(f"{way:16}{'tasks a second':40}slurmkit's ratio to it")
        for pool in pools:
            rates = [each[pool][way] for each in rounds]
            ratios = [each["slurmkit"][way] / each[pool][way] for each in rounds]
            print(f"{pool:16}{spread(rates, ',.0f'):40}{spread(ratios)}")


def compare_first_results(cluster, workload):
    script = cluster.write("first.py", FIRST_RESULT)
    print(f"{'first result':16}{OURS[0]:24}{OURS[1]:24}ratio")
    for where, submission in SUBMISSIONS.items():
        rounds = []
        for _ in range(12):
            rounds.append([run_python(cluster, pool, f"{script} {where}", submission) for pool in OURS])
            wait_for_empty_queue(cluster)
        ours, theirs = zip(*rounds[1:])
        print(f"{where:16}{spread(ours):24}{spread(theirs):24}{spread([our / their for our, their in rounds[1:]])}")


def compare_memory(cluster, workload):
    for where in ("local", "allocation"):
        for pool in OURS:
            rounds = [run_python(cluster, pool, f"pool_memory.py {where}", SUBMISSIONS[where]) for _ in range(3)]
            print(f"{pool}, {where}")
            for figure in rounds[0]:
                print(f"  {figure:48}{spread([each[figure] for each in rounds], '.1f')}")


def seventy(cluster, workload):
    shutil.copy(harness.CHECKOUT / "tests/cluster/pool_drivers/tail.py", cluster.folder)
    report = json.loads(cluster.run("python tail.py 70 120 5 2", timeout=1800).stdout)
    idle = report.pop("idle_seconds")
    print(f"{report}\n{len(idle)} idle jobs left the queue {idle[0]} to {idle[-1]} s after their last task; linger=2")


WORKLOADS = {
    "tiny": compare_rates,
    "first": compare_first_results,
    "memory": compare_memory,
    "tail": compare_holding,
    "phases": compare_holding,
    "seventy": seventy,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slurm", default="24.11", choices=harness.VERSIONS[1:])  # Parsl needs Python 3.10
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    with harness.start(arguments.slurm) as cluster:
        for name in ("pool_peers.py", "pool_memory.py"):
            shutil.copy(Path(__file__).with_name(name), cluster.folder)
        if set(arguments.workloads) != {"seventy"}:
            archive = ["git", "archive", "--output", cluster.folder / "released.tar", RELEASED]
            subprocess.run(archive, cwd=harness.CHECKOUT, check=True)
            harness.run_without_cluster(arguments.slurm, cluster.folder, INSTALL)
        for workload in arguments.workloads:
            WORKLOADS[workload](cluster, workload)


if __name__ == "__main__":
    main()
