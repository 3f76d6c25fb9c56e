"""`where="local"`: workers are children of the driver."""

from __future__ import annotations

import os
import threading
import time
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Literal

# Not on first use: that may come after the script has ended, when importing loky fails.
from loky.backend.process import LokyProcess

from slurmkit.pool.messages import BatchRequest, Reply
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import OnReply, Placement, WorkerGroup
from slurmkit.pool.process import DESCRIPTORS, WorkerProcess, allow_descriptors
from slurmkit.pool.share import worker_environment
from slurmkit.pool.worker import serve
from slurmkit.sizing.workers import workers


def _with_loky(connection: Connection, outputs: list[Connection], *settings: object) -> object:
    """Unlike multiprocessing, loky neither forks the driver's threads nor runs its __main__ again, on any system."""
    process = LokyProcess(target=serve, args=(connection, outputs, *settings, os.getpid()))
    process.start()
    return process


class WorkerThread(threading.Thread):
    """Waits on one worker, so that the dispatcher waits on none."""

    def __init__(self, group: WorkerGroup, worker: int, process: WorkerProcess, on_reply: OnReply) -> None:
        super().__init__(name=f"slurmkit-worker-{worker}", daemon=True)
        self.group, self.worker, self.process, self.on_reply = group, worker, process, on_reply
        self.requests: SimpleQueue[BatchRequest | Literal["close"] | None] = SimpleQueue()
        self.last_output = Reply(b"", b"", None)

    def run(self) -> None:
        while (request := self.requests.get()) != "close":
            self.on_reply(self.group, self.worker, self.process.exchange(request))
        self.last_output = self.process.close()


class Local(Placement):
    def __init__(self, options: Options, on_reply: OnReply) -> None:
        super().__init__(on_reply)
        threads = options.threads_per_worker
        count = options.max_workers or workers(threads_per_worker=threads, memory_per_worker=options.memory_per_worker)
        allow_descriptors(count * DESCRIPTORS)
        self._environment = worker_environment(count, threads, options.memory_bytes)
        self._group = self.groups["local"] = WorkerGroup(
            "local", "this machine", count, count * threads, time.monotonic()
        )
        self._threads: dict[int, WorkerThread] = {}

    def send(self, group: WorkerGroup, worker: int, request: BatchRequest | None) -> None:
        if worker not in self._threads:
            thread = WorkerThread(group, worker, WorkerProcess(self._environment, _with_loky), self.on_reply)
            thread.start()
            self._threads[worker] = thread
        self._threads[worker].requests.put(request)

    def rescale(self, waiting: int, closing: bool) -> list[tuple[WorkerGroup, str]]:
        return []

    def close(self) -> list[Reply]:
        for worker, thread in self._threads.items():
            if worker in self._group.running:
                thread.process.kill()
            thread.requests.put("close")
        for thread in self._threads.values():
            thread.join()
        self.dismiss(self._group)
        return [thread.last_output for thread in self._threads.values()]
