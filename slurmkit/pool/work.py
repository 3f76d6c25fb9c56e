"""What users asked for, a call or a map, and the batches that are cut from it."""

from __future__ import annotations

import heapq
import itertools
import math
import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, TimeoutError
from dataclasses import dataclass
from typing import Any, cast

import cloudpickle

from slurmkit.pool.errors import RemoteTraceback, TransferError
from slurmkit.pool.messages import BatchRequest, BatchResults, Failure

BATCH_SECONDS = 0.1  # long beside a round trip, short beside a person's patience
BATCH_BYTES = 8 << 20
BYTES_PER_SECOND = 20e6  # a large function travels with each batch, which must last long enough to pay for that
GROWTH = 256
PATIENCE = 3  # a batch that has taken this many times its planned length is cut short
BATCHES_PER_WORKER = 4


def next_batch_size(items: int, seconds: float, size_bytes: int, target_seconds: float) -> int:
    """From a batch of so many items that took so long, and moved so much."""
    by_time = items * target_seconds / max(seconds, 1e-9)
    return max(int(min(items * GROWTH, by_time, items * BATCH_BYTES / max(size_bytes, 1))), 1)


def load_exception(failure: Failure) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(failure.exception)
    except Exception as why:
        last_line = failure.traceback.strip().rpartition("\n")[2]
        error = TransferError(f"the task raised {last_line}, which the driver cannot unpickle: {why!r}")
    # Not an assignment, which an exception that is a frozen dataclass would refuse.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"in the worker:\n{failure.traceback.rstrip()}"))
    return error


def unpicklable(why: BaseException) -> TransferError:
    error = TransferError(f"the task cannot be pickled: {why}. Open files, locks and connections inside the task")
    error.__cause__ = why
    return error


@dataclass
class Batch:
    """Items `start` to `stop` of some work. `start` moves up as results come."""

    work: Work
    start: int
    stop: int
    attempts: int  # that have ended with the worker's death
    first: int
    sent_bytes: int = 0
    answered: bool = False


class Work(ABC):
    """Used by the dispatcher's thread alone, except where a method says otherwise."""

    def __init__(
        self, function: Callable[..., Any], items: list[Any] | range, star: bool, chunksize: int | None
    ) -> None:
        self._function = function
        self._pickled = b""
        self.items, self.star, self.chunksize = items, star, chunksize
        self.size = chunksize or 1
        self.total = self.waiting = len(items)
        self._spans = [(0, self.total, 0, self.total)]  # a heap of (start, stop, attempts, largest batch)

    def cut(self, workers: int) -> Batch:
        start, stop, attempts, largest = heapq.heappop(self._spans)
        size = self.chunksize or min(self.size, math.ceil(self.total / (workers * BATCHES_PER_WORKER)))
        end = min(start + min(size, largest), stop)
        if end < stop:
            heapq.heappush(self._spans, (end, stop, attempts, largest))
        self.waiting -= end - start
        return Batch(self, start, end, attempts, first=start)

    def put_back(self, start: int, stop: int, attempts: int, largest: int | None = None) -> None:
        if start < stop:
            heapq.heappush(self._spans, (start, stop, attempts, largest or self.total))
            self.waiting += stop - start

    def pickled_function(self) -> bytes:
        self._pickled = self._pickled or cloudpickle.dumps(self._function)
        return self._pickled

    def _target_seconds(self) -> float:
        return BATCH_SECONDS + len(self.pickled_function()) / BYTES_PER_SECOND

    def request(self, batch: Batch) -> BatchRequest:
        items = cloudpickle.dumps(self.items[batch.start : batch.stop])
        batch.sent_bytes = len(items)
        patience = None if self.chunksize else PATIENCE * self._target_seconds()
        return BatchRequest(self.pickled_function(), items, self.star, patience)

    def learn(self, batch: Batch, report: BatchResults) -> None:
        moved = batch.sent_bytes + len(report.values)
        whole = report.final and report.length == report.kept
        self.size = next_batch_size(report.length, report.seconds, moved, self._target_seconds()) if whole else 1

    @abstractmethod
    def begin(self) -> bool:
        """Called before each batch is cut. False if the work was cancelled."""

    @abstractmethod
    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        """The outcome of the items from `start` on. `errors` is by position in `values`."""

    @abstractmethod
    def cancel(self) -> None:
        """Cancel what has not begun."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """End all that has no outcome yet."""


class Call(Work):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function, [()], star=True, chunksize=1)
        self.future: Future[Any] = Future()
        self._begun: bool | None = None

    def begin(self) -> bool:
        if self._begun is None:
            self._begun = self.future.set_running_or_notify_cancel()
        return self._begun

    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        if errors:
            self.future.set_exception(errors[0])
        else:
            self.future.set_result(values[0])

    def cancel(self) -> None:
        if self.future.cancel():
            self.begin()  # `wait` and `as_completed` only hear of it now
            self.waiting = 0

    def fail(self, error: BaseException) -> None:
        self.waiting = 0
        if self.begin() and not self.future.done():
            self.deliver(0, [None], {0: error})


class Map(Work):
    """Results are kept a batch at a time: a future for each item would cost more than a short task does."""

    def __init__(
        self, function: Callable[..., Any], items: list[Any] | range, star: bool, chunksize: int | None
    ) -> None:
        super().__init__(function, items, star, chunksize)
        self._changed = threading.Condition()
        self._done: dict[int, tuple[list[Any], dict[int, BaseException]]] = {}
        self._end: tuple[int, BaseException] | None = None  # from this item on, expect nothing but this error

    def begin(self) -> bool:
        return self._end is None

    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        if isinstance(self.items, list):
            self.items[start : start + len(values)] = [None] * len(values)  # so that results can take their memory
        with self._changed:
            self._done[start] = values, errors
            self._changed.notify()

    def _end_at(self, index: int, error: BaseException) -> None:
        self.waiting, self._spans = 0, []
        with self._changed:
            if not self._end or index < self._end[0]:
                self._end = index, error
            self._changed.notify()

    def put_back(self, start: int, stop: int, attempts: int, largest: int | None = None) -> None:
        if not self._end:
            super().put_back(start, stop, attempts, largest)
        elif start < stop:
            self._end_at(start, self._end[1])

    def cancel(self) -> None:
        self._end_at(self._spans[0][0] if self._spans else self.total, CancelledError())

    def fail(self, error: BaseException) -> None:
        self._end_at(0, error)

    def _take(self, index: int, deadline: float | None) -> tuple[list[Any], dict[int, BaseException]]:
        with self._changed:
            while index not in self._done:
                if self._end and index >= self._end[0]:
                    raise self._end[1]
                if not self._changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise TimeoutError
            return self._done.pop(index)

    def results(self, deadline: float | None, abandon: Callable[[Work], None]) -> Iterator[Any]:
        """For the user's thread."""
        chunks = self._chunks(deadline, abandon)
        results = cast(Results, Results.from_iterable(chunks))
        results.close = chunks.close
        return results

    def _chunks(self, deadline: float | None, abandon: Callable[[Work], None]) -> Generator[list[Any], None, None]:
        index = 0
        try:
            while index < self.total:
                values, errors = self._take(index, deadline)
                if errors:
                    yield values[: min(errors)]
                    raise errors[min(errors)]
                index += len(values)
                yield values
        finally:
            if index < self.total:
                abandon(self)


class Results(itertools.chain):  # type: ignore[type-arg]
    """Four times as fast as a generator of single results. As with one, closing it cancels the tasks that wait."""

    close: Callable[[], object]
