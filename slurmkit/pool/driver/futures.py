"""What a user holds: the future of a submitted task, or the iterator of a map."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, TimeoutError
from typing import Any, cast

_SENT, _CANCELLED = "sent", "cancelled"


class TaskFuture(Future):  # type: ignore[type-arg]
    """A task that a worker hands back unstarted can be cancelled again, which a running `Future` never can."""

    def __init__(self, number: int, on_cancel: Callable[[int], None]) -> None:
        super().__init__()
        self._number, self._on_cancel = number, on_cancel
        # setdefault is atomic, and unlike a lock it is safe in a finalizer or a signal handler.
        self._fate: dict[None, str] = {}

    def claim(self) -> bool:
        """For the dispatcher, before it sends the task. False if the task was cancelled."""
        return self._fate.setdefault(None, _SENT) == _SENT

    def release(self) -> None:
        """For the dispatcher, when the task has come back without having run."""
        if self._fate.get(None) == _SENT:
            self._fate.clear()

    def cancel(self) -> bool:
        if self._fate.setdefault(None, _CANCELLED) != _CANCELLED:
            return False
        try:
            return super().cancel()
        finally:
            self._on_cancel(self._number)

    def running(self) -> bool:
        return self._fate.get(None) == _SENT and not self.done()

    def __repr__(self) -> str:
        return super().__repr__().replace("state=pending", "state=running" if self.running() else "state=pending")


class MapResults:
    """They are kept a batch at a time: a future for each item would cost more than a short task does."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._changed = threading.Condition()
        self._done: dict[int, tuple[list[Any], BaseException | None]] = {}
        self._error: BaseException | None = None

    def deliver(self, start: int, values: list[Any], error: BaseException | None) -> None:
        """The results from item `start` on. `error` is that of the item after them."""
        with self._changed:
            self._done[start] = values, error
            self._changed.notify()

    def fail(self, error: BaseException) -> None:
        """For every item that has no outcome yet."""
        with self._changed:
            self._error = error
            self._changed.notify()

    def iterator(self, deadline: float | None, abandon: Callable[[], None]) -> Iterator[Any]:
        chunks = self._chunks(deadline, abandon)
        results = cast(_Iterator, _Iterator.from_iterable(chunks))
        results.close = chunks.close
        return results

    def _take(self, index: int, deadline: float | None) -> tuple[list[Any], BaseException | None]:
        with self._changed:
            while index not in self._done:
                if self._error:
                    raise self._error
                if not self._changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise TimeoutError
            return self._done.pop(index)

    def _chunks(self, deadline: float | None, abandon: Callable[[], None]) -> Generator[list[Any], None, None]:
        index = 0
        try:
            while index < self._total:
                values, error = self._take(index, deadline)
                yield values
                if error is not None:
                    raise error
                index += len(values)
        finally:
            if index < self._total:
                abandon()


class _Iterator(itertools.chain):  # type: ignore[type-arg]
    """Four times as fast as a generator of single results. As with one, closing it cancels the tasks that wait."""

    close: Callable[[], object]
