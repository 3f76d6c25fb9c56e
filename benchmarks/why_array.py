"""`slurmkit why` on a large array with its outputs, on real Slurm with accounting. Exits 1 if a goal is missed.

Run it as root from the top of the checkout: python -m benchmarks.why_array
"""

import json
import statistics
import sys

from benchmarks import usage
from benchmarks.goals import report
from tests.cluster import harness

ROUNDS, LINES, CRASH_EVERY = 5, 100, 50
# Every task exited with 0, so each output must be read to find those that crashed.
WRITE_OUTPUTS = f"""
for task in range({usage.TASKS}):
    lines = [f"step {{step}}: loss {{1 / (task + step + 1):.6f}}, error {{step % 7}}e-3" for step in range({LINES})]
    if task % {CRASH_EVERY} == 1:
        lines.insert(9, f"/var/spool/slurm/job{{task + 1:05}}/slurm_script: line 3: 99 Segmentation fault      solver")
    print(*lines, sep="\\n", file=open(f"/tmp/out-1_{{task}}", "w"))
"""
FORGET = (
    "echo MinJobAge=2 >>/etc/slurm/slurm.conf; scontrol reconfigure; while [[ $(squeue -h -t all) ]]; do sleep 1; done"
)


def measure(cluster, tasks):
    """The median seconds and the most megabytes, with only that many of the tasks on record."""
    cluster.run(f"mariadb slurm_acct_db -e 'delete from lab_job_table where id_array_task >= {tasks}'", user="root")
    groups = json.loads(cluster.run("slurmkit why 1 --json").stdout)["verdict"]["tasks"]
    assert [group["count"] for group in groups] == [tasks // CRASH_EVERY, tasks - tasks // CRASH_EVERY]
    rounds = [json.loads(cluster.run("python time_it.py slurmkit why 1").stdout) for _ in range(ROUNDS)]
    seconds, megabytes = statistics.median(one[0] for one in rounds), max(one[1] for one in rounds)
    print(f"{tasks:6} tasks: {seconds:.2f} s, {megabytes:.0f} MB")
    return seconds, megabytes


def main():
    with harness.start(harness.WITH_ACCOUNTING, "wide", usage.SAMPLING) as cluster:
        cluster.run(harness.ACCOUNTING, user="root", timeout=600)
        cluster.run(usage.FIRST_TASK.replace("/dev/null", "/tmp/out-%A_%a"))
        cluster.run(f"{FORGET}\n{usage.FILL}", user="root", timeout=600)
        cluster.write("time_it.py", usage.TIME)
        cluster.run(f"python {cluster.write('outputs.py', WRITE_OUTPUTS)}")
        (seconds, megabytes), tenth = (measure(cluster, tasks) for tasks in (usage.TASKS, usage.TASKS // 10))
    return report(
        ("seconds", seconds, 5),
        ("megabytes", megabytes, 200),
        ("times the seconds of a tenth of the tasks", seconds / tenth[0], 10),
    )


if __name__ == "__main__":
    sys.exit(main())
