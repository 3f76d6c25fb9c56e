"""Giving a worker its share: the variables that say so, and an affinity that it can use."""

from __future__ import annotations

import ctypes
import functools
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from slurmkit.context import OVERRIDE, WORKER_VARIABLE, here
from slurmkit.context.ranks import describe_worker
from slurmkit.context.thread_variables import TASK_CPUS, THREAD_BINDING
from slurmkit.notation.srun_variables import variables_of
from slurmkit.pool.agent.gpus import device_variables, find_devices, own_indexes
from slurmkit.pool.wire.messages import Share
from slurmkit.sizing.gpus import gpus
from slurmkit.sizing.memory import memory_share
from slurmkit.sizing.task_variables import task_variables as exec_variables
from slurmkit.sizing.threads import thread_variables

# srun would apply these, which describe our step, to a step that a task starts.
_OF_OUR_STEP = tuple(variables_of("cpu-bind", "distribution", "mpi", "tres-per-task"))
# Those that `worker_environment` sets or unsets, besides the GPUs'.
SHARE_VARIABLES = (OVERRIDE, WORKER_VARIABLE, *THREAD_BINDING, *thread_variables(1, {}))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def worker_environment(
    workers: int, threads: int, memory_bytes: int | None, gpus_per_worker: float | None
) -> Callable[..., Mapping[str, str | None]]:
    """Return the changes to this process's environment for a worker, by its number and perhaps a task's `Share`.

    None unsets a variable.
    """
    place, environ, gpu_count = here(), dict(os.environ), gpus()
    node_bytes, (ids, is_amd) = memory_share(place), find_devices(place, gpu_count)

    def changes(worker: int, share: Share | None = None) -> dict[str, str | None]:
        own_gpus = None if gpus_per_worker is None else own_indexes(gpu_count, gpus_per_worker, worker)
        cpus, asked_bytes, indexes = share or Share(threads, memory_bytes, own_gpus)
        even_bytes = node_bytes * min(max(cpus, threads), workers * threads) // (workers * threads)
        # Under a binding, OpenMP would put every worker's first thread on the same CPU.
        values: dict[str, str | None] = dict.fromkeys((OVERRIDE, *THREAD_BINDING))
        if share and cpus > len(place.host.affinity()):  # the user or the site says that there are more
            values[OVERRIDE] = str(cpus)
        values |= exec_variables(cpus, environ) if share or TASK_CPUS in environ else {}
        values |= {**thread_variables(cpus, {}), WORKER_VARIABLE: describe(cpus, asked_bytes or even_bytes)}
        return values if indexes is None else values | device_variables(ids, is_amd, indexes)

    describe = functools.cache(functools.partial(describe_worker, place))
    return changes


def task_variables(environ: Mapping[str, str], threads: int) -> dict[str, str | None]:
    """The changes for a worker in one of our own steps or jobs, so that its tasks can call srun."""
    return {**{name: None for name in environ if name.startswith(_OF_OUR_STEP)}, "SLURM_CPUS_PER_TASK": str(threads)}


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
