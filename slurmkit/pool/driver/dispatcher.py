"""The owner of the queue: it tells the queue what has happened, and does what the queue answers."""

from __future__ import annotations

import atexit
import dataclasses
import heapq
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

from slurmkit.errors import BadValueError, RequeueError
from slurmkit.pool.causes import Cause, Kind
from slurmkit.pool.driver import memory_report, outcomes
from slurmkit.pool.driver.batch import (
    Action,
    Batch,
    Cancelled,
    Finished,
    Lost,
    OutOfMemory,
    Paused,
    Returned,
    count_calls,
)
from slurmkit.pool.driver.deadline import Deadline
from slurmkit.pool.driver.delivery import Delivery, lost_error
from slurmkit.pool.driver.display import Counts, Display, has_output, tagged
from slurmkit.pool.driver.queue import TaskQueue
from slurmkit.pool.driver.sender import Sender
from slurmkit.pool.driver.submission import Submitter
from slurmkit.pool.driver.task import Span, Task
from slurmkit.pool.errors import WorkerLostError, WorkerStartError
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import Listener, Placement, logger
from slurmkit.pool.request import Size
from slurmkit.pool.room import Need
from slurmkit.pool.summary import Summary
from slurmkit.pool.wire.blocks import trim_heap
from slurmkit.pool.wire.channel import take_one
from slurmkit.pool.wire.messages import (
    Continue,
    Reply,
    Results,
    Stop,
    Warn,
)

TICK_SECONDS = 0.1
TRIM_SECONDS = 0.5
IDLE_SECONDS = 1.0  # after which the pool lets go of its copies of the driver's globals
UNPRINTED_BYTES = 16 << 20  # from here, no task starts until the driver's output has caught up
PAUSE_RANGE_SECONDS = (1.0, 30.0)  # before a task that has raised runs again; it doubles with each attempt
SHORTAGE_SECONDS = 10.0  # for which memory keeps workers idle before the user is told


class Dispatcher(threading.Thread):
    """Other threads call the public methods, which only post events. It is no daemon: work outlives the script.

    With `is_in_step`, tasks travel alone, and none starts until the callbacks of those that have ended have run.
    """

    def __init__(
        self,
        place: Callable[[Listener], Placement],
        options: Options,
        submitter: Submitter,
        display: Display,
        is_in_step: bool = False,
    ) -> None:
        super().__init__(name="slurmkit-dispatcher", daemon=False)
        self.error: BaseException | None = None
        self._submitter, self._display, self._is_in_step = submitter, display, is_in_step
        self._events: deque[tuple[Any, ...]] = deque()  # each a function and its arguments
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._turn = threading.Lock()  # of whichever thread handles events
        self._idle_threads: list[Callable[[Callable[[], None]], None]] = []
        self._pid = os.getpid()
        self._admitting = threading.RLock()
        self._accepts_work = True
        self._closing = self._cancels_what_waits = False
        self._closed = threading.Event()  # an interrupted join() takes the thread for dead, before Python 3.13
        self._halted: threading.Event | None = None
        self._errors: SimpleQueue[BaseException] = SimpleQueue()  # for a halted pool, which handles no events
        self._has_workers = True
        self._withheld: list[Task] = []  # which have calls whose errors were not delivered
        self._cancelled_calls = 0
        self._is_aborted = False
        self._next_tick = self._next_trim = 0.0
        self._forget_at: float | None = None
        self._backlog = 0  # of the delivering thread: bytes to print, or in step, outcomes
        self._summary = Summary()
        self._paused: list[tuple[float, int, Batch]] = []  # a heap, by when each is to be resumed
        self._finishing: list[tuple[object, threading.Event]] = []
        self._short_seconds = 0.0
        self._queue = TaskQueue(options.retries, 1 if is_in_step else options.max_tasks_per_child)
        self._delivery = Delivery(self._summary, submitter.pickling.generators, self.post_error)
        self._sender = Sender(options, self._queue, submitter.store, self._on_unsendable)
        inheritance = submitter.pickling.inheritance
        with ExitStack() as undo:
            undo.callback(inheritance.close)
            # At once, so that a worker that comes late gets the same as the first.
            if options.initializer is not None:
                self._sender.initializer = submitter.initializer(options.initializer, options.initargs)
            self._sender.parent = inheritance.finish()
            self._placement = place(
                Listener(
                    self._post,
                    self._take_turn,
                    self._on_join,
                    self._on_reply,
                    self._queue.on_usage,
                    self._print,
                    self._on_leave,
                    self.post_error,
                )
            )
            undo.pop_all()
        self._outcomes = outcomes.Outcomes(
            options.retries, self._queue, self._sender, self._summary, self._act, self._placement.on_no_workers
        )
        self._delivery.start()

    @property
    def max_workers(self) -> int:
        return self._placement.max_workers

    @property
    def worker_size(self) -> Size:
        return self._placement.worker_size

    def check_size(self, size: Size) -> None:
        if why := self._placement.why_never(Need(size)):
            raise BadValueError(why)

    def _post(self, *event: Any) -> None:
        self._events.append(event)
        self._wake()

    def _wake(self) -> None:
        if self._alarm.empty():
            self._alarm.put(None)

    def _take_turn(self, *event: Any, lend: Callable[[Callable[[], None]], None] | None = None) -> None:
        """Post an event from a local agent's thread, and handle it there, since waking a thread is slow.

        With `lend`, the caller's thread can be asked to take another turn.
        """
        self._events.extend([event] if event else ())
        if not self._turn.acquire(blocking=False):
            self._wake()
            return
        try:
            self._handle_events()
            if lend and not self._queue.unfinished:
                self._idle_threads[:] = [lend]
        except BaseException as error:
            self.error = self.error or error
        finally:
            self._turn.release()
        if self._closing or self.error:
            self._wake()

    def post_error(self, error: BaseException) -> None:
        """Break the pool, so that every unfinished task fails with this error."""
        self._errors.put(error)
        self._post(self._on_error, error)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"this pool belongs to process {self._pid}, and a fork of that process cannot use it. "
                "Make a pool of its own in the fork"
            )
        if isinstance(self.error, (WorkerStartError, RequeueError)):
            raise type(self.error)(*self.error.args) from self.error.__cause__
        if not self._accepts_work:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, task: Task) -> None:
        with self._admitting:
            if not self._accepts_work:
                self.check_open()
            self._events.append((TaskQueue.add, self._queue, task))
            if self._idle_threads:
                with suppress(IndexError):
                    self._idle_threads.pop()(self._take_turn)
                    return
            self._wake()

    def count_failure(self) -> None:
        """Count a call that could not be pickled."""
        self._delivery.post(self._delivery.count, 1, 1)

    def cancel(self, numbers: list[int]) -> None:
        self._post(self._on_cancel, numbers)

    def close(self, cancel: bool = False) -> None:
        if os.getpid() == self._pid:  # in a fork, another thread may have held the lock
            with self._admitting:
                self._accepts_work = False
                self._post(self._on_close, cancel)

    def finish_for(self, owner: object, cancel: bool, wait: bool) -> None:
        """Let the tasks of one `Executor.options` end, as `close` and `wait` do for all."""
        if os.getpid() == self._pid:
            self._post(self._on_finish_for, owner, cancel, have_ended := threading.Event())
            while wait and not self.is_own_thread():
                wait = not (have_ended.wait(TICK_SECONDS) or self.has_closed)

    def _on_finish_for(self, owner: object, cancel: bool, have_ended: threading.Event) -> None:
        self._finishing.append((owner, have_ended))
        if cancel:
            self._cancel_all([task for task in self._queue.tasks.values() if task.owner is owner])
        self._next_tick = 0.0

    def abort(self) -> None:
        """Close without waiting for running tasks."""
        self._is_aborted = True
        self.close(cancel=True)
        self.post_error(CancelledError("the pool was stopped before this task ended"))

    def keep_to(self, deadline: Deadline) -> None:
        self._sender.deadline = deadline

    def warn_tasks(self, number: int) -> None:
        self._post(self._on_warning, number)

    def _on_warning(self, number: int) -> None:
        for group in self._queue.groups:
            if group.running:
                self._placement.send(group, Warn(number))

    def halt(self) -> threading.Event:
        """End the workers, and leave unfinished tasks waiting until this process is killed or the pool is broken.

        The event is set once the workers have ended, and all that came from them has been delivered.
        """
        halted = self._halted = threading.Event()
        self._wake()
        return halted

    @property
    def unfinished(self) -> int:
        """How many calls have no outcome yet."""
        return self._queue.unfinished + (len(deadline.withheld) if (deadline := self._sender.deadline) else 0)

    @property
    def has_closed(self) -> bool:
        return self._closed.is_set()

    def is_own_thread(self) -> bool:
        """Tell whether the caller is one for which the pool waits, as a future's callback is."""
        return threading.current_thread() in (self, self._delivery)

    def wait(self) -> None:
        """Wait until the pool has closed. Ctrl-C meanwhile stops it."""
        if self.is_own_thread() or os.getpid() != self._pid:
            return  # called from a future's callback, or in a fork, which does not have this thread
        try:
            self._closed.wait()
        except BaseException:
            self.abort()
            self._closed.wait()
            raise

    def summary(self) -> Summary:
        memory, group = self._queue.memory, self._outcomes.measured
        peaks = memory_report.peaks_by_function(memory)
        advice = memory_report.suggested_memory(memory, group) if group else None
        return dataclasses.replace(
            self._summary, retries=self._queue.retries_made, peak_bytes=peaks, suggested_memory=advice
        )

    def _at_exit(self) -> None:
        """Stop the pool as Python exits. Python has waited for this thread already, unless Ctrl-C cut that short."""
        if os.getpid() == self._pid:
            self.abort()
            self.wait()

    def run(self) -> None:
        try:
            atexit.register(self._at_exit)
            self._serve()
        except BaseException as error:  # whatever it is, no future may be left waiting
            self.error = self.error or error
        self._turn.acquire()  # for good
        if self._halted and not self.error:
            self.error = self._stay_halted(self._halted)
        with self._admitting:
            self._accepts_work = False
        with ExitStack() as finally_:
            finally_.callback(self._closed.set)
            finally_.callback(atexit.unregister, self._at_exit)
            finally_.callback(self._submitter.close)
            finally_.callback(self._delivery.finish)
            finally_.callback(self._end_workers)
            if self.error is not None:
                self._fail_all(self.error)
            self._delivery.post(self._end_progress)

    def _stay_halted(self, halted: threading.Event) -> BaseException:
        """Returns the error that breaks the pool, if one comes."""
        self._delivery.post(self._display.hide)
        try:
            self._end_workers()
        except BaseException as error:  # the job's end will see to them
            logger.warning(f"the workers could not be ended: {error}")
        self._delivery.post(halted.set)
        return self._errors.get()

    def _fail_all(self, error: BaseException) -> None:
        # Of the events that are left, only new work still matters.
        while self._events:
            function, *arguments = self._events.popleft()
            if function is TaskQueue.add:
                function(*arguments)
        for receiver in dict.fromkeys(task.receiver for task in (*self._queue.tasks.values(), *self._withheld)):
            self._delivery.post(receiver.fail, error)
        self._queue.tasks.clear()

    def _end_progress(self) -> None:
        if self._display.shows_progress:
            self._show(0, 0)
            if self.error or self._is_aborted:  # an error that leaves a map has cancelled the rest of it
                self._display.tell_of_rest(self._counts(self.unfinished + self._cancelled_calls))

    def _end_workers(self) -> None:
        if not self._has_workers:
            return
        self._has_workers = False
        with ExitStack() as finally_:
            finally_.callback(self._close_placement)
            for group in self._placement.groups.values():
                for worker in group.running:
                    self._placement.send(group, Stop(worker))

    def _close_placement(self) -> None:
        self._sender.initializer = None
        self._placement.close()
        self._summary.cpu_seconds_held = self._placement.cpu_seconds_held()

    def _serve(self) -> None:
        while not (self.error or self._halted):
            with suppress(Empty):
                take_one(self._alarm, self._next_tick - time.monotonic())
            with self._turn:
                self._handle_events()
                if time.monotonic() >= self._next_tick:
                    self._tick()
                    self._next_tick = time.monotonic() + TICK_SECONDS
                if self._closing and not (self._queue.unfinished or self._withheld or self._is_running()):
                    return

    def _is_running(self) -> bool:
        return any(group.running for group in self._queue.groups)

    def _handle_events(self) -> None:
        """Handle all events that have come, so that a cancelled task is not started nor a job array sized too small."""
        for _ in range(0 if self.error else len(self._events)):
            event = self._events.popleft()
            event[0](*event[1:])
        self._hand_out()

    def _hand_out(self) -> None:
        is_keeping_up = self._backlog <= (0 if self._is_in_step else UNPRINTED_BYTES)
        if self._queue.waiting and is_keeping_up and not self.error:
            self._idle_threads.clear()
            self._sender.hand_out(self._placement)

    def _tick(self) -> None:
        if self._accepts_work and not threading.main_thread().is_alive():
            # The script has ended without a shutdown. Python sets last_value if it ended with a traceback.
            if hasattr(sys, "last_value"):
                self.abort()
            else:
                self.close()
        now, is_out_of_time = time.monotonic(), self._sender.is_out_of_time()
        while self._paused and self._paused[0][0] <= now:
            self._act(self._queue.resume(heapq.heappop(self._paused)[2]))
        demand = {} if is_out_of_time else self._queue.demand()
        self._placement.rescale(demand, self._closing)
        for need in demand:
            if why := self._placement.why_never(need):
                self._refuse(need, why)
        self._warn_of_shortage()
        if self._finishing:
            self._note_finished_owners()
        if deadline := self._sender.deadline:
            is_stuck = (is_out_of_time if self._queue.waiting else self._withheld) and not self._is_running()
            deadline.stuck_since = (deadline.stuck_since or now) if is_stuck else None
        if now >= self._next_trim:
            if any(group.room.has_shrunk for group in self._queue.groups):  # perhaps by results that are gone again
                trim_heap()
            self._next_trim = time.monotonic() + max(TRIM_SECONDS, 20 * (time.monotonic() - now))
        if now >= self._outcomes.next_wake:
            self._outcomes.next_wake = now + outcomes.REST_SECONDS
            for group in self._queue.groups:
                self._queue.wake(group)
            self._sender.drop_spare_blocks()
        self._hand_out()
        if self._queue.unfinished or self._forget_at is None:
            self._forget_at = now + IDLE_SECONDS
        elif now >= self._forget_at:
            self._submitter.forget()
            self._forget_at = None
        summary = self._summary
        summary.cpu_seconds_held = self._placement.cpu_seconds_held()
        if self._display.shows_progress:
            self._delivery.post(self._show, self._queue.unfinished, self._queue.workers)

    def _refuse(self, need: Need, why: str) -> None:
        for batch in self._queue.refuse(need):
            has_grown = need.doublings or need.too_few_bytes
            ran_out = f"the task {memory_report.ran_out(batch.seen_bytes)}, and cannot get more"
            error = WorkerLostError(f"{ran_out}: {why}") if has_grown else BadValueError(why)
            for span in batch.spans:
                self._on_unsendable(span, error if span.task.receiver.claim() else None)

    def _warn_of_shortage(self) -> None:
        if self._short_seconds < SHORTAGE_SECONDS and (group := self._queue.short_of_memory()):
            self._short_seconds += TICK_SECONDS
            if self._short_seconds >= SHORTAGE_SECONDS:
                logger.warning(memory_report.shortage_warning(self._queue.memory, group))

    def _note_finished_owners(self) -> None:
        busy = {task.owner for task in self._queue.tasks.values()}
        for owner, have_ended in self._finishing:
            if owner not in busy:
                self._delivery.post(have_ended.set)
        self._finishing = [each for each in self._finishing if each[0] in busy]

    def _show(self, unfinished: int, workers: int) -> None:
        self._display.show(self._counts(unfinished), workers)

    def _counts(self, left: int) -> Counts:
        return Counts(self._summary.tasks - self._summary.failed, self._summary.failed, left)

    def _on_cancel(self, numbers: list[int]) -> None:
        for number in numbers:
            if (task := self._queue.tasks.get(number)) and task.receiver.may_be_cancelled():
                self._act(self._queue.cancel(task))

    def _on_close(self, cancel: bool) -> None:
        self._closing = True
        if cancel:
            self._cancels_what_waits = True
            self._cancel_all(list(self._queue.tasks.values()))

    def _cancel_all(self, tasks: list[Task]) -> None:
        """Cancel those that have not run, and retry none that has raised."""
        for task in tasks:
            task.may_retry_on = False
        self._on_cancel([task.number for task in tasks])
        for _, _, batch in self._paused:
            if not batch.spans[0].task.may_retry_on:
                self._act(
                    self._queue.give_up(batch), CancelledError("the task had raised, and its retry was cancelled")
                )
        self._paused = sorted(each for each in self._paused if each[2].spans[0].task.may_retry_on)

    def _on_error(self, error: BaseException) -> None:
        raise error

    def _on_join(self, group: WorkerGroup) -> None:
        self._queue.join(group)
        self._next_tick = 0.0  # the placement may have been waiting for this one

    def _on_leave(self, group: WorkerGroup, cause: Cause) -> None:
        self._sender.on_leave(group)
        if self._sender.deadline and cause.kind is not Kind.RELEASED:
            self._sender.deadline.on_failure()
        self._act(self._queue.leave(group, cause._replace(text=f"{group.label} {cause.text}")))

    def _act(self, actions: list[Action], outcome: Results | BaseException | None = None) -> None:
        """Carry out the queue's actions. `outcome` is for the calls that have finished."""
        delivery = self._delivery
        for action in actions:
            if isinstance(action, Returned):
                for span in action.spans:
                    span.task.receiver.release(action.may_have_run)
                if self._cancels_what_waits:
                    self._on_cancel([span.task.number for span in action.spans])
            elif isinstance(action, Cancelled):
                self._cancelled_calls += count_calls(action.spans)
                delivery.post(delivery.cancelled, action.spans)
            elif isinstance(action, Lost):
                self._finish(action.spans, lost_error(action.attempts, action.cause))
            elif isinstance(action, OutOfMemory):
                self._finish(action.spans, memory_report.out_of_memory_error(action))
            elif isinstance(action, Paused):
                seconds = min(PAUSE_RANGE_SECONDS[0] * 2 ** min(action.batch.attempts - 1, 10), PAUSE_RANGE_SECONDS[1])
                heapq.heappush(self._paused, (time.monotonic() + seconds, id(action.batch), action.batch))
            elif outcome is not None and not (action.retried and len(action.retried) == count_calls(action.spans)):
                self._finish(action.spans, outcome, action.retried)
        if actions and self._is_in_step:
            self._await_delivery(1)

    def _finish(self, spans: list[Span], outcome: Results | BaseException, retried: Collection[int] = ()) -> None:
        delivery, deadline = self._delivery, self._sender.deadline
        if deadline and deadline.withholds(outcome):
            self._withheld += [span.task for span in spans]
            if isinstance(outcome, Results):
                delivery.post(delivery.all_but, spans, outcome, retried, deadline.withheld)
            else:
                deadline.withheld.extend([outcome] * count_calls(spans))
        elif retried:
            delivery.post(delivery.all_but, spans, outcome, retried, None)
        elif isinstance(outcome, Results):
            delivery.post_results(spans, outcome)
        else:
            delivery.post(delivery.error, spans, outcome)

    def _await_delivery(self, backlog: int) -> None:
        self._backlog += backlog
        self._delivery.post(self._post, self._on_delivered, backlog)

    def _on_delivered(self, backlog: int) -> None:
        self._backlog -= backlog

    def _on_unsendable(self, span: Span, error: BaseException | None) -> None:
        self._act([Finished([span]) if error else Cancelled([span])], error)

    def _print(self, reply: Reply) -> None:
        if has_output(reply):
            self._delivery.post(self._display.relay, reply._replace(outcomes=[]))
            self._await_delivery(len(reply.stdout) + len(reply.stderr) + 1000 * len(reply.records))

    def _on_reply(self, group: WorkerGroup, reply: Reply) -> None:
        if not (batch := group.running.get(reply.worker)):
            return  # the group was given up for lost, and its batches have gone elsewhere
        tag = batch.spans[0].task.tag if batch.spans else b""
        self._print(tagged(reply, tag) if tag else reply)
        for outcome in reply.outcomes:
            self._outcomes.on_outcome(group, reply, outcome)
        if reply.final:
            self._sender.on_batch_end(group, reply.worker)
            group.idle_since = time.monotonic()
            group.takes_tasks &= group.has_time()
        elif self._backlog > UNPRINTED_BYTES:  # a task that prints faster than the driver can has to wait
            self._delivery.post(self._post, self._continue, group, reply.worker)
        else:
            self._continue(group, reply.worker)

    def _continue(self, group: WorkerGroup, worker: int) -> None:
        if worker in group.running:
            self._placement.send(group, Continue(worker))
