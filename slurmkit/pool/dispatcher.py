"""The thread that owns the queue: it gives each free worker one batch, and gives each task one outcome."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import os
import pickle
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from slurmkit.pool.display import Display
from slurmkit.pool.errors import TransferError, WorkerLostError, WorkerStartError
from slurmkit.pool.messages import BatchRequest, BatchResults, Death, FailedStart, Reply, Unreadable
from slurmkit.pool.placements.placement import OnReply, Placement, WorkerGroup
from slurmkit.pool.summary import Summary
from slurmkit.pool.work import Batch, Work, load_exception, unpicklable

TICK_SECONDS = 0.1


class Dispatcher(threading.Thread):
    """Other threads call the public methods, which only post events. It is no daemon: work outlives the script."""

    def __init__(self, place: Callable[[OnReply], Placement], retries: int, progress: bool) -> None:
        super().__init__(name="slurmkit-dispatcher", daemon=False)
        self.error: BaseException | None = None
        self._retries = retries
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._backlog: OrderedDict[Work, None] = OrderedDict()
        self._admitting = threading.RLock()
        self._accepts_work = True
        self._closing = False
        self._closed = threading.Event()  # an interrupted join() takes the thread for dead, before Python 3.13
        self._submitted = 0
        self._summary = Summary()
        self._display = Display(progress)
        self._placement = place(lambda *reply: self._events.put(functools.partial(self._on_reply, *reply)))

    def add(self, work: Work) -> None:
        with self._admitting:
            if isinstance(self.error, WorkerStartError):
                raise WorkerStartError(*self.error.args)
            if not self._accepts_work:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._events.put(functools.partial(self._on_add, work))

    def abandon(self, work: Work) -> None:
        self._events.put(functools.partial(self._on_abandon, work))

    def close(self, cancel: bool = False) -> None:
        with self._admitting:
            self._accepts_work = False
            self._events.put(functools.partial(self._on_close, cancel))

    def abort(self) -> None:
        """Close without waiting for running tasks."""
        self.close(cancel=True)
        self._events.put(self._on_abort)

    def wait(self) -> None:
        """Until the pool has closed. Ctrl-C meanwhile stops it."""
        if threading.current_thread() is self:
            return  # called from a future's callback
        try:
            self._closed.wait()
        except BaseException:
            self.abort()
            self._closed.wait()
            raise

    def summary(self) -> Summary:
        return dataclasses.replace(self._summary)

    def _at_exit(self, pid: int) -> None:
        """Python has waited for this thread already, unless Ctrl-C cut that short."""
        if os.getpid() == pid:
            self.abort()
            self.wait()

    def run(self) -> None:
        try:
            atexit.register(self._at_exit, os.getpid())
            self._serve()
        except BaseException as error:  # whatever it is, no future may be left waiting
            self.error = error
        with self._admitting:
            self._accepts_work = False
        with ExitStack() as finally_:
            finally_.callback(self._closed.set)
            finally_.callback(atexit.unregister, self._at_exit)
            finally_.callback(self._end_workers)
            self._display.hide()
            if self.error:
                self._fail_all(self.error)

    def _end_workers(self) -> None:
        for reply in self._placement.close():
            self._display.relay(reply)
        self._summary.cpu_seconds_held = self._placement.cpu_seconds_held()

    def _serve(self) -> None:
        next_tick = 0.0
        while not self._closing or self._backlog or any(group.running for group in self._placement.groups.values()):
            with suppress(Empty):
                self._events.get(timeout=max(next_tick - time.monotonic(), 0))()
            # Take what has come meanwhile, so that a cancelled task is not started nor an array sized too small.
            for _ in range(self._events.qsize()):
                self._events.get()()
            self._hand_out()
            if time.monotonic() >= next_tick:
                self._tick()
                next_tick = time.monotonic() + TICK_SECONDS

    def _tick(self) -> None:
        if self._accepts_work and not threading.main_thread().is_alive():
            # The script has ended without a shutdown. Python sets last_value if it ended with a traceback.
            if hasattr(sys, "last_value"):
                self.abort()
            else:
                self.close()
        for group, cause in self._placement.rescale(self._waiting(), self._closing):
            while group.running:
                _, batch = group.running.popitem()
                self._retry(batch, batch.start, batch.stop, f"{group.label} {cause}")
        self._hand_out()
        summary = self._summary
        summary.cpu_seconds_held = self._placement.cpu_seconds_held()
        self._display.show(summary.tasks, self._submitted, summary.failed, self._workers())

    def _workers(self) -> int:
        return sum(group.workers for group in self._placement.groups.values())

    def _waiting(self) -> int:
        """Tasks without a worker, counted only as far as any pool could grow."""
        waiting = 0
        for work in self._backlog:
            if (waiting := waiting + work.waiting) > 10_000:
                break
        return waiting

    def _on_add(self, work: Work) -> None:
        self._submitted += work.total
        if work.waiting:
            self._backlog[work] = None

    def _on_abandon(self, work: Work) -> None:
        self._submitted -= work.waiting
        work.cancel()
        self._submitted += work.waiting
        if not work.waiting:
            self._backlog.pop(work, None)

    def _on_close(self, cancel: bool) -> None:
        self._closing = True
        for work in list(self._backlog) if cancel else ():
            self._on_abandon(work)

    def _on_abort(self) -> None:
        raise CancelledError("the pool was stopped before this task ended")

    def _fail_all(self, error: BaseException) -> None:
        # Of the events that are left, only new work still matters.
        while not self._events.empty():
            if getattr(event := self._events.get(), "func", None) == self._on_add:
                event()
        running = [batch.work for group in self._placement.groups.values() for batch in group.running.values()]
        for work in (*running, *self._backlog):
            work.fail(error)
        self._backlog.clear()

    def _hand_out(self) -> None:
        if not self._backlog or not self._placement.is_open():
            return
        groups = [
            group for group in self._placement.groups.values() if group.free and group.usable and group.has_time()
        ]
        workers = self._workers()
        while self._backlog and groups:
            if not (prepared := self._next_batch(workers)):
                continue
            # The least loaded, so that nodes fill evenly; then the last used, so that spare jobs stay idle and go.
            group = min(groups, key=lambda group: (len(group.running) / group.workers, -group.idle_since))
            worker = group.free.pop()
            group.running[worker], request = prepared
            self._placement.send(group, worker, request)
            if not group.free:
                groups.remove(group)

    def _next_batch(self, workers: int) -> tuple[Batch, BatchRequest] | None:
        """None if the head of the backlog came to nothing."""
        work = next(iter(self._backlog))
        if not work.begin():
            self._on_abandon(work)
            return None
        try:
            work.pickled_function()
        except Exception as why:
            self._fail_work(work, work.waiting, unpicklable(why))
            return None
        batch = work.cut(workers)
        if not work.waiting:
            del self._backlog[work]
        try:
            return batch, work.request(batch)
        except Exception as why:
            self._narrow_down(batch, unpicklable(why))
            return None

    def _on_reply(self, group: WorkerGroup, worker: int, reply: Reply | None) -> None:
        if not (batch := group.running.get(worker)):
            return  # the group was given up for lost, and its batches have gone elsewhere
        if reply is None:
            group.usable = False
            if not batch.answered:
                del group.running[worker]
                self._put_back(batch.work, batch.start, batch.stop, batch.attempts)
            return
        batch.answered = True
        self._display.relay(reply)
        outcome = reply.outcome
        if isinstance(outcome, FailedStart):
            said = reply.stderr.decode(errors="replace").strip()[-2000:]
            raise WorkerStartError(f"on {group.label}, {outcome.cause}\n{said}".strip())
        if isinstance(outcome, BatchResults):
            group.last_task_seconds = outcome.seconds
            self._on_report(batch, outcome)
        elif isinstance(outcome, Unreadable) and outcome.function_is_at_fault:
            self._fail_work(batch.work, batch.stop - batch.start, load_exception(outcome.failure))
        elif isinstance(outcome, Unreadable):
            self._narrow_down(batch, load_exception(outcome.failure))
        elif isinstance(outcome, Death) and batch.start < batch.stop:
            # Only the item that was running is to blame. The others run again at no cost to their retries.
            culprit = min(max(batch.first + outcome.position, batch.start), batch.stop - 1)
            self._put_back(batch.work, batch.start, culprit, batch.attempts)
            self._put_back(batch.work, culprit + 1, batch.stop, batch.attempts)
            self._retry(batch, culprit, culprit + 1, f"on {group.label}, {outcome.cause}")
        if reply.final:
            del group.running[worker]
            group.free.append(worker)
            group.idle_since = time.monotonic()
        else:
            self._placement.send(group, worker, None)

    def _on_report(self, batch: Batch, report: BatchResults) -> None:
        work, kept_until = batch.work, batch.first + report.kept
        self._summary.cpu_seconds_used += report.cpu_seconds
        work.learn(batch, report)
        self._put_back(work, kept_until, batch.stop, batch.attempts)
        start, batch.start, batch.stop = batch.start, batch.start + report.length, kept_until
        errors = {position: load_exception(failure) for position, failure in report.failures.items()}
        try:
            values = pickle.loads(report.values)
        except Exception as why:
            error = TransferError(f"the driver cannot unpickle a task's result: {why!r}")
            error.__cause__ = why
            values, errors = [None] * report.length, dict.fromkeys(range(report.length), error) | errors
        self._deliver(work, start, values, errors)

    def _deliver(self, work: Work, start: int, values: list[object], errors: dict[int, BaseException]) -> None:
        self._summary.tasks += len(values)
        self._summary.failed += len(errors)
        if values:
            work.deliver(start, values, errors)

    def _fail_work(self, work: Work, tasks: int, error: BaseException) -> None:
        self._summary.tasks += tasks
        self._summary.failed += tasks
        self._backlog.pop(work, None)
        work.fail(error)

    def _put_back(self, work: Work, start: int, stop: int, attempts: int, largest: int | None = None) -> None:
        work.put_back(start, stop, attempts, largest)
        if work.waiting and start < stop:
            self._backlog[work] = None
            self._backlog.move_to_end(work, last=False)

    def _narrow_down(self, batch: Batch, error: BaseException) -> None:
        """Some item of the batch cannot travel. Halve it until that item is alone."""
        if (size := batch.stop - batch.start) > 1:
            self._put_back(batch.work, batch.start, batch.stop, batch.attempts, largest=size // 2)
        else:
            self._deliver(batch.work, batch.start, [None], {0: error})

    def _retry(self, batch: Batch, start: int, stop: int, cause: str) -> None:
        attempts, tasks = batch.attempts + 1, stop - start
        if attempts <= self._retries:
            self._summary.retries += tasks
            self._put_back(batch.work, start, stop, attempts)
        else:
            times = "its worker" if attempts == 1 else f"its worker {attempts} times; the last time"
            error = WorkerLostError(f"the task lost {times}: {cause}")
            self._deliver(batch.work, start, [None] * tasks, dict.fromkeys(range(tasks), error))
