"""What a user holds: the future of a submitted task, or the iterator of a map."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError, TimeoutError
from contextlib import suppress
from typing import Any, Protocol, cast

from slurmkit.pool.errors import JournalError, RemoteTraceback

_SENT, _CANCELLED, _CALLS_BACK = "sent", "cancelled", "calls back"


def _is_the_journals(error: BaseException) -> bool:
    """Tell whether a result could not be stored. An error that a task has raised has the worker's traceback."""
    return isinstance(error, JournalError) and not isinstance(error.__cause__, RemoteTraceback)


class Receiver(Protocol):
    """Where a task's outcomes go. The dispatcher calls the first four, and the delivering thread the rest."""

    def claim(self) -> bool:
        """Mark the call as running, before it is sent. Returns False if it was cancelled."""

    def release(self, may_have_run: bool) -> None:
        """A task that was sent waits again."""

    def may_be_cancelled(self) -> bool: ...

    def forgo_callbacks(self) -> bool:
        """Whether `deliver` will call none of the user's code. If so, it must be called at once."""

    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        """The outcomes from index `start` on. `errors` are by their positions among `values`."""

    def on_cancelled(self, start: int, count: int) -> None: ...

    def fail(self, error: BaseException) -> None:
        """Fail every call that has no outcome yet."""


# It is given the index of the first of some values, the values, and the positions of those that are errors.
Keep = Callable[[int, list[Any], Collection[int]], list[Any]]


class Keeping:
    """A receiver whose results pass through `keep` first. If that raises, they fail, and so does the pool."""

    def __init__(self, receiver: Receiver, keep: Keep) -> None:
        self._receiver, self._keep = receiver, keep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._receiver, name)

    def forgo_callbacks(self) -> bool:
        return False  # a slow disk must not hold up scheduling

    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        try:
            values = self._keep(start, values, errors)
        except Exception as error:
            self._receiver.deliver(start, values, {0: error})
            raise
        self._receiver.deliver(start, values, errors)


def keeping(receiver: Receiver, keep: Keep | None) -> Receiver:
    return cast(Receiver, Keeping(receiver, keep)) if keep else receiver


class _LazyCondition(type(threading.RLock())):  # type: ignore[misc]
    """A `Condition` is eight objects for the garbage collector to visit, and most futures are never waited for."""

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._real = self._real or threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real:
            self._real.notify_all()
            self._real = None  # it refers to this lock


class TaskFuture(Future):  # type: ignore[type-arg]
    """A task that a worker hands back unstarted can be cancelled again, which a running `Future` never can."""

    def __init__(self, on_cancel: Callable[[list[int]], None]) -> None:
        super().__init__()
        self._condition = _LazyCondition()
        self.number = 0  # of its task
        self._on_cancel, self._may_have_run = on_cancel, False
        # setdefault is atomic, and unlike a lock it is safe in a finalizer or a signal handler.
        self._fate: dict[str | None, str] = {}

    def claim(self) -> bool:
        return self._fate.setdefault(None, _SENT) == _SENT

    def release(self, may_have_run: bool) -> None:
        self._may_have_run |= may_have_run
        if not self._may_have_run and self._fate.get(None) == _SENT:
            del self._fate[None]

    def may_be_cancelled(self) -> bool:
        return self._fate.get(None) != _SENT

    def forgo_callbacks(self) -> bool:
        return not self._fate.setdefault(_CALLS_BACK, "")

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if not self._fate.setdefault(_CALLS_BACK, _CALLS_BACK):
            self.exception()  # its result is being set, so this thread makes the call
        super().add_done_callback(fn)

    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        if errors:
            self.set_exception(errors[0])
        else:
            self.set_result(values[0])

    def on_cancelled(self, start: int, count: int) -> None:
        self.cancel()  # a thread that began this may not have finished
        self.set_running_or_notify_cancel()  # `wait` and `as_completed` only hear of it now

    def fail(self, error: BaseException) -> None:
        if not self.claim():
            self.on_cancelled(0, 1)
        elif not self.done():
            self.set_exception(error)

    def cancel(self) -> bool:
        if self._fate.setdefault(None, _CANCELLED) != _CANCELLED:
            return False
        try:
            return super().cancel()
        finally:
            self._on_cancel([self.number])

    def running(self) -> bool:
        return self._fate.get(None) == _SENT and not self.done()

    def __repr__(self) -> str:
        return super().__repr__().replace("state=pending", "state=running" if self.running() else "state=pending")


class BatchResults:
    """The outcomes of several calls as one future, which has the list of their values or the first error to come."""

    def __init__(self, length: int) -> None:
        self.future: Future[list[Any]] = Future()
        self._values: list[Any] = [None] * length
        self._missing = length

    def claim(self) -> bool:
        return True

    def release(self, may_have_run: bool) -> None:
        pass

    def may_be_cancelled(self) -> bool:
        return True

    def forgo_callbacks(self) -> bool:
        return False

    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        if errors:
            self.fail(errors[min(errors)])
            return
        self._values[start : start + len(values)] = values
        self._missing -= len(values)
        if not self._missing:
            with suppress(InvalidStateError):  # it was cancelled
                self.future.set_result(self._values)

    def on_cancelled(self, start: int, count: int) -> None:
        self.fail(CancelledError())

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # it was cancelled, or an earlier call has failed
            self.future.set_exception(error)


class MapResults:
    """They are kept a batch at a time: a future for each item would cost more than a short task does."""

    def __init__(self, returns_exceptions: bool = False) -> None:
        self._returns_exceptions = returns_exceptions
        self.numbers: list[int] = []  # of its tasks
        self._changed = threading.Condition()
        self._done: dict[int, tuple[list[Any], BaseException | None]] = {}
        self._error: BaseException | None = None

    def claim(self) -> bool:
        return True

    def release(self, may_have_run: bool) -> None:
        pass

    def may_be_cancelled(self) -> bool:
        return True

    def forgo_callbacks(self) -> bool:
        return True

    def deliver(self, start: int, values: list[Any], errors: dict[int, BaseException]) -> None:
        """Unless it returns exceptions, the iterator ends at the first, so nobody sees what comes after that."""
        if errors and self._returns_exceptions and not any(map(_is_the_journals, errors.values())):
            values, errors = [errors.get(at, value) for at, value in enumerate(values)], {}
        with self._changed:
            self._done[start] = (values[: min(errors)], errors[min(errors)]) if errors else (values, None)
            self._changed.notify()

    def end_with(self, index: int, error: BaseException) -> None:
        with self._changed:
            self._done[index] = [], error
            self._changed.notify()

    def on_cancelled(self, start: int, count: int) -> None:
        self.end_with(start, CancelledError())

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = error
            self._changed.notify()

    def iterator(self, length: int, deadline: float | None, on_cancel: Callable[[list[int]], None]) -> Iterator[Any]:
        chunks = self._chunks(length, deadline, on_cancel)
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

    def _chunks(
        self, length: int, deadline: float | None, on_cancel: Callable[[list[int]], None]
    ) -> Generator[Iterable[Any], None, None]:
        index = 0
        try:
            while index < length:
                values, error = self._take(index, deadline)
                index += len(values)
                if not values or type(values[0]) in (int, float):
                    yield values
                else:  # each is let go as it is taken
                    values.reverse()
                    yield map(list.pop, itertools.repeat(values, len(values)))
                if error is not None:
                    raise error
        finally:
            if index < length:
                on_cancel(self.numbers)


class _Iterator(itertools.chain):  # type: ignore[type-arg]
    """Four times as fast as a generator of single results. As with one, closing it cancels the tasks that wait."""

    close: Callable[[], object]
