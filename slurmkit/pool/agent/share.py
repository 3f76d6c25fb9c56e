"""Giving a worker its share: the variables that say so, and an affinity that it can use."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from slurmkit.context import OVERRIDE, WORKER_VARIABLE, here
from slurmkit.context.ranks import describe_worker
from slurmkit.sizing.advice import THREAD_BINDING
from slurmkit.sizing.memory import memory_share
from slurmkit.sizing.threads import thread_variables


def worker_environment(workers: int, threads: int, memory_bytes: int | None) -> dict[str, str | None]:
    """The changes to this process's environment for each of its `workers`. None unsets a variable."""
    place = here()
    share = describe_worker(place, threads, memory_bytes or memory_share(place) // workers)
    # Under a binding, OpenMP would put every worker's first thread on the same CPU.
    return {**dict.fromkeys((OVERRIDE, *THREAD_BINDING)), **thread_variables(threads, {}), WORKER_VARIABLE: share}


def changed(environ: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**environ, **changes}.items() if value is not None}


def _openmp_places() -> set[int]:
    """The Linux CPUs over which a loaded OpenMP library spreads this process's threads."""
    from threadpoolctl import ThreadpoolController

    found: set[int] = set()
    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        with suppress(AttributeError):  # before OpenMP 4.5
            for place in range(library.dynlib.omp_get_num_places()):
                ids = (ctypes.c_int * library.dynlib.omp_get_place_num_procs(place))()
                library.dynlib.omp_get_place_proc_ids(place, ids)
                found.update(ids)
    return found


@contextmanager
def unpinned() -> Iterator[None]:
    """Undo OpenMP's pinning of this thread, which the threads and processes that it starts would inherit."""
    if not hasattr(os, "sched_setaffinity") or not any(name in os.environ for name in THREAD_BINDING):
        yield
        return
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, pinned | _openmp_places())
    try:
        yield
    finally:
        os.sched_setaffinity(0, pinned)
