"""Running one batch in a worker, and reporting its tasks' outcomes."""

from __future__ import annotations

import itertools
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from slurmkit.pool.errors import TransferError
from slurmkit.pool.signals import keep_handlers
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.blocks import ReceivedBlocks, TaskPickle
from slurmkit.pool.wire.channel import Channel, start_thread
from slurmkit.pool.wire.messages import NO_POSITION, Failure, Items, Results, Unreadable
from slurmkit.pool.wire.payload import Pickled

TIMER_SECONDS = 0.05
REPORT_SECONDS = 0.001  # a call that has ended unreported runs again if a later one crashes
# A worker shares two numbers with its agent: its position in the batch, and at this index what `TaskClock` reads.
RUNNING_TASK = 1
POSITION_BYTES = 16
_task_numbers = itertools.count(1)


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def traceback_of(error: BaseException) -> str:
    below_us = error.__traceback__
    while below_us and below_us.tb_frame.f_globals.get("__package__") == __package__:
        below_us = below_us.tb_next
    return "".join(traceback.format_exception(type(error), error, below_us))


def _failure(error: BaseException) -> Failure:
    text = traceback_of(error)
    try:
        return Failure(payload.dump(error), text)
    except Exception as why:
        stand_in = TransferError(f"the task raised {type(error).__name__}, which cannot be pickled: {why}")
        return Failure(pickle.dumps(stand_in), text)


def _transfer_failure(message: str, why: BaseException) -> Failure:
    text = "".join(traceback.format_exception(type(why), why, why.__traceback__))
    return Failure(pickle.dumps(TransferError(message)), text)


def _unreadable(why: BaseException) -> Failure:
    fix = "Give the worker more memory" if isinstance(why, MemoryError) else "Its modules must be importable there"
    return _transfer_failure(f"the worker cannot unpickle the task: {why!r}. {fix}", why)


def _unpicklable(why: BaseException) -> Failure:
    cause = str(why).rstrip(".") or repr(why)
    return _transfer_failure(f"the task's result cannot be pickled: {cause}. Return plain data, or a file's name", why)


def _load_pickle(pickled: TaskPickle, blocks: ReceivedBlocks) -> Any:
    modules = len(sys.modules)
    value = blocks.load(pickled)
    if len(sys.modules) != modules:
        keep_handlers()  # a module sets its own only once, as it is imported
    return value


def _has_no_state(function: object) -> bool:
    """Whether one copy of it can serve several calls."""
    if isinstance(function, FunctionType):
        return not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)
    return isinstance(getattr(function, "__self__", None), ModuleType)


class BatchRun:
    """One batch. `position` is in shared memory: it tells the agent which task was running if this process dies."""

    def __init__(self, channel: Channel, tasks: Sequence[Any], position: memoryview) -> None:
        self.channel, self.position = channel, position
        self.tasks, self.kept = iter(tasks), len(tasks)
        self.values: list[Any] = []
        self.failures: dict[int, Failure] = {}
        self.reported = 0
        self.reporting = threading.RLock()
        self.pid = os.getpid()
        self.began, self.cpu_seconds = time.perf_counter(), _cpu_seconds()

    def pack(self, values: list[Any], failures: dict[int, Failure]) -> list[Pickled] | Pickled:
        return values

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Earlier results leave before it starts, so that they are not lost if it is killed for taking too long."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self.end_if_forked()
            if self.values:
                self.report(final=False)
            self.position[RUNNING_TASK] = next(_task_numbers)
            try:
                return function(*args, **kwargs)
            finally:
                self.position[RUNNING_TASK] = 0

        return call

    def hand_back(self) -> None:
        """For the timer's thread, when a long task holds up the rest."""
        with self.reporting:
            # list() empties the iterator without releasing the GIL, so each task is either run or handed back.
            self.kept -= len(list(self.tasks))
            self.report(final=False)

    def end_if_forked(self) -> None:
        if os.getpid() != self.pid:
            os._exit(0)  # a task forked, and its child got this far; only one of us may answer

    def report(self, final: bool) -> None:
        with self.reporting:
            seconds, first, length = time.perf_counter() - self.began, self.reported, len(self.values)
            self.reported += length
            ended = [at for at in self.failures.copy() if at < self.reported]
            failures = {at - first: self.failures.pop(at) for at in ended}
            packed = self.pack(self.values[:length], failures)
            del self.values[:length]
            cpu_seconds = _cpu_seconds() - self.cpu_seconds if final else 0.0
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # the task may have closed or replaced it
                    stream.flush()
            self.channel.send(Results(packed, length, failures, self.kept, final, seconds, cpu_seconds))


class CallsRun(BatchRun):
    def run(self, blocks: ReceivedBlocks, is_timed: bool) -> None:
        self._blocks, self._is_timed = blocks, is_timed
        functions: dict[int, Callable[..., Any]] = {}  # by the id of their pickles
        due = self.began + REPORT_SECONDS
        for position, (function, arguments) in enumerate(self.tasks):
            self.position[0] = position
            outcome = self._call(function, arguments, functions)
            self.end_if_forked()
            if isinstance(outcome, Failure):
                self.failures[position] = outcome
                outcome = b""
            self.values.append(outcome)
            is_large = isinstance(outcome, payload.Pieces)
            del outcome  # it must not outlast its report
            if (is_large or time.perf_counter() >= due) and position + 1 < self.kept:
                self.report(final=False)
                due = time.perf_counter() + REPORT_SECONDS

    def _call(self, pickled: TaskPickle, arguments: TaskPickle | None, functions: dict[int, Any]) -> Pickled | Failure:
        try:
            if (function := functions.get(id(pickled))) is None:
                function = _load_pickle(pickled, self._blocks)
                if _has_no_state(function):
                    functions[id(pickled)] = function
            args, kwargs = ((), {}) if arguments is None else _load_pickle(arguments, self._blocks)
        except BaseException as why:
            return _unreadable(why)
        try:
            value = (self.timed(function) if self._is_timed else function)(*args, **kwargs)
        except BaseException as error:
            return _failure(error)
        del function, args, kwargs  # their memory may be needed for the result
        try:
            return payload.dump(value, is_sent_at_once=True)  # as any large result is
        except Exception as why:
            return _unpicklable(why)


class ItemsRun(BatchRun):
    def run(self, function: Callable[..., Any], star: bool) -> None:
        values, position, numbered = self.values, self.position, enumerate(self.tasks)
        while True:
            try:
                if star:
                    for position[0], item in numbered:
                        values.append(function(*item))
                else:
                    for position[0], item in numbered:
                        values.append(function(item))
                break
            except BaseException as error:
                self.failures[position[0]] = _failure(error)
                values.append(None)
        self.end_if_forked()
        position[0] = NO_POSITION

    def pack(self, values: list[Any], failures: dict[int, Failure]) -> Pickled:
        """`map` ends at its first failure, so nobody sees the values after that."""
        pickled, count, why = payload.dump_values(values[: min(failures)] if failures else values)
        if why:
            failures[count] = _unpicklable(why)
        return pickled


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
    """Part of a report may be lost, and the driver would wait for it for ever."""
    traceback.print_exception(type(error), error, error.__traceback__)
    os._exit(1)


def load_items(tasks: Items, blocks: ReceivedBlocks) -> list[Any] | Unreadable:
    """The function and its items."""
    loaded = []
    try:
        for pickled in (tasks.function, tasks.items):
            loaded.append(_load_pickle(pickled, blocks))
    except BaseException as why:
        return Unreadable(_unreadable(why), function_is_at_fault=not loaded)
    return loaded
