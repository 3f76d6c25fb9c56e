"""`slurmkit why JOB` with 5,000 jobs queued, beside a plain squeue, on real Slurm. Exits 1 if a goal is missed.

Run it as root from the top of the checkout: python -m benchmarks.why_queue
"""

import json
import sys

from benchmarks.goals import report
from tests.cluster import harness
from tests.cluster.asking_why import SLEEP, Scenes

VERSION, QUEUED, ROUNDS = "24.11", 5000, 15
# Scheduling 5,000 jobs every second would keep the controller busier than any question does.
SETUP = "sed -i 's/batch_sched_delay.*/default_queue_depth=10000,bf_interval=600/' /etc/slurm/slurm.conf"
TIMER = f"""
import json, statistics, subprocess, sys, time
commands, seconds = json.loads(sys.argv[1]), {{}}
for _ in range({ROUNDS}):
    for name, argv in commands.items():
        began = time.perf_counter()
        subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
        seconds.setdefault(name, []).append(time.perf_counter() - began)
print(json.dumps({{name: statistics.median(times) for name, times in seconds.items()}}))
"""


def main():
    with harness.start(VERSION, "wide", SETUP) as cluster:
        scenes = Scenes(cluster)
        scenes.submit("exit_code", "-o /dev/null", "false")
        scenes.wait_until("exit_code", "FAILED")
        scenes.submit("running", "-o /dev/null -N4 --exclusive -t 60", SLEEP.replace("900", "3000"))
        scenes.submit("resources", "-t 5")
        cluster.run(f"seq {QUEUED} | xargs -P2 -I{{}} sbatch -Q -t 5 --wrap true", user="user2", timeout=900)
        scenes.submit("priority", "-t 5")
        scenes.submit("dependency", "-t 5 -d afterok:{priority}")
        scenes.wait_until("priority", "Priority", 180)
        assert all(scenes.verdict(kind)["kind"] == kind for kind in ("running", "resources", "priority", "dependency"))
        commands = {"squeue": ["squeue"], "start-up": ["slurmkit", "--version"]}
        commands |= {kind: ["slurmkit", "why", job] for kind, job in scenes.ids.items()}
        cluster.write("timer.py", TIMER)
        seconds = json.loads(cluster.run(f"python timer.py '{json.dumps(commands)}'", timeout=600).stdout)
    base = seconds["squeue"] + seconds["start-up"]
    for name, took in seconds.items():
        print(f"{name:12} {took * 1000:4.0f} ms")
    return report(*((f"times squeue plus start-up, for {kind}", seconds[kind] / base, 3) for kind in scenes.ids))


if __name__ == "__main__":
    sys.exit(main())
