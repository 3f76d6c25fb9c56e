"""What the dispatcher needs of a place where workers run."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Optional

from slurmkit.pool.messages import BatchRequest, Reply
from slurmkit.pool.work import Batch


@dataclass(eq=False)
class WorkerGroup:
    """Workers that come and go together: this machine's, a step's or a job's. Times are by `time.monotonic`."""

    name: str
    label: str  # for messages, such as "job 12_3 on n1"
    workers: int
    cpus: int
    began: float
    idle_since: float = field(default_factory=time.monotonic)
    running: dict[int, Batch] = field(default_factory=dict)  # by worker
    free: list[int] = field(init=False)
    usable: bool = True
    ends: float = math.inf  # its job's time limit, if a new job could take over
    last_task_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.free = list(reversed(range(self.workers)))

    def has_time(self) -> bool:
        """For another task as long as its last. A new group always has, or no task might ever be tried."""
        return not self.last_task_seconds or time.monotonic() + self.last_task_seconds < self.ends


# Takes a worker's reply, from any thread. None means that the request never reached the worker.
OnReply = Callable[[WorkerGroup, int, Optional[Reply]], None]


class Placement(ABC):
    """Used by the dispatcher's thread alone."""

    def __init__(self, on_reply: OnReply) -> None:
        self.on_reply = on_reply
        self.groups: dict[str, WorkerGroup] = {}
        self.returned_cpu_seconds = 0.0

    def cpu_seconds_held(self) -> float:
        now = time.monotonic()
        return self.returned_cpu_seconds + sum(group.cpus * (now - group.began) for group in self.groups.values())

    def dismiss(self, group: WorkerGroup) -> None:
        del self.groups[group.name]
        self.returned_cpu_seconds += group.cpus * (time.monotonic() - group.began)

    def is_open(self) -> bool:
        """Whether batches may be handed out now."""
        return True

    @abstractmethod
    def send(self, group: WorkerGroup, worker: int, request: BatchRequest | None) -> None: ...

    @abstractmethod
    def rescale(self, waiting: int, closing: bool) -> list[tuple[WorkerGroup, str]]:
        """Grow or shrink for this many tasks without a worker. Returns the groups that were lost, each with the cause.

        When `closing`, no new task will come. Raises WorkerStartError if those tasks can never run.
        """

    @abstractmethod
    def close(self) -> list[Reply]:
        """End every worker, busy or not. Returns what they printed last."""
