"""Each command beside its last release, in turns on real Slurm. Exits 1 if one is slower.

Run it as root from the top of a checkout with history: python -m benchmarks.commands_release [WORD]...
"""

import json
import subprocess
import sys

from benchmarks.goals import report
from benchmarks.spread import spread
from benchmarks.twenty_rules import TWENTY_RULES
from benchmarks.usage import FILL, FIRST_TASK, SAMPLING, TASKS
from benchmarks.why_queue import SETUP
from tests.cluster import harness
from tests.cluster.asking_why import Scenes

RELEASE, VERSION, QUEUED, ROUNDS = "b453ae7", "24.11", 2000, 21
NOISE = 1.03  # the ratio that the release gets beside itself stays under this
INSTALL = "/opt/venv/bin/pip install -q --no-index --no-deps --no-build-isolation --target /job/{0} ./{0}-source"
SCRIPT = (
    "#!/bin/bash\n#SBATCH -N2 -n8 -c2 --mem=4G --time=1:00:00\nmodule load gcc\nsrun -n4 solver &\nsrun post\nwait\n"
)
TIMER = f"""
import json, os, subprocess, sys, time
seconds = {{}}
for name, words in json.loads(sys.argv[1]).items():
    for turn in range({ROUNDS}):
        for build in ("old", "new")[:: 1 if turn % 2 else -1]:
            env, began = os.environ | {{"PYTHONPATH": "/tmp/" + build}}, time.perf_counter()
            done = subprocess.run([sys.executable, *words], capture_output=True, env=env)
            seconds.setdefault(name, {{}}).setdefault(build, []).append(time.perf_counter() - began)
            assert done.returncode < 2 and b"Traceback" not in done.stderr, (name, build, done.stderr)
print(json.dumps(seconds))
"""
COMMANDS = {
    "cpus": "cpus",
    "explain": "explain",
    "exec": "exec true",
    "lint": "lint job.sh",
    "policy preview": "policy preview --config rules.toml -- sbatch job.sh",
    "policy preview --job": "policy preview --config rules.toml --job=-n4 -- srun -n1 a",
    "policy replay": "policy replay --config rules.toml --since 1h",
    "run": "run --where local --journal /dev/null lines",
    "steps": "steps {running}",
    "top": "top --json --window 0.2 {running}",
    "pid": "pid 1",
    "usage, one job": "usage {failed}",
    f"usage, {TASKS:,} tasks": "usage 1",
    "why, failed": "why {failed}",
    "why, running": "why {running}",
    "why, resources": "why {resources}",
    f"why, behind {QUEUED:,} jobs": "why {priority}",
    "why, dependency": "why {dependency}",
    f"why, {TASKS:,} tasks": "why 1",
    "why --log": "why --log slurmctld.log {failed}",
}
PROGRAMS = {
    "cpus()": "import slurmkit; slurmkit.cpus()",
    "job()": "import slurmkit; slurmkit.job({running})",
    "jobs()": "import slurmkit; slurmkit.jobs()",
}


def install_both(cluster):
    harness.copy_sources(cluster.folder / "new-source")
    (cluster.folder / "old-source").mkdir()
    archive = subprocess.run(["git", "archive", RELEASE, *harness.SOURCES], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", cluster.folder / "old-source"], input=archive, check=True)
    harness.run_without_cluster(VERSION, cluster.folder, f"{INSTALL.format('old')} && {INSTALL.format('new')}")
    cluster.run("cp -r old new /tmp && python -m compileall -qf /tmp/old /tmp/new", user="root")


def stage(cluster):
    cluster.run(f"{harness.ACCOUNTING}\n{FIRST_TASK}\n{FILL}", user="root", timeout=900)
    cluster.run(f"echo FirstJobId={2 * TASKS} >>/etc/slurm/slurm.conf; scontrol reconfigure; sleep 5", user="root")
    scenes = Scenes(cluster)
    scenes.submit("failed", "-o %j.out", "false")
    scenes.wait_until("failed", "FAILED")
    cluster.run("install -m 644 /var/log/slurm/slurmctld.log .", user="root")
    scenes.submit("running", "-o /dev/null -N4 --exclusive -t 60", "srun sleep 3000")
    scenes.submit("resources", "-t 5")
    cluster.run(f"seq {QUEUED} | xargs -P2 -I{{}} sbatch -Q -t 5 --wrap true", user="user2", timeout=900)
    scenes.submit("priority", "-t 5")
    scenes.submit("dependency", "-t 5 -d afterok:{priority}")
    scenes.wait_until("priority", "Priority", 180)
    for name, text in {"job.sh": SCRIPT, "rules.toml": TWENTY_RULES, "lines": "true\n" * 20, "timer.py": TIMER}.items():
        cluster.write(name, text)
    return scenes.ids


def main(*words):
    with harness.start(VERSION, "wide", f"{SETUP}\n{SAMPLING}\necho MinJobAge=3600 >>/etc/slurm/slurm.conf") as cluster:
        install_both(cluster)
        ids = stage(cluster)
        cases = {name: ["-m", "slurmkit", *line.format(**ids).split()] for name, line in COMMANDS.items()}
        cases |= {name: ["-c", code.format(**ids)] for name, code in PROGRAMS.items()}
        cases = {name: case for name, case in cases.items() if not words or any(word in name for word in words)}
        seconds = json.loads(cluster.run(f"python timer.py '{json.dumps(cases)}'", timeout=3000).stdout)
    goals = []
    print(f"| Command | {RELEASE}, ms | Today, ms | Ratio |")
    for name, times in seconds.items():
        ratios = sorted(new / old for old, new in zip(times["old"], times["new"]))
        old, new = (1000 * sorted(times[build])[ROUNDS // 2] for build in ("old", "new"))
        print(f"| {name} | {old:.0f} | {new:.0f} | {spread(ratios)} |")
        goals.append((f"times the release, for {name}", ratios[ROUNDS // 2], NOISE))
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
