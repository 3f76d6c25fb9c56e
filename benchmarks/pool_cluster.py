"""Worker jobs beside dask-jobqueue and Parsl, on the lab's real Slurm. Needs what the cluster tests need.

python -m benchmarks.pool_cluster [--slurm VERSION] [tail | phases | even-phases | tiny | seventy]...
"""

import argparse
import json
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster import harness

WORKLOADS = ("tail", "phases", "even-phases", "tiny", "seventy")
POOLS = ("slurmkit", "slurmkit-tuned", "dask", "dask-tuned", "parsl", "parsl-tuned")
# Tasks only sleep, so pools share the cluster; but each starts its workers in a quiet moment of its own.
STAGGER_SECONDS = 25
WATCH = """while [[ ! -e stop ]]; do
  squeue -h -t running,completing -o "$EPOCHREALTIME %A %k" >>queue.log; sleep 0.1
done; rm stop"""


def run_pool(cluster, workload, pool, delay=0):
    time.sleep(delay)
    done = cluster.run(f"PYTHONPATH=/job/peers python pool_peers.py {workload} {pool}", timeout=900)
    return json.loads(done.stdout.splitlines()[-1])


def held_spans(cluster, comment):
    """When each job was first and last seen holding its CPUs."""
    spans = {}
    for seen, job, of in map(str.split, (cluster.folder / "queue.log").read_text().splitlines()):
        if of == comment:
            spans.setdefault(job, [float(seen), None])[1] = float(seen)
    return spans


def compare_holding(cluster, workload):
    with ThreadPoolExecutor(len(POOLS) + 1) as threads:
        threads.submit(cluster.run, WATCH, timeout=3600)
        runs = [threads.submit(run_pool, cluster, workload, pool, n * STAGGER_SECONDS) for n, pool in enumerate(POOLS)]
        try:
            reports = [run.result() for run in runs]
            cluster.run("while [[ $(squeue -h) ]]; do sleep 1; done", check=False)
        finally:
            cluster.write("stop", "")
    print(f"{workload:16}{'wall':>8}{'held':>8}{'jobs':>6}   held after its last task: median, most")
    for pool, report in zip(POOLS, reports):
        spans = held_spans(cluster, f"{workload}/{pool}")
        held = sum(last - first for first, last in spans.values())
        idle = [max(spans[job][1] - ended, 0) for job, ended in report["last_task"].items()]
        print(f"{pool:16}{report['wall']:8.1f}{held:8.0f}{len(spans):6}{statistics.median(idle):8.2f}{max(idle):8.2f}")


def compare_rates(cluster):
    for pool in POOLS:
        if pool not in ("slurmkit-tuned", "dask-tuned"):  # their tuning is of scaling alone
            report = run_pool(cluster, "tiny", pool)
            print(f"{pool:16}{report['rate']:12,.0f} tasks/s, timed on {report['tasks']:,}")


def seventy(cluster):
    shutil.copy(harness.CHECKOUT / "tests/cluster/pool_drivers/tail.py", cluster.folder)
    report = json.loads(cluster.run("python tail.py 70 120 5 2", timeout=1800).stdout)
    idle = report.pop("idle_seconds")
    print(f"{report}\n{len(idle)} idle jobs left the queue {idle[0]} to {idle[-1]} s after their last task; linger=2")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slurm", default="24.11", choices=harness.VERSIONS[1:])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    with harness.start(arguments.slurm) as cluster:
        shutil.copy(Path(__file__).with_name("pool_peers.py"), cluster.folder)
        if set(arguments.workloads) != {"seventy"}:
            install = "/opt/venv/bin/pip install -q --target /job/peers dask dask-jobqueue"
            harness.run_without_cluster(arguments.slurm, cluster.folder, install)
        for workload in arguments.workloads:
            if workload == "seventy":
                seventy(cluster)
            elif workload == "tiny":
                compare_rates(cluster)
            else:
                compare_holding(cluster, workload)


if __name__ == "__main__":
    main()
