"""The process that runs tasks. It is the same in every placement."""

from __future__ import annotations

import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from slurmkit.pool.errors import TransferError
from slurmkit.pool.messages import BatchRequest, BatchResults, Failure, Unreadable
from slurmkit.pool.orphans import when_orphaned

TIMER_SECONDS = 0.1


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _failure(error: BaseException) -> Failure:
    below_us = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below_us))
    try:
        return Failure(cloudpickle.dumps(error), text)
    except Exception as why:
        stand_in = TransferError(f"the task raised {type(error).__name__}, which cannot be pickled: {why}")
        return Failure(pickle.dumps(stand_in), text)


def _pickle_values(values: list[Any], failures: dict[int, Failure]) -> bytes:
    """Values that cannot be pickled are moved to `failures`."""
    with suppress(Exception):
        return bytes(cloudpickle.dumps(values))
    for position, value in enumerate(values):
        try:
            cloudpickle.dumps([value])
        except Exception as why:
            values[position] = None
            message = f"the task's result cannot be pickled: {why}. Return plain data, or a file's name"
            failures[position] = Failure(pickle.dumps(TransferError(message)), traceback.format_exc())
    return bytes(cloudpickle.dumps(values))


class BatchRun:
    """One batch. Its items were expected to be short, so the timer hands back those that a long one holds up."""

    def __init__(self, connection: Connection, items: Sequence[Any]) -> None:
        self.connection = connection
        self.items = iter(items)
        self.kept = len(items)
        self.values: list[Any] = []
        self.failures: dict[int, Failure] = {}
        self.reported = 0
        self.began, self.cpu_seconds = time.perf_counter(), _cpu_seconds()

    def call(self, function: Callable[..., Any], star: bool, position: memoryview) -> None:
        values, numbered = self.values, enumerate(self.items)
        while True:
            try:
                # The position is in shared memory: it tells the parent which item was running if this process dies.
                if star:
                    for position[0], item in numbered:
                        values.append(function(*item))
                else:
                    for position[0], item in numbered:
                        values.append(function(item))
                return
            except BaseException as error:
                self.failures[len(self.values)] = _failure(error)
                values.append(None)

    def hand_back(self) -> None:
        # list() empties the iterator without releasing the GIL, so each item is either run or handed back.
        self.kept -= len(list(self.items))
        try:
            self.report(final=False)
        except BaseException:  # part of a report may be lost, and the driver would wait for it for ever
            traceback.print_exc()
            os._exit(1)

    def report(self, final: bool) -> None:
        seconds, first = time.perf_counter() - self.began, self.reported
        values = self.values[first:]
        self.reported += len(values)
        failures = {at - first: failure for at, failure in self.failures.copy().items() if first <= at < self.reported}
        pickled = _pickle_values(values, failures)
        cpu_seconds = _cpu_seconds() - self.cpu_seconds if final else 0.0
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # the task may have closed or replaced it
                stream.flush()
        self.connection.send(BatchResults(pickled, len(values), failures, self.kept, final, seconds, cpu_seconds))


class BatchTimer(threading.Thread):
    """Cuts short a batch that is overdue. Starting a timer for each batch would cost more than a short one takes."""

    def __init__(self) -> None:
        super().__init__(name="slurmkit-timer", daemon=True)
        self._lock = threading.Lock()
        self._run: BatchRun | None = None
        self._patience_seconds = 0.0

    def watch(self, run: BatchRun | None, patience_seconds: float = 0.0) -> None:
        with self._lock:
            self._run, self._patience_seconds = run, patience_seconds

    def run(self) -> None:
        while True:
            time.sleep(TIMER_SECONDS)
            with self._lock:
                if self._run and time.perf_counter() - self._run.began > self._patience_seconds:
                    self._run.hand_back()
                    self._run = None


def _answer(connection: Connection, request: BatchRequest, position: memoryview, timer: BatchTimer) -> None:
    loaded = []
    try:
        for pickled in (request.function, request.items):
            loaded.append(pickle.loads(pickled))
    except BaseException as why:
        message = f"the worker cannot unpickle the task: {why!r}. Its modules must be importable on the worker's node"
        failure = Failure(pickle.dumps(TransferError(message)), traceback.format_exc())
        connection.send(Unreadable(failure, function_is_at_fault=not loaded))
        return
    function, items = loaded
    run, pid = BatchRun(connection, items), os.getpid()
    if request.patience_seconds and len(items) > 1:
        timer.watch(run, request.patience_seconds)
    run.call(function, request.star, position)
    if os.getpid() != pid:
        os._exit(0)  # a task forked, and its child got this far; only one of us may answer
    timer.watch(None)
    run.report(final=True)


def serve(
    connection: Connection,
    outputs: list[Connection],
    position_file: str,
    environment: dict[str, str | None],
    parent_pid: int,
) -> None:
    """Answer requests until None comes. In `environment`, None unsets a variable."""
    if sys.platform != "win32":
        # A group of its own keeps Ctrl-C for the driver to handle, and lets a task's children be killed with it.
        os.setpgid(0, 0)
        when_orphaned(parent_pid, lambda: os.killpg(0, signal.SIGKILL))
        os.set_inheritable(connection.fileno(), False)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    for descriptor, pipe in enumerate(outputs, 1):
        os.dup2(pipe.fileno(), descriptor)
        pipe.close()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    multiprocessing.set_start_method(None, force=True)  # loky made itself the default for tasks' own pools
    with open(position_file, "r+b") as file:
        position = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    timer = BatchTimer()
    timer.start()
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        while request := connection.recv():
            _answer(connection, request, position, timer)
            del request
