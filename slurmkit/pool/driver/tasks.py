"""What users have asked for and not yet got. Here their objects are pickled and loaded, and their futures are set."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from slurmkit.pool.batching import BATCH_BYTES
from slurmkit.pool.driver.contents import Block, Content
from slurmkit.pool.driver.futures import MapResults, TaskFuture
from slurmkit.pool.driver.packer import Packer
from slurmkit.pool.errors import RemoteTraceback, TransferError, WorkerLostError
from slurmkit.pool.queue import Cancelled, Lost, Returned
from slurmkit.pool.summary import Summary
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.blocks import Split, TaskPickle
from slurmkit.pool.wire.messages import Calls, Failure, Items, Results
from slurmkit.pool.wire.payload import Pickled


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    future: TaskFuture
    may_have_run: bool = False


@dataclass
class Map:
    function: Callable[..., Any]
    items: list[Any] | range
    star: bool
    chunksize: int | None
    results: MapResults
    pickled_function: TaskPickle = b""
    blocks: list[Block] = field(default_factory=list)  # the function's
    error: BaseException | None = None  # that its function is to blame for
    ended: int = 0


class PackedCalls(NamedTuple):
    calls: Calls
    blocks: list[Block]
    size_bytes: int
    cancelled: list[int]
    unpicklable: dict[int, BaseException]


class PackedItems(NamedTuple):
    items: Items
    blocks: list[Block]
    size_bytes: int


def size_of(pickled: TaskPickle | None) -> int:
    """What a worker must read to load it, which leaves out its arrays."""
    return pickled.size if isinstance(pickled, Split) else len(pickled or b"")


def kind_of(function: object) -> Hashable:
    """The same for calls that run the same code, however often a lambda, partial or bound method is made anew."""
    while isinstance(function, (functools.partial, MethodType)):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if isinstance(function, FunctionType):
        return id(function.__code__)
    return id(function) if isinstance(function, type) or _is_built_in(function) else id(type(function))


def _is_built_in(function: object) -> bool:
    return type(function) is type(abs) and isinstance(function.__self__, ModuleType)  # type: ignore[attr-defined]


def _transfer_error(message: str, why: BaseException) -> TransferError:
    error = TransferError(message)
    error.__cause__ = why
    return error


def unpicklable(why: BaseException, what: str = "the task") -> TransferError:
    is_large = isinstance(why, (OverflowError, MemoryError))
    inside = "Make any open file, lock or connection inside the task, not in an argument or a global"
    fix = "Pass a file's name instead" if is_large else inside
    return _transfer_error(f"{what} cannot be pickled: {str(why).rstrip('.') or repr(why)}. {fix}", why)


def _unloadable(why: BaseException) -> TransferError:
    fix = ". Give the driver more memory, or return a file's name" if isinstance(why, MemoryError) else ""
    return _transfer_error(f"the driver cannot unpickle a task's result: {why!r}{fix}", why)


def remote_traceback(text: str) -> RemoteTraceback:
    return RemoteTraceback(f"in the worker:\n{text.rstrip()}")


def last_line(traceback: str) -> str:
    return traceback.strip().rpartition("\n")[2]


def load_exception(failure: Failure) -> BaseException:
    error: BaseException
    try:
        error = payload.load(failure.exception)
    except Exception as why:
        raised = last_line(failure.traceback)
        error = TransferError(f"the task raised {raised}, which the driver cannot unpickle: {why!r}")
    # Not an assignment, which an exception that is a frozen dataclass would refuse.
    BaseException.__setattr__(error, "__cause__", remote_traceback(failure.traceback))
    return error


def _pickle_call(
    call: Call, functions: dict[int, TaskPickle], dump: Callable[[object], TaskPickle]
) -> tuple[TaskPickle, TaskPickle | None]:
    """`functions` has the pickles that this batch's calls can share, by the function's id."""
    function = call.function
    if not (isinstance(function, FunctionType) or _is_built_in(function)):
        # An object may be among its own method's arguments, and must still be one object there.
        return dump(functools.partial(function, *call.args, **call.kwargs)), None
    if not (pickled := functions.get(id(function))):
        pickled = functions[id(function)] = dump(function)
    return pickled, dump((call.args, call.kwargs))


class Tasks:
    """Used by the dispatcher's thread alone. Calls and maps have the numbers by which the queue knows them."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self.calls: dict[int, Call] = {}
        self.maps: dict[int, Map] = {}
        self.packer = Packer()

    def pack_calls(self, numbers: Sequence[int], held: Container[Content]) -> PackedCalls:
        """As many of them as fit one message to a node that has `held`. From now on they cannot be cancelled."""
        packed: list[tuple[TaskPickle, TaskPickle | None]] = []
        functions: dict[int, TaskPickle] = {}
        blocks: list[Block] = []
        dump = functools.partial(self.packer.dump, blocks=blocks, held=held)
        cancelled, errors, size = [], {}, 0
        for number in numbers:
            call = self.calls[number]
            if not call.future.claim():
                cancelled.append(number)
                continue
            is_shared, copied_before = id(call.function) in functions, self.packer.contents.copied_bytes
            self.packer.submissions.current = number
            try:
                function, arguments = _pickle_call(call, functions, dump)
            except Exception as why:
                errors[number] = unpicklable(why)
                continue
            packed.append((function, arguments))
            size += size_of(arguments) + (0 if is_shared else size_of(function))
            size += self.packer.contents.copied_bytes - copied_before
            if size > BATCH_BYTES:
                break
        return PackedCalls(Calls(packed), blocks, size, cancelled, dict(errors))

    def pack_items(self, map_id: int, indexes: Sequence[int], held: Container[Content]) -> PackedItems:
        work = self.maps[map_id]
        self.packer.submissions.current = map_id
        if not work.pickled_function:
            try:
                work.pickled_function = self.packer.dump(work.function, work.blocks)  # for any node
            except Exception as why:
                work.error = unpicklable(why)
                raise
        blocks = list(work.blocks)
        items = self.packer.dump(work.items[indexes[0] : indexes[-1] + 1], blocks, held)
        # An item that has a large array fills a batch, so that it has that array to itself.
        size = size_of(items) + (len(items.buffers) * BATCH_BYTES if isinstance(items, Split) else 0)
        return PackedItems(Items(work.pickled_function, items, work.star, bool(work.chunksize)), blocks, size)

    def deliver(self, map_id: int | None, tasks: Sequence[int], results: Results) -> None:
        if isinstance(results.values, list):
            for position, (number, pickled) in enumerate(zip(tasks, results.values)):
                self._deliver_call(number, pickled, results.failures.get(position))
        elif map_id is not None:
            self._deliver_items(map_id, tasks, results.values, results.failures)

    def _deliver_call(self, number: int, pickled: Pickled, failure: Failure | None) -> None:
        if failure:
            self.fail(None, [number], load_exception(failure))
            return
        try:
            value = payload.load(pickled)
        except Exception as why:
            self.fail(None, [number], _unloadable(why))
            return
        self._summary.tasks += 1
        self.calls.pop(number).future.set_result(value)

    def _deliver_items(self, map_id: int, tasks: Sequence[int], pickled: Pickled, failures: dict[int, Failure]) -> None:
        good = min(failures, default=len(tasks))
        values, why = payload.load_values(pickled, good)
        error = _unloadable(why) if why else load_exception(failures[good]) if failures else None
        self._summary.tasks += len(tasks)
        self._summary.failed += len(failures) + (1 if why else 0)
        self._end_items(map_id, tasks, values, error)

    def _end_items(self, map_id: int, tasks: Sequence[int], values: list[Any], error: BaseException | None) -> None:
        work = self.maps[map_id]
        work.results.deliver(tasks[0], values, error)
        work.ended += len(tasks)
        if work.ended == len(work.items):
            del self.maps[map_id]
        elif isinstance(work.items, list):
            work.items[tasks[0] : tasks[-1] + 1] = [None] * len(tasks)  # so that results can take their memory

    def fail(self, map_id: int | None, tasks: Sequence[int], error: BaseException) -> None:
        self._summary.tasks += len(tasks)
        self._summary.failed += len(tasks)
        if map_id is not None:
            self._end_items(map_id, tasks, [], error)
            return
        for number in tasks:
            self.calls.pop(number).future.set_exception(error)

    def on_lost(self, lost: Lost) -> None:
        times = "its worker" if lost.attempts == 1 else f"its worker {lost.attempts} times; the last time"
        self.fail(lost.map_id, lost.tasks, WorkerLostError(f"the task lost {times}: {lost.cause}"))

    def on_cancelled(self, cancelled: Cancelled) -> None:
        map_id, tasks = cancelled
        if map_id is None:
            for number in tasks:
                future = self.calls.pop(number).future
                future.cancel()  # the thread that began this may not have finished
                future.set_running_or_notify_cancel()  # `wait` and `as_completed` only hear of it now
        elif error := self.maps[map_id].error:
            self.fail(map_id, tasks, error)
        else:
            self._end_items(map_id, tasks, [], CancelledError())

    def on_returned(self, returned: Returned) -> None:
        for number in returned.tasks if returned.map_id is None else ():
            call = self.calls[number]
            call.may_have_run |= returned.may_have_run
            if not call.may_have_run:
                call.future.release()

    def fail_all(self, error: BaseException) -> None:
        for number, call in list(self.calls.items()):
            if not call.future.claim():
                self.on_cancelled(Cancelled(None, [number]))
            elif not call.future.done():
                call.future.set_exception(error)
        for work in self.maps.values():
            work.results.fail(error)
        self.calls.clear()
        self.maps.clear()
