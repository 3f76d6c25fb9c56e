"""Workers that come and go together."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Node:
    """Workers that come and go together: this machine's, a step's or a job's."""

    name: str
    label: str  # for messages, such as "job 12_3 on n1"
    workers: int
    takes_tasks: bool = True
    rank: int = 0  # a node gets work only while those of a lower rank are full
    running: dict[int, Any] = field(default_factory=dict, init=False)  # the queue's batches, by worker
    free: list[int] = field(init=False)
    resting: list[int] = field(default_factory=list, init=False)  # their processes could not be started
    last_used: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.free = list(reversed(range(self.workers)))
