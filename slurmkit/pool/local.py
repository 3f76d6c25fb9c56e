"""`where="local"`: workers are children of the driver."""

from __future__ import annotations

import os
import threading
import time
from multiprocessing.connection import Connection
from queue import SimpleQueue

# Not on first use: that may come after the script has ended, when importing loky fails.
from loky.backend.process import LokyProcess

from slurmkit.pool.messages import Reply, Request
from slurmkit.pool.options import Options
from slurmkit.pool.orphans import allow_descriptors
from slurmkit.pool.placement import Crew, OnReply, Placement
from slurmkit.pool.process import DESCRIPTORS, WorkerProcess
from slurmkit.pool.share import worker_environment
from slurmkit.pool.worker import serve
from slurmkit.sizing.workers import workers


def _with_loky(connection: Connection, outputs: list[Connection], *settings: object) -> object:
    """Unlike multiprocessing, loky neither forks the driver's threads nor runs its __main__ again, on any system."""
    process = LokyProcess(target=serve, args=(connection, outputs, *settings, os.getpid()))
    process.start()
    return process


class Attendant(threading.Thread):
    """Waits on one worker, so that the dispatcher waits on none."""

    def __init__(self, crew: Crew, worker: int, process: WorkerProcess, on_reply: OnReply) -> None:
        super().__init__(name=f"slurmkit-worker-{worker}", daemon=True)
        self.crew, self.worker, self.process, self.on_reply = crew, worker, process, on_reply
        self.requests: SimpleQueue[Request | type[StopIteration] | None] = SimpleQueue()
        self.last_words = Reply(b"", b"", None)

    def run(self) -> None:
        while not isinstance(request := self.requests.get(), type):
            self.on_reply(self.crew, self.worker, self.process.exchange(request))
        self.last_words = self.process.close()


class Local(Placement):
    def __init__(self, options: Options, on_reply: OnReply) -> None:
        super().__init__(on_reply)
        threads = options.threads_per_worker
        count = options.max_workers or workers(threads_per_worker=threads, memory_per_worker=options.memory_per_worker)
        allow_descriptors(count * DESCRIPTORS)
        self._environment = worker_environment(count, threads, options.memory_bytes)
        self._crew = self.crews["local"] = Crew("local", "this machine", count, count * threads, time.monotonic())
        self._attendants: dict[int, Attendant] = {}

    def send(self, crew: Crew, worker: int, request: Request | None) -> None:
        if worker not in self._attendants:
            attendant = Attendant(crew, worker, WorkerProcess(self._environment, _with_loky), self.on_reply)
            attendant.start()
            self._attendants[worker] = attendant
        self._attendants[worker].requests.put(request)

    def tend(self, waiting: int, closing: bool) -> list[tuple[Crew, str]]:
        return []

    def close(self) -> list[Reply]:
        for worker, attendant in self._attendants.items():
            if worker in self._crew.running:
                attendant.process.kill()
            attendant.requests.put(StopIteration)
        for attendant in self._attendants.values():
            attendant.join()
        self.dismiss(self._crew)
        return [attendant.last_words for attendant in self._attendants.values()]
