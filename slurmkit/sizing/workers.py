"""How many workers fit this process's CPUs and memory."""

from __future__ import annotations

import warnings

from slurmkit.context import here
from slurmkit.notation.arguments import checked_count
from slurmkit.notation.sizes import format_bytes, parse_bytes
from slurmkit.sizing.cpus import cpus
from slurmkit.sizing.memory import memory_share


def workers(*, threads_per_worker: int = 1, memory_per_worker: str | None = None, reserve_cpus: int = 0) -> int:
    """The most workers that fit both this process's CPUs and its share of memory.

    `memory_per_worker` is text with a unit, such as "2G". If no worker fits, the answer is 1, with a RuntimeWarning.
    """
    threads = checked_count(threads_per_worker, "threads_per_worker", 1)
    reserve = checked_count(reserve_cpus, "reserve_cpus", 0)
    each = None if memory_per_worker is None else parse_bytes(memory_per_worker, "memory_per_worker")
    usable, memory = cpus(), memory_share(here()) if each else 0
    by_cpus = (usable - reserve) // threads
    if by_cpus < 1:
        reserved = f", {reserve} of them reserved" if reserve else ""
        shortfall = f"{threads} CPUs but this process has {usable}{reserved}. Ask Slurm for more with -c"
    elif each and memory < each:
        share = format_bytes(memory)
        shortfall = f"{format_bytes(each)} but this process's share of memory is {share}. Ask Slurm for more with --mem"
    else:
        return min(by_cpus, memory // each) if each else by_cpus
    warnings.warn(f"no worker fits, so using 1: a worker needs {shortfall}", RuntimeWarning, stacklevel=2)
    return 1
