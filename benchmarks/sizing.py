"""The cost of counting CPUs, beside loky, dask and psutil. Exits 1 if a goal is missed.

Run it from a plain install, since an editable one slows every start: pip install '.[benchmark]'
"""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import timeit

import dask.system
import loky
import psutil
from goals import report

import slurmkit

ROUNDS = 60
TWIN = {"SLURMKIT_NATIVE": "0"}
PYTHON = [sys.executable, "-c"]
SLURMKIT = os.path.join(sysconfig.get_path("scripts"), "slurmkit")
STARTS = {
    "bare": ([*PYTHON, "pass"], {}),
    "slurmkit": ([*PYTHON, "import slurmkit; slurmkit.cpus()"], {}),
    "slurmkit, twin": ([*PYTHON, "import slurmkit; slurmkit.cpus()"], TWIN),
    "slurmkit cpus": ([SLURMKIT, "cpus"], {}),
    "slurmkit exec": ([SLURMKIT, "exec", "--", "true"], {}),
    "exec --threads": ([SLURMKIT, "exec", "--threads", "1", "--", "true"], {}),
    "psutil": ([*PYTHON, "import psutil; psutil.cpu_count()"], {}),
    "loky": ([*PYTHON, "import loky; loky.cpu_count()"], {}),
    "dask": ([*PYTHON, "import dask.system; dask.system.cpu_count()"], {}),
}
CALLS = {
    "slurmkit": (slurmkit.cpus, {}),
    "slurmkit, twin": (slurmkit.cpus, TWIN),
    "psutil": (psutil.cpu_count, {}),
    "loky": (loky.cpu_count, {}),
    "dask": (dask.system.cpu_count, {}),
}


def start_ms(argv, variables):
    began = time.perf_counter()
    subprocess.run(argv, env=os.environ | variables, cwd=tempfile.gettempdir(), stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - began) * 1e3


def call_us(function, variables):
    os.environ.update(variables)
    try:
        return timeit.timeit(function, number=50) / 50 * 1e6
    finally:
        for name in variables:
            del os.environ[name]


def lower_quartiles(measure, cases):
    """The cases take turns, so that a busy moment hits them all. Other load only ever adds time."""
    rounds = [{name: measure(*case) for name, case in cases.items()} for _ in range(ROUNDS)]
    return {name: statistics.quantiles(one[name] for one in rounds)[0] for name in cases}


def main():
    explanation = slurmkit.explain()
    print(f"Python {sys.version.split()[0]}, context {explanation.context}, C reader {explanation.native}")
    starts, calls = lower_quartiles(start_ms, STARTS), lower_quartiles(call_us, CALLS)
    added = {name: ms - starts["bare"] for name, ms in starts.items()}
    print(f"{'':16}{'start, ms':>10}{'added':>8}{'call, us':>10}")
    for name, ms in starts.items():
        print(f"{name:16}{ms:10.1f}{added[name]:8.1f}" + (f"{calls[name]:10.0f}" if name in calls else ""))
    goals = [
        ("ms added to a bare interpreter", added["slurmkit"], 3),
        ("of what loky adds", added["slurmkit"] / added["loky"], 0.1),
        ("of loky's time for a repeated call", calls["slurmkit"] / calls["loky"], 1),
        ("bare interpreters for the command", starts["slurmkit cpus"] / starts["bare"], 2),
        ("bare interpreters for exec", starts["slurmkit exec"] / starts["bare"], 2),
        ("bare interpreters for exec with an option", starts["exec --threads"] / starts["bare"], 2),
    ]
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main())
