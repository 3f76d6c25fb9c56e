"""Each question and command with pyslurm and without, on real Slurm 24.11: python -m benchmarks.back_ends WHEEL

WHEEL is pyslurm built for the lab's Slurm 24.11 and Python 3.13.
"""

import json
import sys
import zipfile

from tests.cluster import harness, monitoring

MEASURE = """
import json, os, statistics, subprocess, time
import slurmkit
from slurmkit.slurm.controller import connect

def command(*words):
    return lambda: subprocess.run(["slurmkit", *words], capture_output=True).check_returncode()

def first_call(code):
    return lambda: subprocess.run(["python", "-c", f"import slurmkit; {code}"], check=True)

cases = {
    "slurmkit steps": command("steps", "1", "--json"),
    "slurmkit guard": command("guard"),
    "the first superseded()": first_call("slurmkit.superseded()"),
    "job() again": lambda: slurmkit.job(1),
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
rounds = {name: [[milliseconds(case, use) for use in "01"] for _ in range(40)] for name, case in cases.items()}
assert type(connect()).__name__ == "PyslurmController"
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
    for name, (commands, pyslurm) in json.loads(printed).items():
        print(f"{name:26}{commands:14.1f}{pyslurm:13.1f}{pyslurm / commands:7.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
