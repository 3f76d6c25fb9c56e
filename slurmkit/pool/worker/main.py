"""The process that runs tasks."""

from __future__ import annotations

import gc
import mmap
import os
import signal
import socket
import sys
from contextlib import closing, suppress
from typing import Any

from slurmkit.context import INDEX_VARIABLE
from slurmkit.pool.orphans import when_orphaned
from slurmkit.pool.signals import keep_handlers, restore_handlers, survive_warning_signals
from slurmkit.pool.wire.blocks import ReceivedBlocks
from slurmkit.pool.wire.channel import Channel
from slurmkit.pool.wire.messages import INITIALIZING, NO_POSITION, FailedInitializer, LoggerSettings, Setup, WorkerBatch
from slurmkit.pool.worker.batch import POSITION_BYTES, BatchRun, BatchTimer
from slurmkit.pool.worker.file_guard import forget_preload
from slurmkit.pool.worker.inherited import adopt_parent
from slurmkit.pool.worker.loading import Loader
from slurmkit.pool.worker.results import traceback_of
from slurmkit.pool.worker.script import offer_main_module

# Unless the user has chosen one, so that a set of strings has the same order in every worker.
HASH_SEED_VARIABLE, HASH_SEED = "PYTHONHASHSEED", "1511506142"


def _flush_c_output_by_line() -> None:
    """Make C's stdout line-buffered. Into a pipe, an extension's printf would be held until the worker ends."""
    with suppress(Exception):
        import ctypes

        library, by_line = ctypes.CDLL(None), 1
        stdout = ctypes.c_void_p.in_dll(library, "__stdoutp" if sys.platform == "darwin" else "stdout")
        library.setvbuf(stdout, None, by_line, ctypes.c_size_t(0))


class Worker:
    def __init__(self, channel: Channel, position: memoryview) -> None:
        self._channel, self._position = channel, position
        self._timer = BatchTimer()
        self._logs: Any = None
        self._setup: Setup  # these two come with the first batch
        self._loader: Loader

    def do(self, work: WorkerBatch) -> None:
        with closing(ReceivedBlocks(work.blocks, self._channel.socket)) as blocks:
            self._follow_loggers(work.loggers)
            if failed := work.setup and self._set_up(work.setup, work.worker, blocks):
                self._channel.send(failed)
            else:
                self._run_batch(work, blocks)

    def _follow_loggers(self, loggers: dict[str, LoggerSettings]) -> None:
        if loggers and not self._logs:
            from slurmkit.pool.wire.log_records import LogForwarding  # logging is slow to import

            self._logs = LogForwarding(self._channel.send)
        if self._logs:
            self._logs.follow(loggers)

    def _set_up(self, setup: Setup, worker: int, blocks: ReceivedBlocks) -> FailedInitializer | None:
        os.environ[INDEX_VARIABLE] = str(setup.first_index + worker)
        adopt_parent(setup.parent)
        self._setup, self._loader = setup, Loader()
        if setup.initializer:
            self._position[0] = INITIALIZING
            try:
                self._loader.initialize(setup.initializer, blocks)
            except BaseException as error:
                return FailedInitializer(traceback_of(error))
            self._position[0] = NO_POSITION
        return None

    def _run_batch(self, work: WorkerBatch, blocks: ReceivedBlocks) -> None:
        length = sum(stop - start for calls in work.calls for _, start, stop, _ in calls.pages)
        length = min(length, work.most_tasks or length)
        self._loader.surroundings.enter_folder_again()
        batch = BatchRun(self._channel, self._position, self._loader, self._setup, length, work.is_timed)
        self._timer.watch(batch, work.patience_seconds)
        batch.run(work.calls, blocks)
        self._timer.watch(None)
        restore_handlers()
        batch.report(final=True)


def serve(connection: str, shared_memory: str, agent_pid: str) -> None:
    """Run batches until None comes. The first two arguments name what this process has inherited."""
    channel = Channel(socket.socket(fileno=int(connection)))
    channel.socket.set_inheritable(False)
    memory = mmap.mmap(int(shared_memory), POSITION_BYTES)
    os.close(int(shared_memory))
    when_orphaned(int(agent_pid), lambda: os.killpg(0, signal.SIGKILL))
    os.register_at_fork(after_in_child=channel.close)  # or a task's fork would hide our death from the agent
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _flush_c_output_by_line()
    if os.environ.get(HASH_SEED_VARIABLE) == HASH_SEED:
        del os.environ[HASH_SEED_VARIABLE]
    forget_preload()
    offer_main_module()
    gc.freeze()  # what has been imported so far need never be searched for garbage
    worker = Worker(channel, memoryview(memory).cast("q"))
    with suppress(EOFError, ConnectionError):
        settings = channel.receive()
        survive_warning_signals(ignore=settings.ignores_warning_signals)
        keep_handlers()
        channel.send(None)
        while work := channel.receive():
            worker.do(WorkerBatch.from_tuple(work))
            del work
