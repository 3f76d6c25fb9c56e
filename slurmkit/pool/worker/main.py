"""The process that runs tasks."""

from __future__ import annotations

import mmap
import os
import signal
import socket
import sys
from contextlib import closing, suppress

from slurmkit.pool.orphans import when_orphaned
from slurmkit.pool.signals import keep_handlers, restore_handlers, survive_warning_signals
from slurmkit.pool.wire.blocks import ReceivedBlocks
from slurmkit.pool.wire.channel import Channel
from slurmkit.pool.wire.log_records import LogForwarding
from slurmkit.pool.wire.messages import INITIALIZING, NO_POSITION, Calls, FailedInitializer, Setup, Unreadable, Work
from slurmkit.pool.wire.script_globals import offer_main_module
from slurmkit.pool.worker.batch import (
    POSITION_BYTES,
    BatchRun,
    BatchTimer,
    CallsRun,
    ItemsRun,
    load_items,
    traceback_of,
)

INDEX_VARIABLE = "SLURMKIT_WORKER_INDEX"


def _flush_c_output_by_line() -> None:
    """Into a pipe, an extension's printf would be held until the worker ends."""
    with suppress(Exception):
        import ctypes

        library, by_line = ctypes.CDLL(None), 1
        stdout = ctypes.c_void_p.in_dll(library, "__stdoutp" if sys.platform == "darwin" else "stdout")
        library.setvbuf(stdout, None, by_line, ctypes.c_size_t(0))


class Worker:
    def __init__(self, channel: Channel, position: memoryview) -> None:
        self._channel, self._position = channel, position
        self._timer, self._logs = BatchTimer(), LogForwarding(channel.send)
        self._is_timed = False

    def do(self, work: Work) -> None:
        with closing(ReceivedBlocks(work.blocks, self._channel.socket)) as blocks:
            self._logs.follow(work.run.loggers)
            if failed := work.setup and self._set_up(work.setup, work.run.worker, blocks):
                self._channel.send(failed)
            else:
                self._run_batch(work, blocks)

    def _set_up(self, setup: Setup, worker: int, blocks: ReceivedBlocks) -> FailedInitializer | None:
        os.environ[INDEX_VARIABLE] = str(setup.first_index + worker)
        self._is_timed = bool(setup.timeout_seconds)
        if setup.initializer:
            self._position[0] = INITIALIZING
            try:
                blocks.load(setup.initializer)()
            except BaseException as error:
                return FailedInitializer(traceback_of(error))
            self._position[0] = NO_POSITION
            keep_handlers()
        return None

    def _run_batch(self, work: Work, blocks: ReceivedBlocks) -> None:
        tasks = work.run.tasks
        batch: BatchRun
        if isinstance(tasks, Calls):
            batch = CallsRun(self._channel, tasks.calls[: work.most_tasks], self._position)
            self._timer.watch(batch, work.run.patience_seconds)
            batch.run(blocks, self._is_timed)
        else:
            loaded = load_items(tasks, blocks)
            if isinstance(loaded, Unreadable):
                self._channel.send(loaded)
                return
            if work.most_tasks:
                loaded[1] = loaded[1][: work.most_tasks]
            batch = ItemsRun(self._channel, loaded[1], self._position)
            self._timer.watch(batch, work.run.patience_seconds)
            batch.run(batch.timed(loaded[0]) if self._is_timed else loaded[0], tasks.star)
            loaded.clear()  # their memory may be needed for the results
        self._timer.watch(None)
        restore_handlers()
        batch.report(final=True)


def serve(connection: str, shared_memory: str, agent_pid: str) -> None:
    """Run batches until None comes. The first two arguments name what this process has inherited."""
    channel = Channel(socket.socket(fileno=int(connection)))
    channel.socket.set_inheritable(False)
    if sys.platform == "win32":
        memory = mmap.mmap(-1, POSITION_BYTES, shared_memory)
    else:
        memory = mmap.mmap(int(shared_memory), POSITION_BYTES)
        os.close(int(shared_memory))
        when_orphaned(int(agent_pid), lambda: os.killpg(0, signal.SIGKILL))
        os.register_at_fork(after_in_child=channel.close)  # or a task's fork would hide our death from the agent
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _flush_c_output_by_line()
    offer_main_module()
    worker = Worker(channel, memoryview(memory).cast("q"))
    with suppress(EOFError, ConnectionError):
        settings = channel.receive()
        sys.argv = settings.argv
        survive_warning_signals(ignore=settings.ignores_warning_signals)
        keep_handlers()
        channel.send(None)
        while work := channel.receive():
            worker.do(work)
            del work
