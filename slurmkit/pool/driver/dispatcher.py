"""The thread that owns the queue: it tells the queue what has happened, and does what the queue answers."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

from slurmkit.pool.driver.display import Display, tagged
from slurmkit.pool.driver.futures import MapResults, TaskFuture
from slurmkit.pool.driver.initializer import Initializer
from slurmkit.pool.driver.sender import Sender
from slurmkit.pool.driver.tasks import Call, Map, Tasks, kind_of, load_exception
from slurmkit.pool.errors import TaskTimeoutError, WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import Listener, Placement, WorkerGroup, logger
from slurmkit.pool.queue import Action, Assignment, Batch, Cancelled, Lost, Returned, TaskQueue
from slurmkit.pool.summary import Summary
from slurmkit.pool.wire.channel import take_one
from slurmkit.pool.wire.messages import (
    INITIALIZING,
    Continue,
    Death,
    FailedInitializer,
    FailedStart,
    Outcome,
    Reply,
    Results,
    Stop,
    TimedOut,
    Unreadable,
)

TICK_SECONDS = 0.1
REST_SECONDS = 10.0  # before a worker that could not start is tried again


class Dispatcher(threading.Thread):
    """Other threads call the public methods, which only post events. It is no daemon: work outlives the script."""

    def __init__(self, place: Callable[[Listener], Placement], options: Options, progress: bool) -> None:
        super().__init__(name="slurmkit-dispatcher", daemon=False)
        self.error: BaseException | None = None
        self.display = Display(progress)
        self.tag_of: Callable[[Call], bytes] | None = None  # for the output of a call that travels alone
        self._events: SimpleQueue[tuple[Any, ...]] = SimpleQueue()  # each a function and its arguments
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._admitting = threading.RLock()
        self._accepts_work = True
        self._closing = self._cancels_what_waits = False
        self._closed = threading.Event()  # an interrupted join() takes the thread for dead, before Python 3.13
        self._next_tick = self._next_wake = 0.0
        self._summary = Summary()
        self._queue, self._tasks = TaskQueue(options.retries), Tasks(self._summary)
        self._options, self._initializer = options, Initializer(options, self._tasks.packer)
        self.sender = Sender(options, self._queue, self._tasks, self._initializer, self._act, self._on_unsendable)
        self._post_cancel = functools.partial(self._post, self._on_cancel_call)
        self._placement = place(
            Listener(self._post, self._on_join, self._on_reply, self.display.relay, self._on_leave, self._post_error)
        )

    @property
    def max_workers(self) -> int:
        return self._placement.max_workers

    def _post(self, *event: Any) -> None:
        self._events.put(event)

    def _post_error(self, error: BaseException) -> None:
        self._post(self._on_error, error)

    def _admit(self, *event: Any) -> None:
        with self._admitting:
            if isinstance(self.error, WorkerStartError):
                raise WorkerStartError(*self.error.args) from self.error.__cause__
            if not self._accepts_work:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._events.put(event)

    def add_call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> TaskFuture:
        number = next(self._numbers)
        future = TaskFuture(number, self._post_cancel)
        self._admit(self._on_call, number, Call(function, args, kwargs, future))
        return future

    def add_map(
        self,
        function: Callable[..., Any],
        items: list[Any] | range,
        star: bool,
        chunksize: int | None,
        deadline: float | None,
    ) -> Iterator[Any]:
        number, results = next(self._numbers), MapResults(len(items))
        self._admit(self._on_map, number, Map(function, items, star, chunksize, results))
        return results.iterator(deadline, functools.partial(self._post, self._on_cancel_map, number))

    def close(self, cancel: bool = False) -> None:
        with self._admitting:
            self._accepts_work = False
            self._post(self._on_close, cancel)

    def abort(self) -> None:
        """Close without waiting for running tasks."""
        self.close(cancel=True)
        self._post_error(CancelledError("the pool was stopped before this task ended"))

    def wait(self) -> None:
        """Until the pool has closed. Ctrl-C meanwhile stops it."""
        if threading.current_thread() is self or os.getpid() != self._pid:
            return  # called from a future's callback, or in a fork, which does not have this thread
        try:
            self._closed.wait()
        except BaseException:
            self.abort()
            self._closed.wait()
            raise

    def summary(self) -> Summary:
        return dataclasses.replace(self._summary, retries=self._queue.retries_made)

    def _at_exit(self) -> None:
        """Python has waited for this thread already, unless Ctrl-C cut that short."""
        if os.getpid() == self._pid:
            self.abort()
            self.wait()

    def run(self) -> None:
        try:
            atexit.register(self._at_exit)
            self._serve()
        except BaseException as error:  # whatever it is, no future may be left waiting
            self.error = error
        with self._admitting:
            self._accepts_work = False
        with ExitStack() as finally_:
            finally_.callback(self._closed.set)
            finally_.callback(atexit.unregister, self._at_exit)
            finally_.callback(self._end_workers)
            self.display.hide()
            if self.error is not None:
                self._fail_all(self.error)

    def _fail_all(self, error: BaseException) -> None:
        # Of the events that are left, only new work still matters.
        while not self._events.empty():
            function, *arguments = self._events.get()
            if function in (self._on_call, self._on_map):
                function(*arguments)
        self._tasks.fail_all(error)

    def _end_workers(self) -> None:
        with ExitStack() as finally_:
            finally_.callback(self._close_placement)
            for group in self._placement.groups.values():
                for worker in group.running:
                    self._placement.send(group, Stop(worker))

    def _close_placement(self) -> None:
        self._initializer.blocks.clear()
        self._placement.close()
        self._summary.cpu_seconds_held = self._placement.cpu_seconds_held()

    def _serve(self) -> None:
        while not self._closing or self._queue.unfinished or any(node.running for node in self._queue.nodes):
            with suppress(Empty):
                self._handle_event(self._next_tick - time.monotonic())
            # Take what has come meanwhile, so that a cancelled task is not started nor an array sized too small.
            for _ in range(self._events.qsize()):
                self._handle_event(0)
            self.sender.hand_out(self._placement)
            if time.monotonic() >= self._next_tick:
                self._tick()
                self._next_tick = time.monotonic() + TICK_SECONDS

    def _handle_event(self, seconds: float) -> None:
        function, *arguments = take_one(self._events, seconds)
        function(*arguments)

    def _tick(self) -> None:
        if self._accepts_work and not threading.main_thread().is_alive():
            # The script has ended without a shutdown. Python sets last_value if it ended with a traceback.
            if hasattr(sys, "last_value"):
                self.abort()
            else:
                self.close()
        self._placement.rescale(self._queue.waiting, self._closing)
        if time.monotonic() >= self._next_wake:
            self._next_wake = time.monotonic() + REST_SECONDS
            for node in self._queue.nodes:
                self._queue.wake(node)
            self.sender.drop_spare_blocks()
        self.sender.hand_out(self._placement)
        summary = self._summary
        summary.cpu_seconds_held = self._placement.cpu_seconds_held()
        self.display.show(summary.tasks, summary.tasks + self._queue.unfinished, summary.failed, self._queue.workers)

    def _on_call(self, number: int, call: Call) -> None:
        self._tasks.calls[number] = call
        self._tasks.packer.submissions.last = number
        self._queue.add_call(number, kind_of(call.function))

    def _on_map(self, number: int, work: Map) -> None:
        if len(work.items):
            self._tasks.maps[number] = work
            self._tasks.packer.submissions.last = number
            self._queue.add_map(number, len(work.items), work.chunksize)

    def _on_cancel_call(self, number: int) -> None:
        self._act(self._queue.cancel_call(number))

    def _on_cancel_map(self, number: int) -> None:
        self._act(self._queue.cancel_map(number))

    def _on_close(self, cancel: bool) -> None:
        self._closing = True
        if cancel:
            self._cancels_what_waits = True
            for call in list(self._tasks.calls.values()):
                call.future.cancel()
            for number in list(self._tasks.maps):
                self._on_cancel_map(number)

    def _on_error(self, error: BaseException) -> None:
        raise error

    def _on_join(self, group: WorkerGroup) -> None:
        self._queue.join(group)
        self._next_tick = 0.0  # the placement may have been waiting for this one

    def _on_leave(self, group: WorkerGroup, cause: str) -> None:
        self.sender.on_leave(group)
        self._act(self._queue.leave(group, f"{group.label} {cause}"))

    def _act(self, actions: list[Action], outcome: Results | BaseException | None = None) -> None:
        """`outcome` is for the tasks that have finished."""
        # Callbacks come last, so that they can cancel what was handed back.
        for action in sorted(actions, key=lambda action: not isinstance(action, Returned)):
            if isinstance(action, Returned):
                self._tasks.on_returned(action)
                for number in action.tasks if self._cancels_what_waits and action.map_id is None else ():
                    self._tasks.calls[number].future.cancel()
            elif isinstance(action, Lost):
                self._tasks.on_lost(action)
            elif isinstance(action, Cancelled):
                self._tasks.on_cancelled(action)
            elif isinstance(outcome, Results):
                self._tasks.deliver(action.map_id, action.tasks, outcome)
            elif outcome is not None:
                self._tasks.fail(action.map_id, action.tasks, outcome)

    def _on_unsendable(self, assignment: Assignment, map_id: int, error: BaseException) -> None:
        if self._tasks.maps[map_id].error:  # it is the function's fault, so every item would fail
            self._on_cancel_map(map_id)
        self._act(self._queue.on_unsendable(assignment.node, assignment.worker), error)

    def _on_reply(self, group: WorkerGroup, reply: Reply) -> None:
        if reply.worker not in group.running:
            return  # the group was given up for lost, and its batches have gone elsewhere
        self.display.relay(self._tagged(group.running[reply.worker], reply))
        for outcome in reply.outcomes:
            self._on_outcome(group, reply, outcome)
        if reply.final:
            self.sender.on_batch_end(group, reply.worker)
            group.idle_since = time.monotonic()
            group.takes_tasks &= group.has_time()
        else:
            self._placement.send(group, Continue(reply.worker))

    def _tagged(self, batch: Batch, reply: Reply) -> Reply:
        if self.tag_of and batch.map_id is None and len(batch.tasks) == 1:
            return tagged(reply, self.tag_of(self._tasks.calls[batch.tasks[0]]))
        return reply

    def _on_outcome(self, group: WorkerGroup, reply: Reply, outcome: Outcome) -> None:
        worker, batch = reply.worker, group.running[reply.worker]
        if isinstance(outcome, Results):
            self._summary.cpu_seconds_used += outcome.cpu_seconds
            group.last_task_seconds = outcome.seconds
            self._initializer.on_success()
            self.sender.learn(batch, outcome)
            self._act(self._queue.on_results(group, worker, outcome.length, outcome.kept, outcome.final), outcome)
        elif isinstance(outcome, TimedOut):
            self._act(self._queue.on_timeout(group, worker, outcome.position), self._timeout_error(group))
        elif isinstance(outcome, FailedInitializer):
            raise self._initializer.error(group.label, outcome.traceback)
        elif isinstance(outcome, Death) and outcome.position == INITIALIZING:
            self._initializer.on_death(f"on {group.label}, {outcome.cause}")
            self._act(self._queue.on_results(group, worker, length=0, kept=0, final=True))
        elif isinstance(outcome, Death):
            self._act(self._queue.on_death(group, worker, outcome.position, f"on {group.label}, {outcome.cause}"))
        elif isinstance(outcome, FailedStart):
            said = reply.stderr.decode(errors="replace").strip()[-2000:]
            self._on_failed_start(group, worker, f"{outcome.cause}\n{said}".strip())
        elif isinstance(outcome, Unreadable) and batch.map_id is not None:
            error = load_exception(outcome.failure)
            if outcome.function_is_at_fault:
                self._tasks.maps[batch.map_id].error = error
            self._on_unsendable(Assignment(group, worker, batch), batch.map_id, error)

    def _timeout_error(self, group: WorkerGroup) -> TaskTimeoutError:
        error = TaskTimeoutError(f"timed out after {self._options.task_timeout:g} s, and was ended on {group.host}")
        error.host = group.host
        return error

    def _on_failed_start(self, group: WorkerGroup, worker: int, cause: str) -> None:
        self._act(self._queue.on_failed_start(group, worker))
        self._next_wake = time.monotonic() + REST_SECONDS
        if len(group.resting) == group.workers:
            self._placement.on_no_workers(group, cause)
        elif not group.has_warned:
            group.has_warned = True
            logger.warning(f"going on with fewer workers on {group.label} for now, as {cause}")
