"""The thread that loads results, sets futures and prints. Users' code runs here, where it cannot hold up scheduling."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Collection
from queue import SimpleQueue
from typing import Any

from slurmkit.pool.causes import Cause
from slurmkit.pool.driver.batch import count_calls, each_call
from slurmkit.pool.driver.generators import Generators
from slurmkit.pool.driver.task import Span
from slurmkit.pool.errors import RemoteTraceback, TransferError, WorkerLostError
from slurmkit.pool.summary import Summary
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.messages import Results, TaskFailure
from slurmkit.pool.wire.pickler import HASHED_TOO_SOON, is_from_hashing

QUICK_BYTES = 4096


def remote_traceback(text: str) -> RemoteTraceback:
    return RemoteTraceback(f"in the worker:\n{text.rstrip()}")


def last_line(traceback: str) -> str:
    return traceback.strip().rpartition("\n")[2]


def _load_exception(failure: TaskFailure) -> BaseException:
    error: BaseException
    try:
        error = (
            TransferError(failure.exception) if isinstance(failure.exception, str) else payload.load(failure.exception)
        )
    except BaseException as why:
        error = TransferError(
            f"the task raised {last_line(failure.traceback)}, which the driver cannot unpickle: {why!r}"
        )
    # Not an assignment, which an exception that is a frozen dataclass would refuse.
    BaseException.__setattr__(error, "__cause__", remote_traceback(failure.traceback))
    return error


def _unloadable(why: BaseException) -> TransferError:
    fix = ". Give the driver more memory, or return a file's name" if isinstance(why, MemoryError) else ""
    fix = f". {HASHED_TOO_SOON}" if is_from_hashing(why) else fix
    cause = str(why) if isinstance(why, pickle.UnpicklingError) else repr(why)
    error = TransferError(f"the driver cannot unpickle a task's result: {cause}{fix}")
    error.__cause__ = why
    return error


def _load(results: Results) -> tuple[list[Any], dict[int, BaseException]]:
    """The values, with None wherever there is an error."""
    errors = {position: _load_exception(failure) for position, failure in results.failures.items()}
    values: list[Any] = [] if results.groups and results.groups[0][0] is None else [None] * results.length
    for positions, pickled in results.groups:
        try:
            loaded = payload.load(pickled)
        except BaseException as why:
            loaded = [None] * results.length
            errors |= dict.fromkeys(positions or range(results.length), _unloadable(why))
        if positions is None:
            values = loaded
        else:
            for position, value in zip(positions, loaded):
                values[position] = value
    for position, pickled in results.singles.items():
        try:
            values[position] = payload.load(pickled)
        except BaseException as why:
            errors[position] = _unloadable(why)
    return values, errors


def lost_error(attempts: int, cause: Cause) -> WorkerLostError:
    times = "its worker" if attempts == 1 else f"its worker {attempts} times; the last time"
    return WorkerLostError(f"the task lost {times}: {cause.text}")


class Delivery(threading.Thread):
    """It makes the calls that are posted to it, in their order.

    `all_but`, `error`, `count` and `cancelled` are for posting.
    """

    def __init__(self, summary: Summary, generators: Generators, on_error: Callable[[BaseException], None]) -> None:
        super().__init__(name="slurmkit-delivery", daemon=True)
        self._summary, self._generators, self._on_error = summary, generators, on_error
        self._calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._unmade: list[None] = []  # an item for each call, until it has returned

    def post(self, *call: Any) -> None:
        """Queue a function and its arguments. Any thread may call this."""
        self._unmade.append(None)
        self._calls.put(call)

    def post_results(self, spans: list[Span], results: Results) -> None:
        """A few numbers for which nobody has a callback are delivered at once, if nothing has to come before them."""
        is_quick = results.is_plain and len(spans) == 1 and results.size_bytes <= QUICK_BYTES
        if is_quick and not self._unmade and spans[0].task.receiver.forgo_callbacks():
            self._results(spans, results)
        else:
            self.post(self._results, spans, results)

    def finish(self) -> None:
        self.post()
        self.join()

    def run(self) -> None:
        while self._make(self._calls.get()):
            pass

    def _make(self, call: tuple[Any, ...]) -> bool:
        try:
            if call:
                call[0](*call[1:])
        except BaseException as error:
            self._on_error(error)
        self._unmade.pop()
        return bool(call)

    def _outcomes(self, results: Results) -> tuple[list[Any], dict[int, BaseException]]:
        values, errors = _load(results)
        for positions, generator, copy in results.draws:
            if error := self._generators.on_draw(generator, copy):
                errors = dict.fromkeys(positions, error) | errors
        return values, errors

    def _results(self, spans: list[Span], results: Results) -> None:
        self._deliver(spans, *self._outcomes(results))

    def all_but(
        self, spans: list[Span], results: Results, retried: Collection[int], withheld: list[BaseException] | None
    ) -> None:
        """Deliver the calls that are not to be retried. Given `withheld`, errors go there instead."""
        values, errors = self._outcomes(results)
        for at, call in enumerate(each_call(spans)):
            if at in retried:
                continue
            if at in errors and withheld is not None:
                withheld.append(errors[at])
            else:
                self._deliver([call], [values[at]], {0: errors[at]} if at in errors else {})

    def error(self, spans: list[Span], error: BaseException) -> None:
        count = count_calls(spans)
        self._deliver(spans, [None] * count, dict.fromkeys(range(count), error))

    def count(self, tasks: int, failed: int) -> None:
        self._summary.tasks += tasks
        self._summary.failed += failed

    def _deliver(self, spans: list[Span], values: list[Any], errors: dict[int, BaseException]) -> None:
        self.count(len(values), len(errors))
        end = 0
        for task, start, stop in spans:
            first, end = end, end + stop - start
            own = {at - first: errors[at] for at in range(first, end) if at in errors} if errors else errors
            try:
                task.receiver.deliver(task.first + start, values if len(spans) == 1 else values[first:end], own)
            except BaseException as error:  # a callback raised SystemExit, or the user has set this future
                self._on_error(error)

    def cancelled(self, spans: list[Span]) -> None:
        for task, start, stop in spans:
            task.receiver.on_cancelled(task.first + start, stop - start)
