"""The tightest memory limit over this process, enforced or only granted."""

from __future__ import annotations

from slurmkit.context import SALLOC, STEP, Place, here
from slurmkit.context.ranks import local_ranks, worker_share
from slurmkit.host.files import MEMORY
from slurmkit.host.hardware import memory_bytes
from slurmkit.notation import whole_number
from slurmkit.notation.sizes import MIB
from slurmkit.sizing.cpus import Bound, decide
from slurmkit.sizing.gpus import granted_gpus

_REQUESTS = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU")


def _ulimit(limits: str, name: str, hard: bool) -> int | None:
    values = limits.partition(f"Max {name}")[2].split(maxsplit=2)
    return whole_number(values[hard]) or None if len(values) > 1 else None


def _requested(place: Place) -> list[Bound]:
    """The job's request. It knows nothing of a step's own --mem, and 0 stands for the whole node."""
    job = place.job
    cpus = job.number("SLURM_CPUS_ON_NODE")
    if place.context != STEP or not cpus:
        cpus = place.job_cpus_here() or cpus
    gpus = granted_gpus(place)
    bounds = []
    for name, times in zip(_REQUESTS, (1, cpus, gpus and gpus[1])):
        if (mib := job.number(name, least=0)) and times:
            bounds.append(("slurm", mib * times * MIB, name if times == 1 else f"{name} x {times}"))
    return bounds


def _granted(place: Place, limits: str) -> list[Bound]:
    # Linux does not enforce RLIMIT_RSS. slurmstepd sets it to the step's memory for programs to read, with or
    # without cgroups, and a nested job gets its own: none of that is true of the variables.
    rss = _ulimit(limits, "resident set", hard=True)
    if rss and place.context != SALLOC and place.job.text("SLURM_TASK_PID"):
        return [("slurm", rss, "granted on this node, from ulimit -Hm")]
    requested = [] if place.context == SALLOC else _requested(place)
    return [*requested, ("ulimit", rss, "ulimit -Hm")] if rss else requested


def memory_bounds(place: Place) -> list[Bound]:
    host = place.host
    limits = host.read("/proc/self/limits")
    bounds = [("cgroup", *limit) for limit in host.cgroup_limits(MEMORY, MEMORY) if limit]
    bounds += _granted(place, limits)
    if worker := worker_share(place):
        bounds.append(("worker", worker[1], "this worker's share of an Executor"))
    for name, flag in (("address space", "-v"), ("data size", "-d")):
        if value := _ulimit(limits, name, hard=False):
            bounds.append(("process", value, f"ulimit {flag}"))
    return [*bounds, ("machine", memory_bytes(host), "the machine's memory")]


def memory_share(place: Place) -> int:
    """The bytes that this task or rank and its children may use, if its siblings use as much."""
    if worker := worker_share(place):
        return worker[1] // worker[2]
    # Each child gets a `ulimit -v` of its own, so that limit is not spent by adding workers.
    shared = min(value for name, value, _ in memory_bounds(place) if name != "process")
    return shared // (place.local_tasks() * local_ranks(place).count)


def memory() -> int:
    """The tightest memory limit over this process in bytes, whether enforced or only granted. Never raises.

    The tasks of a step on one node share this limit.
    """
    place = here()
    try:
        return decide(memory_bounds(place))[1]
    except Exception:  # as in cpus()
        return memory_bytes(place.host)
