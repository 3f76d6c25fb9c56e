"""The cost of counting CPUs, beside loky, dask and psutil, and that of finding a rank. Exits 1 if a goal is missed.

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
from pathlib import Path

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


def in_a_step(nodes, conf):
    """The starts that `ranks()` and `--distributed` add to, in the last task of an imitated step of 4 tasks a node."""
    racks = [f"r{rack:03}n[01-{min(nodes, 32):02}]" for rack in range(max(nodes // 32, 1))]
    conf.write_text("".join(f"NodeName={rack} CPUs=64 RealMemory=256000 Gres=gpu:4\n" for rack in racks))
    step = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": nodes * 4 - 1, "LOCALID": 3, "NODEID": nodes - 1, "CPUS_ON_NODE": 4}
    step |= {"STEP_NUM_TASKS": nodes * 4, "STEP_NUM_NODES": nodes, "STEP_TASKS_PER_NODE": f"4(x{nodes})", "CONF": conf}
    step |= {"STEP_NODELIST": ",".join(racks), "GTIDS": ",".join(map(str, range(nodes * 4 - 4, nodes * 4)))}
    variables = {f"SLURM_{name}": str(value) for name, value in step.items()}
    variables |= {"SLURMD_NODENAME": slurmkit.expand_hostlist(racks[-1])[-1], "SLURM_STEP_GPUS": "0,1,2,3"}
    variables["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    commands = {
        "cpus()": [*PYTHON, "import slurmkit; slurmkit.cpus()"],
        "ranks()": [*PYTHON, f"import slurmkit; slurmkit.cpus(); assert slurmkit.ranks().nodes == {nodes}"],
        "exec": [SLURMKIT, "exec", "--", "true"],
        "exec --distributed": [SLURMKIT, "exec", "--distributed", "--", "true"],
    }
    return {name: (argv, variables) for name, argv in commands.items()}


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
    for nodes in (2, 4096):
        with tempfile.TemporaryDirectory() as folder:
            ms = lower_quartiles(start_ms, in_a_step(nodes, Path(folder, "slurm.conf")))
        for name, plain in (("ranks()", "cpus()"), ("exec --distributed", "exec")):
            goals.append((f"ms that {name} adds to {plain} on {nodes:,} nodes", ms[name] - ms[plain], 2))
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main())
