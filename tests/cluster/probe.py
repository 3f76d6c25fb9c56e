"""Run inside a job: write what slurmkit says there, and all that it could have read, to /job/probes.

The lab gets this file, after tests/facts.py, as the program `probe`.
"""

import glob
import json
import os
import re
import tempfile

import slurmkit
from slurmkit.context import here

VARIABLES = re.compile(r"SLURM|SRUN|OMPI_COMM|MPI_LOCAL|OMP_|LOCAL_|TORCH|.*_VISIBLE_DEVICES|ZE_|GPU_")
CGROUP_FILES = ("cpuset.cpus*", "cpu.max", "cpu.cfs_*_us", "memory.max", "memory.high", "memory.limit_in_bytes")


def read(path, keep=""):
    try:
        with open(path) as file:
            return "".join(line for line in file if re.search(keep, line))
    except OSError:
        return ""


def cgroup_files():
    for line in read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        mount = f"/sys/fs/cgroup/{controllers}".rstrip("/")
        path = path.rstrip("/")
        yield f"{mount}{path}/cgroup.procs", ""
        while True:
            for pattern in CGROUP_FILES:
                yield from ((name, read(name)) for name in glob.glob(f"{mount}{path}/{pattern}"))
            if not path:
                break
            path = path.rpartition("/")[0]


def capture():
    files = dict(cgroup_files())
    whole = ["/proc/self/cgroup", "/proc/self/stat", "/proc/sys/kernel/hostname"]
    whole += glob.glob("/sys/devices/system/cpu/cpu*/topology/thread_siblings_list")
    files |= {path: read(path) for path in whole}
    for path, keep in (("self/mountinfo", " - cgroup"), ("self/limits", "resident|address|data"), ("meminfo", "MemT")):
        files[f"/proc/{path}"] = read(f"/proc/{path}", keep)
    affinity, pid = {0: sorted(os.sched_getaffinity(0))}, os.getpid()
    while pid > 1:
        variables = [item for item in read(f"/proc/{pid}/environ").split("\0") if VARIABLES.match(item)]
        files[f"/proc/{pid}/environ"] = "\0".join(variables)
        files |= {f"/proc/{pid}/{name}": read(f"/proc/{pid}/{name}") for name in ("stat", "cmdline")}
        affinity[pid] = sorted(os.sched_getaffinity(pid))
        pid = int(files[f"/proc/{pid}/stat"].rpartition(")")[2].split()[1])
    return {
        "environ": {name: value for name, value in os.environ.items() if VARIABLES.match(name)},
        "files": files,
        "affinity": affinity,
        "devices": {path: os.access(path, os.R_OK | os.W_OK) for path in glob.glob("/dev/nvidia*")},
    }


if __name__ == "__main__":
    facts = globals()["facts_of"](here())
    assert (slurmkit.cpus(), slurmkit.memory() / 2**20, slurmkit.gpus()) == (facts["cpus"], facts["mib"], facts["gpus"])
    with tempfile.NamedTemporaryFile("w", dir="/job/probes", delete=False) as file:
        json.dump({"facts": facts, "capture": capture()}, file)
