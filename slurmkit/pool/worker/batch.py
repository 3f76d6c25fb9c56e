"""Running one batch in a worker, so that each task gets what it would have got alone."""

from __future__ import annotations

import functools
import itertools
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

from slurmkit.pool.wire.arrays import flush_written_files
from slurmkit.pool.wire.blocks import ReceivedBlocks
from slurmkit.pool.wire.channel import Channel, start_thread
from slurmkit.pool.wire.messages import ITEM, NO_POSITION, SUBMIT, Calls, Draw, Page, Results, Setup
from slurmkit.pool.wire.payload import SMALL_BYTES, Pieces
from slurmkit.pool.wire.values import ATOMIC, UNSHARED, is_flat
from slurmkit.pool.worker import results
from slurmkit.pool.worker.generators import Watched
from slurmkit.pool.worker.loading import Loader, SharedFunction, SharedItems
from slurmkit.pool.worker.results import Single
from slurmkit.pool.worker.undo import each_undone

TIMER_SECONDS = 0.05
REPORT_SECONDS = 0.001  # a submitted task that has ended unreported runs again if a later one crashes
# A map's items run in stretches. After each, the worker checks that they changed nothing that they have in common.
STRETCH_SECONDS = 0.0003
CHECK_SHARE = 0.1  # of the time, at most
STRETCH_GROWTH = 64
# A worker shares two numbers with its agent: its position in the batch, and at this index what `TaskClock` reads.
RUNNING_TASK = 1
POSITION_BYTES = 16
_task_numbers = itertools.count(1)
_for_tasks, _for_reports = results.Freezer(), results.Freezer()  # the timer's thread may report during a task


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


class BatchRun:
    """`position` is in shared memory: it tells the agent which task was running if this process dies."""

    def __init__(
        self, channel: Channel, position: memoryview, loader: Loader, setup: Setup, length: int, is_timed: bool
    ) -> None:
        self._is_timed = is_timed
        self._channel, self._position, self._loader, self._setup = channel, position, loader, setup
        self._unstarted, self._kept = iter(range(length)), length
        self._values: list[Any] = []  # that have not been reported
        self._draws: list[Draw] = []
        self._reported = self._ended = 0  # a task has ended once its stretch has been checked
        self._must_report, self._are_atomic = False, True
        self._reporting = threading.RLock()
        self._prepare: Callable[[], None]  # for the map whose items are running
        self._pid = os.getpid()
        self.began, self._cpu_seconds = time.perf_counter(), _cpu_seconds()
        self._report_due = self.began + REPORT_SECONDS

    def run(self, all_calls: Iterable[Calls], blocks: ReceivedBlocks) -> None:
        for calls in all_calls:
            if calls.form == SUBMIT:
                for page in calls.pages:
                    self._run_submitted(calls, page, blocks)
            else:
                pages = deque(calls.pages)
                while pages and self._ended < self._kept:
                    self._run_items(calls, pages, blocks)
        self._position[0] = NO_POSITION

    def _fail(self, count: int, why: BaseException) -> None:
        """Fail so many tasks, which could not be loaded."""
        failed = len(list(itertools.islice(self._unstarted, count)))
        self._are_atomic = False
        self._values += [results.unreadable(why)] * failed
        self._ended += failed

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        """Stop the clock while loading what many tasks share, which says nothing of how long each takes."""
        began, self.began = self.began - time.perf_counter(), math.inf
        try:
            yield
        finally:
            self.began = began + time.perf_counter()

    def _run_submitted(self, calls: Calls, page: Page, blocks: ReceivedBlocks) -> None:
        if self._ended >= self._kept:
            return
        self._position[0] = self._ended
        try:
            if not self._loader.is_ready_for(calls):
                with self._untimed():
                    self._loader.prepare(calls, blocks)
            call, generators = self._loader.load_call(calls, page[0], blocks)
        except BaseException as why:
            self._fail(1, why)
            return
        # Nothing else holds the arguments, whose memory may be needed for the result.
        if self._call(lambda held: held.pop()(), [call], True, self._unstarted):
            if type(self._values[-1]) in (bytes, str) and len(self._values[-1]) > SMALL_BYTES:
                self._values[-1], self._must_report = _for_tasks(self._values[-1]), True
                self._are_atomic = False
            self._loader.surroundings.restore()
            self._loader.discard_if_changed(self._loader.loans)
            self._must_report |= time.perf_counter() >= self._report_due
            self._end_stretch(1, generators)

    def _run_items(self, calls: Calls, pages: deque[Page], blocks: ReceivedBlocks) -> None:
        """Run the items of `pages`, as far as the first that cannot be loaded."""
        self._position[0], self._prepare = NO_POSITION, functools.partial(self._loader.prepare, calls, blocks)
        try:
            with self._untimed():
                self._prepare()
                function = self._loader.shared_function(calls, blocks)
                items = SharedItems(pages, self._loader, blocks)
        except BaseException as why:
            self._fail(sum(stop - start for _, start, stop, _ in pages), why)
            pages.clear()
            return
        first, is_item = self._ended, calls.form == ITEM
        stretch, may_stretch = (
            1 if items.is_watched or function.loans else function.stretch,
            not self._is_timed,
        )
        while (index := self._ended - first) < items.length and self._ended < self._kept:
            self._load_for_undoing(function, items)
            began = time.perf_counter()
            count = self._call_items(function, items, range(index, index + stretch), is_item, self._unstarted)
            ran = time.perf_counter()
            # A longer batch would need few more checks of a lender, so their time must not keep it short.
            with self._untimed() if may_stretch and items.loans else nullcontext():
                has_changed = self._undo_changes(function, items)
            checking_seconds = time.perf_counter() - ran
            may_stretch &= not has_changed or items.is_undoing
            if has_changed and count > 1:
                may_stretch &= self._run_again(function, items, range(index, index + count), is_item)
                count = 0
            self._end_stretch(count, function.generators)
            each = max(ran - began, 1e-9) / max(count, 1)
            seconds = max(STRETCH_SECONDS, checking_seconds / CHECK_SHARE)
            most = stretch * STRETCH_GROWTH if function.choose_sharing(each) and may_stretch and not has_changed else 1
            stretch = max(int(min(seconds / each, most)), 1)
        function.stretch = stretch
        if items.error:
            self._fail(items.unloaded, items.error)

    def _load_for_undoing(self, function: SharedFunction, items: SharedItems) -> None:
        if items.must_load:
            try:
                with self._untimed():
                    self._prepare()
                    function.get()
                    items.load_again()
            except BaseException:  # each item meets the error again, and fails with it
                items.is_undoing = False

    def _run_again(self, function: SharedFunction, items: SharedItems, indexes: range, is_item: bool) -> bool:
        """Repeat a stretch whose tasks may have seen each other's changes. Returns whether undoing those was enough."""
        is_enough = True
        while indexes:
            with self._reporting:
                del self._values[self._ended - self._reported :]
            self._load_for_undoing(function, items)
            is_enough &= items.is_undoing
            some = indexes if is_enough else indexes[:1]
            count = self._call_items(function, items, some, is_item, itertools.count(self._ended))
            if self._undo_changes(function, items):
                is_enough, count = False, count if count == 1 else 0
            self._end_stretch(count, function.generators)
            indexes = indexes[count:]
        return is_enough

    def _undo_changes(self, function: SharedFunction, items: SharedItems) -> bool:
        """Returns whether the last tasks changed anything that the next one would have seen."""
        is_borrowed = self._loader.discard_if_changed(items.loans)
        is_lost = self._loader.discard_if_changed(function.loans) | is_borrowed
        has_changed = function.discard_if_changed(is_lost)
        is_lost |= items.loans is not None and not function.is_loaded
        has_changed |= items.discard_if_changed(is_lost, is_borrowed)
        if items.must_load:
            function.share_again()
        return self._loader.surroundings.restore() | has_changed

    def _call_items(
        self, function: SharedFunction, items: SharedItems, indexes: range, is_item: bool, positions: Iterable[int]
    ) -> int:
        try:
            self._prepare()
            called, arguments = function.get(), items.get(indexes)
        except BaseException as why:  # it was loaded before, but memory may have run out since
            failed = [results.unreadable(why) for _ in itertools.islice(positions, 1)]
            self._are_atomic = False
            self._values += failed
            return len(failed)
        if not items.is_undoing:
            return self._call(called, arguments, is_item, positions)
        with closing(each_undone(arguments)) as undone:
            count = self._call(called, undone, is_item, positions)
            with self._reporting:
                if count and type(last := self._values[-1]) is Single and type(last.pickled) is Pieces:
                    # Its pieces may be views of an array that is about to be restored.
                    last.pickled = Pieces(len(last.pickled), map(bytes, last.pickled.take()))
            return count

    def _call(self, function: Callable[..., Any], items: Iterable[Any], is_item: bool, positions: Iterable[int]) -> int:
        """Returns how many tasks ran. The next ones must wait if a large result has to leave first."""
        values, position, atomic = self._values, self._position, ATOMIC
        if self._is_timed:
            function = self._timed(function)
        numbered = zip(items, positions)
        while True:
            try:
                for item, position[0] in numbered:
                    value = function(item) if is_item else function(*item)
                    if type(value) not in atomic:
                        self._are_atomic = False
                        if sys.getrefcount(value) > UNSHARED or not is_flat(value):
                            value = _for_tasks(value)
                            if type(value) is Single and type(value.pickled) is Pieces:
                                values.append(value)
                                self._must_report = True
                                break
                    values.append(value)
                break
            except BaseException as error:
                self._are_atomic = False
                values.append(results.raised(error))
        self._end_if_forked()
        with self._reporting:
            return self._reported + len(values) - self._ended

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Put the function under the timeout.

        Earlier results leave before it starts, so that they are not lost if it is killed for taking too long.
        """

        def call(*args: Any) -> Any:
            if self._values:
                self.report(final=False)
            self._position[RUNNING_TASK] = next(_task_numbers)
            try:
                return function(*args)
            finally:
                self._position[RUNNING_TASK] = 0

        return call

    def _end_stretch(self, count: int, generators: list[Watched]) -> None:
        if count and (generators or self._loader.generators):
            drawn = [each for each in (*generators, *self._loader.generators) if each.take_draw()]
            with self._reporting:
                first = self._ended - self._reported
                self._draws += [Draw(range(first, first + count), each.number, each.copy) for each in drawn]
                self._ended += count
        else:
            self._ended += count
        if self._must_report and self._ended < self._kept:
            self.report(final=False)
            self._must_report, self._report_due = False, time.perf_counter() + REPORT_SECONDS

    def hand_back(self) -> None:
        """Hand back the tasks that a long one holds up. The timer's thread calls this."""
        with self._reporting:
            # list() empties the iterator in one step, so each task is either run or handed back.
            self._kept -= len(list(self._unstarted))
            self.report(final=False)

    def _end_if_forked(self) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # a task forked, and its child got this far; only one of us may answer

    def report(self, final: bool) -> None:
        with self._reporting:
            seconds, length = time.perf_counter() - self.began, self._ended - self._reported
            self._reported += length
            packed = results.pack(self._values if final else self._values[:length], self._are_atomic, _for_reports)
            del self._values[:length]
            draws, self._draws = self._draws, []
            cpu_seconds = _cpu_seconds() - self._cpu_seconds if final else 0.0
            if not self._setup.parent:
                flush_written_files()
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # the task may have closed or replaced it
                    stream.flush()
            report = Results(
                length, *packed, draws, self._kept, final, max(seconds, 0.0), cpu_seconds, self._are_atomic
            )
            self._channel.send(tuple(report))


class BatchTimer:
    """Cuts short a batch that is overdue. Starting a timer for each batch would cost more than a short one takes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_watching = threading.Event()
        self._batch: BatchRun | None = None
        self._patience_seconds = 0.0
        start_thread("timer", self._keep_time, _crash)

    def watch(self, batch: BatchRun | None, patience_seconds: float | None = None) -> None:
        with self._lock:
            self._batch = batch if patience_seconds else None
            self._patience_seconds = patience_seconds or 0.0
            if self._batch:
                self._is_watching.set()

    def _keep_time(self) -> None:
        while self._is_watching.wait():
            time.sleep(TIMER_SECONDS)
            with self._lock:
                if not self._batch:
                    self._is_watching.clear()
                elif time.perf_counter() - self._batch.began > self._patience_seconds:
                    self._batch.hand_back()
                    self._batch = None


def _crash(error: BaseException) -> None:
    """End the worker. Part of a report may be lost, and the driver would wait for it for ever."""
    sys.__excepthook__(type(error), error, error.__traceback__)
    os._exit(1)
