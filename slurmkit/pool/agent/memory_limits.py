"""The limits on the memory of one node's workers, each with the way in which its owner counts what is used."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from slurmkit.context import Place
from slurmkit.errors import SlurmkitError
from slurmkit.host.hardware import memory_bytes
from slurmkit.host.memory_use import KernelFile, kib_field, memory_cgroups
from slurmkit.host.processes import Resident
from slurmkit.notation.sizes import MIB
from slurmkit.sizing.memory import memory_bounds

MARGIN_SHARE = 0.03
SMALLEST_MARGIN_BYTES = 16 * MIB


class Limit(NamedTuple):
    limit_bytes: int
    used_bytes: Callable[[Sequence[Resident]], int]  # given the job's processes
    ends_everything: bool = False  # going over it does, and not only the largest process
    is_enforced: bool = True  # if not, tasks only wait for room, and none is ended

    @property
    def margin_bytes(self) -> int:
        """What must stay free, as tasks grow between two looks."""
        return int(min(max(self.limit_bytes * MARGIN_SHARE, SMALLEST_MARGIN_BYTES), self.limit_bytes / 8))


class NodeLimits(NamedTuple):
    limits: list[Limit]  # the machine's first; empty where there is no /proc
    roots: list[int]  # the processes below which Slurm counts the job's memory, if no cgroup does
    counts_shared: bool  # Slurm counts a page again for each process that maps it


def _slurms_polling() -> tuple[bool | None, bool]:
    """Return whether Slurm kills a job that its sampler finds over the limit, and whether that adds up plain RSS.

    The first is None if the configuration cannot be read, as in a container.
    """
    from slurmkit.slurm.conf import SlurmConf, find_conf_dir  # a pool on a laptop starts sooner without it

    with suppress(OSError, SlurmkitError):
        if (directory := find_conf_dir()) and (conf := SlurmConf(directory)).path not in conf.unread:
            parameters, sampler = conf.value("JobAcctGatherParams").lower(), conf.value("JobAcctGatherType")
            kills = "overmemorykill" in parameters
            return kills, kills and "linux" in sampler and not ("usepss" in parameters or "noshare" in parameters)
    return None, False


def _sum_of_rss(processes: Sequence[Resident]) -> int:
    return sum(process.pages for process in processes) * mmap.PAGESIZE


def _with_shared_once(processes: Sequence[Resident]) -> int:
    shared = max((process.shared_pages for process in processes), default=0)
    return (sum(process.pages - process.shared_pages for process in processes) + shared) * mmap.PAGESIZE


def top_of_step(place: Place) -> int:
    """Return the slurmstepd that this process is below, or else the highest process of its task that can be seen."""
    task, line = place.job.number("SLURM_TASK_PID"), [os.getpid(), *place.host.ancestors("self")]
    return line[min(line.index(task) + 1, len(line) - 1)] if task in line else line[0]


def find_limits(place: Place, other_roots: Iterable[int] = ()) -> NodeLimits:
    """Find them. `other_roots` are for the job's other steps on this node, such as the driver's."""
    meminfo = KernelFile(f"{place.host.root}/proc/meminfo")
    if not meminfo.read():
        return NodeLimits([], [], False)
    machine_bytes = memory_bytes(place.host)

    def used_on_the_machine(_: object) -> int:
        text = meminfo.read()
        return machine_bytes - kib_field(text, b"MemAvailable") - kib_field(text, b"SwapFree")

    limits = [Limit(machine_bytes, used_on_the_machine)]
    for cgroup in memory_cgroups(place.host, machine_bytes):
        limits.append(Limit(cgroup.limit_bytes, lambda _, it=cgroup: it.used_bytes(), cgroup.is_killed_whole))  # type: ignore[misc]
    granted = min((value for name, value, _ in memory_bounds(place) if name == "slurm"), default=0)
    kills, counts_shared = _slurms_polling() if granted else (False, False)
    if not granted or (limits[1:] and not kills):
        return NodeLimits(limits, [], False)
    limits.append(Limit(granted, _sum_of_rss if counts_shared else _with_shared_once, bool(kills), kills is not False))
    return NodeLimits(limits, [top_of_step(place), *other_roots], counts_shared)
