"""The one record of work that was given to the pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.pool.driver.futures import Receiver
from slurmkit.pool.driver.script import Snapshot
from slurmkit.pool.driver.store import Part, StoredPickle
from slurmkit.pool.request import NO_REQUEST, Request
from slurmkit.pool.wire.messages import EACH

MOST_KINDS = 1024  # that the pool remembers


class TaskKind(NamedTuple):
    """Calls of a kind take about equally long, and about as much memory."""

    code: int  # an id
    name: str  # of the function


class Initializer(NamedTuple):
    number: int
    script: Snapshot
    call: StoredPickle
    keeps: object


class Work(NamedTuple):
    """What a worker needs besides a task's arguments. Tasks that have equal ones travel with one copy."""

    script: Snapshot
    initializer: Initializer | None
    function: StoredPickle
    function_number: int  # 0 if the function holds nothing that can change
    form: int


@dataclass(eq=False)
class Task:
    """Calls of one function, pickled as they were when they were given: one for `submit`, or a page of a `map`."""

    number: int  # tasks start in this order
    length: int  # how many calls it has
    kind: TaskKind
    work: Work
    arguments: StoredPickle
    receiver: Receiver
    layout: int = EACH  # of its arguments
    first: int = 0  # the index of its first call in its map
    map_length: int = 0  # as far as is known; 0 for `submit`
    chunksize: int | None = None
    borrows: bool = False  # whether its map has items that are part of its function or of a global
    size_bytes: int = 0  # of its arguments, less `parts`
    parts: Sequence[Part] = ()  # of its arguments, which other tasks may have too
    keeps: object = None  # the driver's objects that must last as long as it does
    tag: bytes = b""  # to put before each line that it prints
    request: Request = NO_REQUEST
    owner: object = None  # the `Executor.options` through which it came

    # The queue's.
    waiting: list[tuple[int, int]] = field(default_factory=list)  # a heap of the starts and stops of calls
    unfinished: int = 0
    is_queued: bool = False
    is_cancelled: bool = False
    may_retry_on: bool = True  # until a shutdown cancels what waits


class Span(NamedTuple):
    """Some calls of a task."""

    task: Task
    start: int
    stop: int
