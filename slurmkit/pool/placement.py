"""What the dispatcher needs of a place where workers run."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Optional

from slurmkit.pool.messages import Reply, Request
from slurmkit.pool.work import Batch


@dataclass(eq=False)
class Crew:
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
        """For another task as long as its last. A new crew always has, or no task might ever be tried."""
        return not self.last_task_seconds or time.monotonic() + self.last_task_seconds < self.ends


# Takes a worker's reply, from any thread. None means that the request never reached the worker.
OnReply = Callable[[Crew, int, Optional[Reply]], None]


class Placement(ABC):
    """Used by the dispatcher's thread alone."""

    def __init__(self, on_reply: OnReply) -> None:
        self.on_reply = on_reply
        self.crews: dict[str, Crew] = {}
        self.returned_cpu_seconds = 0.0

    def cpu_seconds_held(self) -> float:
        now = time.monotonic()
        return self.returned_cpu_seconds + sum(crew.cpus * (now - crew.began) for crew in self.crews.values())

    def dismiss(self, crew: Crew) -> None:
        del self.crews[crew.name]
        self.returned_cpu_seconds += crew.cpus * (time.monotonic() - crew.began)

    def is_open(self) -> bool:
        """Whether batches may be handed out now."""
        return True

    @abstractmethod
    def send(self, crew: Crew, worker: int, request: Request | None) -> None: ...

    @abstractmethod
    def tend(self, waiting: int, closing: bool) -> list[tuple[Crew, str]]:
        """Grow or shrink for this many tasks without a worker. Returns the crews that were lost, each with the cause.

        When `closing`, no new task will come. Raises WorkerStartError if those tasks can never run.
        """

    @abstractmethod
    def close(self) -> list[Reply]:
        """End every worker, busy or not. Returns what they printed last."""
