"""`Executor`'s arguments, checked before anything is started."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable
from dataclasses import dataclass

from slurmkit.context import BATCH, INTERACTIVE, JOB, SALLOC, Place, het_suffixes
from slurmkit.context.allocation import Allocation
from slurmkit.context.ranks import local_ranks, worker_share
from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.notation.arguments import checked_count
from slurmkit.notation.sizes import parse_bytes

PLACEMENTS = ("auto", "local", "allocation", "jobs")


@dataclass(frozen=True)
class Options:
    max_workers: int | None
    threads_per_worker: int
    memory_per_worker: str | None
    linger: float | None
    retries: int
    sbatch: Iterable[str]
    address: str | None

    def __post_init__(self) -> None:
        checked = {
            "max_workers": None if self.max_workers is None else checked_count(self.max_workers, "max_workers", 1),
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
        if self.address is not None and not (isinstance(self.address, str) and self.address):
            raise BadValueError(f"address={quoted(self.address)} must be a host name, an IP address or an interface")

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory_per_worker is None else parse_bytes(self.memory_per_worker, "memory_per_worker")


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
