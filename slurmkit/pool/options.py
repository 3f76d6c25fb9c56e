"""`Executor`'s arguments, checked before anything is started."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from slurmkit.context import BATCH, INTERACTIVE, JOB, SALLOC, Place, het_suffixes
from slurmkit.context.allocation import Allocation
from slurmkit.context.ranks import local_ranks, worker_share
from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.notation.arguments import checked_count
from slurmkit.notation.sizes import parse_bytes

PLACEMENTS = ("auto", "local", "allocation", "jobs")
SMALLEST_GPU_SHARE = 0.01


@dataclass(frozen=True)
class Options:
    max_workers: int | None = None
    threads_per_worker: int = 1
    memory_per_worker: str | None = None
    gpus_per_worker: float | None = None
    linger: float | None = None
    retries: int = 2
    sbatch: Iterable[str] = ()
    address: str | None = None
    initializer: Callable[..., object] | None = None
    initargs: Iterable[Any] = ()
    max_tasks_per_child: int | None = None
    task_timeout: float | None = None
    release_nodes: bool = False

    def __post_init__(self) -> None:
        checked = {
            "max_workers": _count_or_none(self.max_workers, "max_workers"),
            "max_tasks_per_child": _count_or_none(self.max_tasks_per_child, "max_tasks_per_child"),
            "gpus_per_worker": checked_gpus(self.gpus_per_worker, "gpus_per_worker"),
            "task_timeout": checked_timeout(self.task_timeout, "task_timeout"),
            "initargs": _initargs(self.initializer, self.initargs),
            "threads_per_worker": checked_count(self.threads_per_worker, "threads_per_worker", 1),
            "retries": checked_count(self.retries, "retries", 0),
            "sbatch": _words(self.sbatch),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.memory_per_worker is not None:
            parse_bytes(self.memory_per_worker, "memory_per_worker")
        if self.linger is not None and not (isinstance(self.linger, numbers.Real) and self.linger >= 0):
            raise BadValueError(f"linger={quoted(self.linger)} must be a number of seconds, 0 or more")
        if self.release_nodes not in (True, False):
            raise BadValueError(f"release_nodes={quoted(self.release_nodes)} must be True or False")
        if self.address is not None and not (isinstance(self.address, str) and self.address):
            raise BadValueError(f"address={quoted(self.address)} must be a host name, an IP address or an interface")

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory_per_worker is None else parse_bytes(self.memory_per_worker, "memory_per_worker")


def _count_or_none(value: object, name: str) -> int | None:
    return None if value is None else checked_count(value, name, 1)


def _as_number(value: object) -> float:
    """Convert to a float. What is no number becomes NaN, which fails every comparison."""
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def checked_timeout(value: object, name: str) -> float | None:
    if value is not None and not _as_number(value) > 0:
        raise BadValueError(f"{name}={quoted(value)} must be a number of seconds, more than 0")
    return None if value is None else _as_number(value)


def checked_gpus(value: object, name: str) -> float | None:
    count = _as_number(value)
    if value is not None and not (SMALLEST_GPU_SHARE <= count < 1 or (count >= 0 and count.is_integer())):
        raise BadValueError(
            f"{name}={quoted(value)} must be a whole number of 0 or more, or a share of one GPU "
            f"from {SMALLEST_GPU_SHARE} up, such as 0.5"
        )
    return None if value is None else count


def _initargs(initializer: object, initargs: object) -> tuple[Any, ...]:
    if initializer is not None and not callable(initializer):
        raise TypeError(f"initializer={quoted(initializer)} must be callable")  # the standard library's type
    if not isinstance(initargs, Iterable) or isinstance(initargs, (str, bytes)):
        raise BadValueError(f"initargs={quoted(initargs)} must be a tuple of arguments; write one as (value,)")
    return tuple(initargs)


def _words(sbatch: object) -> tuple[str, ...]:
    if isinstance(sbatch, Iterable) and not isinstance(sbatch, (str, bytes, dict)):
        words = tuple(os.fspath(word) if isinstance(word, os.PathLike) else word for word in sbatch)
        if all(isinstance(word, str) and "\0" not in word for word in words):
            return words
    raise BadValueError(f"sbatch={quoted(sbatch)} must be a list of options, such as ['--partition=short', '-t', '30']")


def choose_placement(where: str, place: Place, job: Allocation | None) -> str:
    if where not in PLACEMENTS:
        raise BadValueError(f"where={quoted(where)} must be one of {', '.join(PLACEMENTS)}")
    if where == "allocation" and not job:
        raise BadValueError(
            "where='allocation' needs the variables of a Slurm job; run this under sbatch or salloc, or use 'jobs'"
        )
    if where != "auto":
        return where
    # salloc gives a heterogeneous job only variables with a suffix, which leave the context unknown.
    in_salloc = place.context == SALLOC or (place.context == JOB and bool(het_suffixes(place.job)))
    # A task, a rank or a worker has only its own share, however many nodes the job has.
    has_a_share = local_ranks(place).count > 1 or worker_share(place)
    if not job or has_a_share or not (in_salloc or place.context in (BATCH, INTERACTIVE)):
        return "local"
    return "allocation" if len(job.nodes) > 1 or (in_salloc and place.node() not in job.nodes) else "local"
