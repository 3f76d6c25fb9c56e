"""What the driver and a worker say to each other. Users' objects stay pickled, so that only those two load them."""

from __future__ import annotations

from typing import NamedTuple


class BatchRequest(NamedTuple):
    """A batch: one function, to be called on each of some items."""

    function: bytes
    items: bytes
    star: bool  # each item is a tuple of arguments
    patience_seconds: float | None  # after this long, items that have not begun are handed back


class Failure(NamedTuple):
    exception: bytes
    traceback: str


class BatchResults(NamedTuple):
    """The results of a batch's next items."""

    values: bytes  # a list, with None for each failure
    length: int
    failures: dict[int, Failure]  # by position in `values`
    kept: int  # how many of the batch's items, from its first, this worker answers for
    final: bool
    seconds: float
    cpu_seconds: float


class Unreadable(NamedTuple):
    """The worker could not unpickle a batch, so none of it ran."""

    failure: Failure
    function_is_at_fault: bool


class Death(NamedTuple):
    cause: str
    position: int  # in the batch, of the item that was running
    status: int | None = None  # the process's exit status, which is negative for a signal


class FailedStart(NamedTuple):
    """The worker's process ended before it could take a batch."""

    cause: str


class Reply(NamedTuple):
    """Each request gets one reply. Until a reply is final, the driver asks for the next by sending None."""

    stdout: bytes
    stderr: bytes
    outcome: BatchResults | Unreadable | Death | FailedStart | None

    @property
    def final(self) -> bool:
        return self.outcome.final if isinstance(self.outcome, BatchResults) else self.outcome is not None
