"""`slurmkit why` on a large array with its outputs, on real Slurm with accounting. Exits 1 if a goal is missed.

Run it as root from the top of the checkout: python -m benchmarks.why_array [controller]
With `controller`, every task really runs and the controller still has it. That takes many minutes.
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


# These tasks really run, and the controller keeps them.
REMEMBER = """printf '%s\\n' MinJobAge=86400 MaxArraySize=10001 MaxJobCount=20000 >>/etc/slurm/slurm.conf"""
TASK = f"""#!/bin/bash
for step in {{1..{LINES}}}; do
  echo "step $step: loss 0.$RANDOM, error $((step % 7))e-3"
  ((step == 9 && SLURM_ARRAY_TASK_ID % {CRASH_EVERY} == 1)) && sh -c 'kill -SEGV $$'
done
true
"""
UNTIL_RECORDED = "while [[ $(squeue -h) || $(sacct -nX -j {array} -s R,PD -S now -E now) ]]; do sleep 5; done"


def measure(cluster, array, tasks):
    """The median seconds and the most megabytes."""
    groups = json.loads(cluster.run(f"slurmkit why {array} --json").stdout)["verdict"]["tasks"]
    assert [group["count"] for group in groups] == [tasks // CRASH_EVERY, tasks - tasks // CRASH_EVERY]
    rounds = [json.loads(cluster.run(f"python time_it.py slurmkit why {array}").stdout) for _ in range(ROUNDS)]
    seconds, megabytes = statistics.median(one[0] for one in rounds), max(one[1] for one in rounds)
    print(f"{tasks:6} tasks: {seconds:.2f} s, {megabytes:.0f} MB")
    return seconds, megabytes


def in_accounting(cluster):
    cluster.run(usage.FIRST_TASK.replace("/dev/null", "/tmp/out-%A_%a"))
    cluster.run(f"{FORGET}\n{usage.FILL}", user="root", timeout=600)
    cluster.run(f"python {cluster.write('outputs.py', WRITE_OUTPUTS)}")
    for tasks in (usage.TASKS, usage.TASKS // 10):
        cluster.run(f"mariadb slurm_acct_db -e 'delete from lab_job_table where id_array_task >= {tasks}'", user="root")
        yield measure(cluster, 1, tasks)


def in_controller_too(cluster):
    script = cluster.write("task.sh", TASK)
    for tasks in (usage.TASKS, usage.TASKS // 10):
        array = cluster.run(f"sbatch --parsable -t 5 -o /tmp/out-%A_%a -a 0-{tasks - 1} {script}").stdout.strip()
        cluster.run(UNTIL_RECORDED.format(array=array), timeout=3600)
        yield measure(cluster, array, tasks)


def main():
    stage, setup = (in_controller_too, REMEMBER) if "controller" in sys.argv else (in_accounting, usage.SAMPLING)
    with harness.start(harness.WITH_ACCOUNTING, "wide", setup) as cluster:
        cluster.run(harness.ACCOUNTING, user="root", timeout=600)
        cluster.write("time_it.py", usage.TIME)
        (seconds, megabytes), tenth = stage(cluster)
    return report(
        ("seconds", seconds, 5),
        ("megabytes", megabytes, 200),
        ("times the seconds of a tenth of the tasks", seconds / tenth[0], 10),
    )


if __name__ == "__main__":
    sys.exit(main())
