"""Each question and command with pyslurm and without, on real Slurm 24.11: python -m benchmarks.back_ends WHEEL

WHEEL is pyslurm built for the lab's Slurm 24.11 and Python 3.13. Exits 1 if a goal is missed.
"""

import json
import sys
import zipfile

from benchmarks.goals import report
from tests.cluster import harness, monitoring

TO_BE_TWICE_AS_FAST = ("a running job again", "a waiting job again", "the nodes again")
MEASURE = """
import json, os, statistics, subprocess, time
import slurmkit
from slurmkit.slurm import pyslurm_process
from slurmkit.slurm.controller import connect

def command(*words):
    return lambda: subprocess.run(["slurmkit", *words], capture_output=True).check_returncode()

def first_call(code):
    return lambda: subprocess.run(["python", "-c", f"import slurmkit; {code}"], check=True)

cases = {
    "slurmkit steps": command("steps", "1", "--json"),
    "slurmkit guard": command("guard"),
    "the first superseded()": first_call("slurmkit.superseded()"),
    "a running job again": lambda: slurmkit.job(1),
    "a waiting job again": lambda: slurmkit.job(2),
    "jobs()": slurmkit.jobs,
    "superseded() again": slurmkit.superseded,
    "the nodes again": lambda: connect().nodes(),
}
def milliseconds(case, use_pyslurm):
    os.environ["SLURMKIT_PYSLURM"] = use_pyslurm
    began = time.perf_counter()
    case()
    return (time.perf_counter() - began) * 1e3
os.environ.update(SLURM_JOB_ID="1", SLURMD_NODENAME="n1")
def with_pyslurm_loaded(case):
    os.environ["SLURMKIT_PYSLURM"] = "1"
    assert pyslurm_process.current(start_at_once=True).is_ready(60)
    return [[milliseconds(case, use) for use in "01"] for _ in range(40)]
rounds = {name: with_pyslurm_loaded(case) for name, case in cases.items()}
print(json.dumps({name: [statistics.median(times) for times in zip(*pairs)] for name, pairs in rounds.items()}))
"""


def main(wheel):
    with harness.start("24.11", "wide") as cluster:
        zipfile.ZipFile(wheel).extractall(cluster.folder / "wheel")
        cluster.run("python -m compileall -q wheel", user="root")
        monitoring.wait_for_steps(cluster, monitoring.submit(cluster, "-N2", "srun sleep 900"), running=1)
        cluster.run("for _ in $(seq 200); do sbatch -Q -H --wrap true; done")
        printed = cluster.run(
            f"PYTHONPATH=/job/wheel python {cluster.write('measure.py', MEASURE)}", timeout=900
        ).stdout
    print(f"{'':26}{'commands, ms':>14}{'pyslurm, ms':>13}{'ratio':>7}")
    ratios = {}
    for name, (commands, pyslurm) in json.loads(printed).items():
        ratios[name] = pyslurm / commands
        print(f"{name:26}{commands:14.1f}{pyslurm:13.1f}{ratios[name]:7.2f}")
    return report(*((f"times the commands' time: {name}", ratios[name], 0.5) for name in TO_BE_TWICE_AS_FAST))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
