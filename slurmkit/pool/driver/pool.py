"""A running pool, as `Executor`, joblib's back end and `slurmkit run` use it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NamedTuple

from slurmkit.context import here
from slurmkit.context.allocation import Allocation, allocation
from slurmkit.context.clean_env import job_variables
from slurmkit.errors import RequeueError
from slurmkit.notation.devices import VISIBLE_DEVICES
from slurmkit.pool.agent.share import SHARE_VARIABLES, unpinned
from slurmkit.pool.driver.changes import ChangeWatch
from slurmkit.pool.driver.dispatcher import Dispatcher
from slurmkit.pool.driver.display import Display
from slurmkit.pool.driver.futures import BatchResults, Keep, MapResults, Receiver, TaskFuture, keeping
from slurmkit.pool.driver.inherited import Inheritance
from slurmkit.pool.driver.loans import ANY_ARGUMENTS, NO_ARGUMENTS, Given
from slurmkit.pool.driver.pages import Mapper, UnpicklableItemError, runs_no_code
from slurmkit.pool.driver.store import Part, Store
from slurmkit.pool.driver.submission import Submitter
from slurmkit.pool.driver.task import Initializer, Task, TaskKind
from slurmkit.pool.errors import TransferError
from slurmkit.pool.options import Options, choose_placement
from slurmkit.pool.placements.placement import Listener, Placement
from slurmkit.pool.placements.ranks import warn_of_ranks
from slurmkit.pool.request import NO_REQUEST, Request
from slurmkit.pool.summary import Summary
from slurmkit.pool.wire.messages import LIST, STAR
from slurmkit.pool.wire.values import is_constant
from slurmkit.sizing.memory import memory_share

JOINED_BYTES = 256  # of one call's arguments, at most
WAITING_SHARE = 1 / 8  # of the driver's memory, for the items that a generator has made
_NO_RECEIVER = MapResults()


class Frozen(NamedTuple):
    """Calls that are pickled and not yet queued, or why they could not be."""

    tasks: Sequence[Task] = ()
    error: TransferError | None = None
    constants: tuple[Any, ...] | None = None  # the arguments of a single call, if it can join others in one task


def _can_join(task: Task, args: tuple[Any, ...]) -> bool:
    """Whether nothing in a call can change, and plain pickle is enough for its arguments."""
    is_small = not task.work.function_number and not task.parts and task.size_bytes <= JOINED_BYTES
    return is_small and is_constant(args) and task.arguments == pickle.dumps((args, {}), pickle.HIGHEST_PROTOCOL)


def _joined(several: list[Frozen]) -> Iterator[Task]:
    """Yield the tasks. Single calls between which nothing changed become one page, which costs a worker far less."""
    for can_join, group in itertools.groupby(several, lambda it: it.constants is not None and id(it.tasks[0].work)):
        run = list(group)
        if can_join and run[1:]:
            first, page = run[0].tasks[0], pickle.dumps([each.constants for each in run], pickle.HIGHEST_PROTOCOL)
            task = dataclasses.replace(first, work=first.work._replace(form=STAR), arguments=page, layout=LIST)
            task.length, task.map_length, task.size_bytes = len(run), len(run), len(page)
            yield task
        else:
            yield from (task for frozen in run for task in frozen.tasks)


def _place(where: str, job: Allocation | None, options: Options, listener: Listener) -> Placement:
    if where == "jobs":
        from slurmkit.pool.placements.jobs import InJobs

        return InJobs(options, listener)
    if where == "allocation" and job:
        from slurmkit.pool.placements.allocation import InSteps

        return InSteps(options, listener, job)
    from slurmkit.pool.placements.local import Local

    return Local(options, listener)


def _workers_own_variables(options: Options, is_local: bool) -> set[str]:
    """Name the variables that say what a worker has, which must not follow the driver's."""
    devices = VISIBLE_DEVICES if options.gpus_per_worker is not None else ()
    return {*SHARE_VARIABLES, *devices, *(() if is_local else job_variables(here()))}


def _add_with(dispatcher: Dispatcher, request: Request, owner: object, task: Task) -> None:
    task.request, task.owner = request, owner
    dispatcher.add(task)


class Pool:
    """`on_write_error` is told when some of what tasks print is lost. `is_in_step` is as for `Dispatcher`."""

    def __init__(
        self,
        where: str,
        options: Options,
        progress: bool,
        on_write_error: Callable[[OSError], None] | None = None,
        is_in_step: bool = False,
    ) -> None:
        job = allocation()
        warn_of_ranks(where, here())
        where = choose_placement(where, here(), job)
        own_variables = functools.partial(_workers_own_variables, options, where == "local")
        self._waiting_bytes = (memory_bytes := memory_share(here())) * WAITING_SHARE
        self._submitter = Submitter(Store(memory_bytes), Inheritance(where == "local"), own_variables)
        place, display = functools.partial(_place, where, job, options), Display(progress, on_write_error)
        with unpinned():
            self._dispatcher = dispatcher = Dispatcher(place, options, self._submitter, display, is_in_step)
            dispatcher.start()
        self._cancel, self.display = dispatcher.cancel, display
        self._request, self._owner = NO_REQUEST, object()
        self._add: Callable[[Task], None] = dispatcher.add
        self.close, self.abort, self.wait = dispatcher.close, dispatcher.abort, dispatcher.wait
        self.keep_to, self.warn_tasks = dispatcher.keep_to, dispatcher.warn_tasks
        self.halt, self.break_with = dispatcher.halt, dispatcher.post_error

    def with_options(self, **options: object) -> Pool:
        """Return a view whose tasks have these arguments of `Executor.options`. Raises BadValueError."""
        view = copy.copy(self)
        view._request = self._request.changed(self._dispatcher.worker_size, **options)
        if view._request.size:
            self._dispatcher.check_size(view._request.size)
        view._owner = owner = object()
        view._add = functools.partial(_add_with, self._dispatcher, view._request, owner)
        return view

    def finish_view(self, cancel: bool, wait: bool) -> None:
        self._dispatcher.finish_for(self._owner, cancel, wait)

    @property
    def unfinished(self) -> int:
        return self._dispatcher.unfinished

    @property
    def has_closed(self) -> bool:
        return self._dispatcher.has_closed

    def is_broken_by(self, error: BaseException) -> bool:
        return error is self._dispatcher.error

    def check_requeue(self) -> None:
        """Raise if the pool ended because its job could not be requeued, which a script must not take for success."""
        if isinstance(error := self._dispatcher.error, RequeueError):
            raise error

    @property
    def max_workers(self) -> int:
        return self._dispatcher.max_workers

    @property
    def submitter(self) -> Submitter:
        return self._submitter

    def check_open(self) -> None:
        self._dispatcher.check_open()

    def count_failure(self) -> None:
        """Count a call that failed before it could be queued."""
        self._dispatcher.count_failure()

    def summary(self) -> Summary:
        return self._dispatcher.summary()

    def initializer(self, function: Callable[..., object], args: Iterable[Any]) -> Initializer:
        """Pack an initializer for `freeze`. Each worker's process runs it once, before the first task that has it."""
        return self._submitter.initializer(function, args)

    def submit(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tag: bytes = b"",
        on_done: Callable[[Future[Any]], object] | None = None,
        keep: Keep | None = None,
    ) -> Future[Any]:
        """Queue one call.

        `tag` goes before each line that the task prints. `on_done` is a callback that is there from the start.
        """
        self._dispatcher.check_open()
        future = TaskFuture(self._cancel)
        if on_done:
            future.add_done_callback(on_done)
        try:
            task = self._submitter.call(function, args, kwargs, keeping(future, keep))
        except TransferError as error:
            self._fail(future, 0, error)
        else:
            task.tag, future.number = tag, task.number
            self._add(task)
        return future

    def freeze(
        self,
        function: Callable[..., Any],
        items: list[tuple[Any, ...]],
        kind: TaskKind,
        initializer: Initializer | None,
    ) -> Frozen:
        """Pickle a call for each of `items` now, for a later `submit_frozen`. `kind` is as in `Task`.

        As with joblib's own back ends, even a read-only mapped array travels as its file's name.
        """
        try:
            if len(items) == 1:
                tasks = [self._submitter.call(function, items[0], {}, _NO_RECEIVER, initializer, opens_files=True)]
            else:
                given = Given(items)
                mapper = Mapper(self._submitter, function, True, None, _NO_RECEIVER, given, initializer, True)
                tasks = list(mapper.tasks(items, is_inert=True))
        except UnpicklableItemError as error:
            return Frozen(error=error.for_the_user())
        except TransferError as error:
            return Frozen(error=error)
        for task in tasks:
            task.kind = kind
        return Frozen(tasks, None, items[0] if len(items) == 1 and _can_join(tasks[0], items[0]) else None)

    def watch(self, call: tuple[Any, tuple[Any, ...], dict[str, Any]], in_common: object, warning: str) -> ChangeWatch:
        """Start to watch what a call's function and arguments lead to. It must have been frozen without an error."""
        with self._submitter.lock:
            pickled, _ = self._submitter.pickle_call(*call, opens_files=True)
            return ChangeWatch(self._submitter, pickled.reach, in_common, warning)

    def submit_frozen(self, several: list[Frozen], keep: Keep | None = None) -> Future[list[Any]]:
        """Queue calls that have one future. If that fails or is cancelled, so are those that still wait."""
        self._dispatcher.check_open()
        tasks = list(_joined(several))
        results, numbers = BatchResults(sum(task.length for task in tasks)), [task.number for task in tasks]
        if error := next((frozen.error for frozen in several if frozen.error), None):
            self._fail(results, 0, error)
            return results.future
        first, receiver = 0, keeping(results, keep)
        for task in tasks:
            task.receiver, task.first, first = receiver, first, first + task.length
            self._add(task)
        results.future.add_done_callback(lambda done: (done.cancelled() or done.exception()) and self._cancel(numbers))
        return results.future

    def _fail(self, receiver: Receiver, index: int, error: TransferError) -> None:
        self._dispatcher.count_failure()
        receiver.claim()
        receiver.deliver(index, [None], {0: error})

    def map(
        self,
        function: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        chunksize: int | None,
        deadline: float | None,
        returns_exceptions: bool = False,
        is_star: bool = False,
        keep: Keep | None = None,
    ) -> Iterator[Any]:
        """Queue a call for each item. With `is_star`, the one iterable has tuples of arguments."""
        self._dispatcher.check_open()
        results = MapResults(returns_exceptions)
        items: Any = iterables[0] if len(iterables) == 1 else zip(*iterables)
        if (is_inert := all(map(runs_no_code, iterables))) and type(items) not in (list, tuple, range):
            items = list(items)
        given = NO_ARGUMENTS if type(items) is range else Given(items) if is_inert else ANY_ARGUMENTS
        try:
            is_star |= len(iterables) != 1
            mapper = Mapper(self._submitter, function, is_star, chunksize, keeping(results, keep), given)
        except TransferError as error:
            length = sum(1 for _ in itertools.islice(items, None if returns_exceptions else 1))
            for index in range(length):
                self._fail(results, index, error)
            return results.iterator(length, deadline, self._cancel)
        if returns_exceptions:
            mapper.on_unpicklable = functools.partial(self._fail, results)
        try:
            tasks = mapper.tasks(items, is_inert)
            for task in tasks if is_inert else self._as_memory_allows(tasks, deadline):
                results.numbers.append(task.number)
                self._add(task)
        except UnpicklableItemError as error:  # the map ends here, as it would if the item had raised
            self._dispatcher.count_failure()
            results.end_with(mapper.length, error.for_the_user())
            mapper.length += 1
        except BaseException:
            self._cancel(results.numbers)
            raise
        return results.iterator(mapper.length, deadline, self._cancel)

    def _as_memory_allows(self, tasks: Iterable[Task], deadline: float | None) -> Iterator[Task]:
        """Stop reading a generator while the items that wait for a worker take much of the driver's memory."""
        waiting, total_bytes, parts = deque[tuple[Task, int]](), 0, set[Part]()
        for task in tasks:
            yield task
            size = task.size_bytes + sum(part.size for part in task.parts if part not in parts)
            parts = set(task.parts)  # what all items share counts once
            waiting.append((task, size))
            total_bytes += size
            while waiting:
                if waiting[0][0].is_queued and not waiting[0][0].waiting:
                    total_bytes -= waiting.popleft()[1]
                elif total_bytes > self._waiting_bytes and self._may_wait(deadline):
                    time.sleep(0.01)
                else:
                    break

    def _may_wait(self, deadline: float | None) -> bool:
        self._dispatcher.check_open()
        return not self._dispatcher.is_own_thread() and (deadline is None or time.monotonic() < deadline)

    def submit_each(
        self, function: Callable[..., Any], items: Iterator[tuple[Any, ...]], keep: Keep | None = None
    ) -> Iterator[Future[Any]]:
        """Read the function now, and submit each tuple of arguments when its future is asked for."""
        self._dispatcher.check_open()
        try:
            mapper = Mapper(self._submitter, function, True, None, MapResults(), ANY_ARGUMENTS)
        except TransferError as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return (failed for _ in items)
        items = items if runs_no_code(items) else mapper.watched(items)
        return (self._submit_item(mapper, item, keep) for item in items)

    def _submit_item(self, mapper: Mapper, item: tuple[Any, ...], keep: Keep | None) -> Future[Any]:
        self._dispatcher.check_open()
        future = TaskFuture(self._cancel)
        mapper.receiver = keeping(future, keep)
        try:
            (task,) = mapper.pages([item])
        except UnpicklableItemError as error:
            self._fail(future, 0, error.for_the_user())
            mapper.length += 1  # `keep` knows each item by its index
        else:
            task.map_length = 0  # it has a future, so it is scheduled as `submit`'s are
            future.number = task.number
            self._add(task)
        return future

    def __enter__(self) -> Pool:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.abort()
        self.close()
        self.wait()
