"""The cost of cpus() in this checkout, beside release 0.1.0. Exits 1 if it has grown by more than the noise.

Run it from the top of a clone that has its history. It builds both in a temporary folder.
"""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from goals import report

RELEASED = "42031a6"
ROUNDS = 200
MOST_RATIO = 1.03  # room for the noise of a shared machine
BATCH = {
    "SLURM_JOB_ID": "7",
    "SLURMD_NODENAME": "n1",
    "SLURM_CPUS_ON_NODE": "4",
    "SLURM_JOB_CPUS_PER_NODE": "4",
    "SLURM_JOB_NODELIST": "n1",
    "SLURM_TASK_PID": "1",
}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_GTIDS": "0,1"}
PLACES = {
    "outside a job": {},
    "a batch script": BATCH,
    "a batch script, on unequal nodes": BATCH | {"SLURM_JOB_CPUS_PER_NODE": "4,2", "SLURM_JOB_NODELIST": "n[1-2]"},
    "a step": STEP,
    "a step, on Slurm 22.05": STEP | {"SLURM_WORKING_CLUSTER": "lab:host:6817:9728:1"},
}
MEASURE = """
import os, time
began = time.perf_counter()
import slurmkit; slurmkit.cpus()
first = time.perf_counter()
for _ in range(200): slurmkit.cpus()
print((first - began) * 1e3, (time.perf_counter() - first) / 200 * 1e6)
assert slurmkit.__file__.startswith(os.getcwd()) and slurmkit.host.BUILT
"""


def install(source, target):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source], check=True)
    return target


def measure(build, variables):
    """(ms for the import and first call, us for a repeated call). With -S, no .pth file imports anything for us."""
    env = os.environ | variables | {"PYTHONPATH": sysconfig.get_path("platlib")}  # for cffi
    return list(map(float, subprocess.check_output([sys.executable, "-S", "-c", MEASURE], env=env, cwd=build).split()))


def lower_quartiles(builds, variables):
    """The builds take turns, so that a busy moment hits both. Other load only ever adds time."""
    rounds = [[figure for build in builds for figure in measure(build, variables)] for _ in range(ROUNDS)]
    return [statistics.quantiles(column)[0] for column in zip(*rounds)]


def main():
    ratios = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.check_output(["git", "archive", "--prefix=source/", RELEASED])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        builds = install(folder / "source", folder / "released"), install(".", folder / "now")
        print(f"Python {sys.version.split()[0]}\n{'':34}{'import and first call, ms':28}repeated call, us")
        for place, variables in PLACES.items():
            old_ms, old_us, new_ms, new_us = lower_quartiles(builds, variables)
            ratios.append((new_ms / old_ms, new_us / old_us))
            first = f"{old_ms:.2f} -> {new_ms:.2f} ({new_ms / old_ms:.2f})"
            print(f"{place:34}{first:28}{old_us:.0f} -> {new_us:.0f} ({new_us / old_us:.2f})")
    worst_first, worst_repeated = map(max, zip(*ratios))
    return report(
        ("of the release's import and first call", worst_first, MOST_RATIO),
        ("of the release's repeated call", worst_repeated, MOST_RATIO),
    )


if __name__ == "__main__":
    sys.exit(main())
