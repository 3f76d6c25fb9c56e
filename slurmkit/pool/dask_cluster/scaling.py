"""How many jobs a dask cluster wants, and which of them are to go. Nothing here does I/O or reads a clock."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

# Shares of the workers' memory. dask starts to spill at the first, and the gap keeps a job from coming and going.
GROW_SHARE, SHRINK_SHARE = 0.6, 0.5
HANDOVER_SECONDS = 30.0


class Load(NamedTuple):
    """What the scheduler has to do and to hold."""

    tasks: int = 0  # that run, or lack only a worker
    target_workers: int = 0  # dask's own estimate for those, from how long such tasks take
    data_bytes: int | None = None  # None if the workers hold nothing
    scatters: int = 0  # that are under way, or wait for a worker


class DaskJob(NamedTuple):
    """A job that has joined the cluster."""

    name: str
    workers: int = 1  # that are connected
    tasks: int = 0
    data_bytes: int = 0
    memory_bytes: int = 0
    has_actors: bool = False
    is_retiring: bool = False
    seconds_left: float = math.inf
    life_seconds: float = math.inf  # what it had left when it joined

    def notice_seconds(self, arrival_seconds: float) -> float:
        """Return how long before its time limit a replacement is asked for.

        Asking early costs little, as this job is given back when the other arrives.
        """
        return min(max(self.life_seconds / 4, 2 * arrival_seconds + HANDOVER_SECONDS), self.life_seconds / 2)

    def is_expiring(self, arrival_seconds: float) -> bool:
        return self.seconds_left < self.notice_seconds(arrival_seconds)

    def is_overdue(self, arrival_seconds: float) -> bool:
        """Whether it can wait no longer for its own replacement."""
        return self.seconds_left < self.notice_seconds(arrival_seconds) / 2


def jobs_for_tasks(load: Load, workers_per_job: int, threads_per_worker: int) -> int:
    workers = min(max(load.target_workers, 1), math.ceil(load.tasks / threads_per_worker))
    return max(math.ceil(workers / workers_per_job), min(load.scatters, 1))


def jobs_for_data(load: Load, jobs: Sequence[DaskJob], share: float) -> int:
    """Return how many jobs hold the data in that share of their memory."""
    if load.data_bytes is None:
        return 0
    each = min((job.memory_bytes for job in jobs if job.memory_bytes), default=math.inf)
    return max(math.ceil(load.data_bytes / (share * each)), 1)


class RecentDemand:
    """Remembers when each number of jobs was last wanted.

    dask spreads even a trickle of tasks over all its workers, so no one worker's idle time shows that it is spare.
    """

    def __init__(self) -> None:
        self.last_wanted: list[float] = []  # at index N, when more than N jobs were

    def note(self, jobs: int, now: float) -> None:
        self.last_wanted[:jobs] = [now] * jobs

    def most_since(self, since: float) -> int:
        return sum(when >= since for when in self.last_wanted)


def jobs_to_retire(jobs: Sequence[DaskJob], wanted: int, kept: int, arrival_seconds: float) -> list[str]:
    """Choose the jobs that are to hand over their data.

    `wanted` jobs are needed now, and up to `kept` may stay idle. A job with actors can hand over only its other data.
    """
    staying = [job for job in jobs if job.workers and not job.is_retiring]
    fresh = [job for job in staying if not job.is_expiring(arrival_seconds)]
    others, chosen = len(staying) - 1, []
    for job in sorted(set(staying) - set(fresh), key=lambda job: (job.seconds_left, job.name)):
        is_replaced = bool(fresh) and others >= wanted
        # Where a limit on running jobs holds the replacements back, this makes room for them.
        must_go = job.is_overdue(arrival_seconds) and others > 0
        if is_replaced or must_go or (not job.tasks and others >= kept):
            chosen.append(job.name)
            others -= not job.has_actors
    idle = [job for job in fresh if not job.tasks and not job.has_actors]
    idle.sort(key=lambda job: (job.data_bytes, job.seconds_left))
    return chosen + [job.name for job in idle[: max(len(fresh) - kept, 0)]]


def job_without_an_heir(jobs: Sequence[DaskJob], retire: Sequence[str], arrival_seconds: float) -> DaskJob | None:
    """Return the job that is about to end with data, if no other could take that."""
    others = [job for job in jobs if job.workers and not job.is_retiring and job.name not in retire]
    return others[0] if len(others) == 1 and others[0].data_bytes and others[0].is_overdue(arrival_seconds) else None
