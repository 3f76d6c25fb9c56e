"""What the dispatcher needs of a place where workers run."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from slurmkit.pool.causes import Cause
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.placements.scaling import first_free_index
from slurmkit.pool.request import Size
from slurmkit.pool.room import Need
from slurmkit.pool.wire.messages import MemoryUsage, Order, Reply

logger = logging.getLogger("slurmkit")


ASK_SLURM = "Ask Slurm for more with {}, or lower it"


def warn_of_few_cpus(place: str, workers: int, threads: int, cpus: int) -> bool:
    """Where GPUs decide the number of workers, as an idle GPU costs more than a shared CPU. True if it warned."""
    if is_short := workers * threads > cpus:
        logger.warning(
            f"on {place}, {workers} workers with GPUs want {workers * threads} CPUs and must share {cpus}. "
            "Ask Slurm for more with --cpus-per-gpu or -c"
        )
    return is_short


class Listener(NamedTuple):
    """How a placement reaches the dispatcher. Other threads may use only `post`, `take_turn` and `post_error`."""

    post: Callable[..., None]  # takes a function and its arguments, to be called in the dispatcher's thread
    take_turn: Callable[..., None]  # likewise, but it may call the function at once
    on_join: Callable[[WorkerGroup], None]
    on_reply: Callable[[WorkerGroup, Reply], None]
    on_usage: Callable[[WorkerGroup, MemoryUsage], None]
    on_output: Callable[[Reply], None]  # what a worker printed as it ended
    on_leave: Callable[[WorkerGroup, Cause], None]
    post_error: Callable[[BaseException], None]  # which breaks the pool


class Placement(ABC):
    """Used by one thread at a time, though any may use `max_workers`, `worker_size` and `why_never`."""

    is_remote = True

    def __init__(self, listener: Listener, max_workers: int, worker_size: Size) -> None:
        self.listener, self.max_workers, self.worker_size = listener, max_workers, worker_size
        self.groups: dict[str, WorkerGroup] = {}
        self._returned_cpu_seconds = 0.0

    def cpu_seconds_held(self) -> float:
        now = time.monotonic()
        return self._returned_cpu_seconds + sum(group.cpus * (now - group.began) for group in self.groups.values())

    def admit(self, group: WorkerGroup) -> None:
        neighbours = [other for other in self.groups.values() if other.host == group.host]
        group.first_index = first_free_index(
            [(other.first_index, other.workers) for other in neighbours], group.workers
        )
        self.groups[group.name] = group
        self.listener.on_join(group)

    def dismiss(self, group: WorkerGroup, cause: Cause) -> None:
        """The tasks that it is running have lost their workers."""
        self.stop_counting(group)
        self.listener.on_leave(group, cause)

    def stop_counting(self, group: WorkerGroup) -> None:
        del self.groups[group.name]
        self._returned_cpu_seconds += group.cpus * (time.monotonic() - group.began)

    def is_open(self) -> bool:
        """Whether batches may be handed out now."""
        return True

    @abstractmethod
    def send(self, group: WorkerGroup, order: Order) -> None: ...

    @abstractmethod
    def why_never(self, need: Need) -> str:
        """Say why no worker could ever take a batch of this need. Empty if one may."""

    @abstractmethod
    def rescale(self, demand: Mapping[Need, int], closing: bool) -> None:
        """Grow or shrink for these counts of tasks without a worker. When `closing`, no new task will come.

        Raises WorkerStartError if those tasks can never run.
        """

    @abstractmethod
    def on_no_workers(self, group: WorkerGroup, cause: str) -> None:
        """Learn that none of this group's workers can be started."""

    @abstractmethod
    def close(self) -> None:
        """End every worker."""
