"""The workers of one agent, as the queue and the placements know them."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from typing import Any

from slurmkit.pool.request import Size
from slurmkit.pool.room import Room


@dataclass(eq=False)
class WorkerGroup:
    """Workers that come and go together: this machine's, a step's or a job's. Times are by `time.monotonic`."""

    name: str
    label: str  # for messages, such as "job 12_3 on n1"
    workers: int
    cpus: int = 1
    memory_bytes: int = 0
    host: str = ""
    first_index: int = 0  # of its workers, among all of the pool's on that host
    began: float = field(default_factory=time.monotonic)
    joined: float = field(default_factory=time.monotonic)
    last_batch_began: float = 0.0
    idle_since: float = field(default_factory=time.monotonic)
    ends: float = math.inf  # its job's time limit, if a new job could take over
    last_task_seconds: float = 0.0
    has_warned: bool = False  # of a worker that cannot start

    takes_tasks: bool = True
    rank: int = 0  # a group gets work only while those of a lower rank are full

    # The queue's.
    running: dict[int, Any] = field(default_factory=dict, init=False)  # batches, by worker
    free: list[int] = field(init=False)
    room: Room = field(init=False)  # its placement describes it, before it joins
    resting: list[int] = field(default_factory=list, init=False)  # their processes could not be started
    last_used: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.free = list(reversed(range(self.workers)))
        self.room = Room(self.workers, Size(self.workers), Size())

    def has_time(self) -> bool:
        """Tell whether there is time for another task as long as the last.

        A new group always has, or no task might be tried.
        """
        return not self.last_task_seconds or time.monotonic() + self.last_task_seconds < self.ends
