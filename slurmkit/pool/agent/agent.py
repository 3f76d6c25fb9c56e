"""The agent takes the driver's orders for one node's workers. It runs in the driver itself, or in a step or job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue

from slurmkit.pool.agent.process import WorkerProcess
from slurmkit.pool.agent.spawn import allow_descriptors
from slurmkit.pool.protocol.messages import Order, Reply, Run, Stop, WorkerSettings

DESCRIPTORS = 6  # that an agent holds for each worker


class WorkerThread(threading.Thread):
    """Waits on one worker, so that nobody else has to."""

    def __init__(self, process: WorkerProcess, agent: Agent) -> None:
        super().__init__(name="slurmkit-worker", daemon=True)
        self.process, self._agent = process, agent
        self.orders: SimpleQueue[Order | None] = SimpleQueue()
        self.last_output: list[Reply] = []

    def run(self) -> None:
        try:
            while self._obey():
                pass
            self.last_output.append(self.process.close())
        except BaseException as error:
            self._agent.on_error(error)

    def _obey(self) -> bool:
        order = self.orders.get()
        if order is None:
            return False
        if isinstance(order, Stop):
            self.process.discard()
            self.process.is_stopped = False
            return True
        try:
            if isinstance(order, Run):
                self.process.send(order)
            del order  # a large argument must not stay in memory while its task runs
            reply = self.process.listen()
        except Exception as error:
            reply = self.process.give_up(error)
        self._agent.on_reply(reply)
        return True


class Agent:
    """Both callbacks are called from other threads. After `on_error`, some replies may never come."""

    def __init__(
        self,
        workers: int,
        environment: Callable[[], Mapping[str, str]],
        settings: WorkerSettings,
        on_reply: Callable[[Reply], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        allow_descriptors(workers * DESCRIPTORS)
        self.on_reply, self.on_error = on_reply, on_error
        self.processes = [WorkerProcess(worker, environment, settings) for worker in range(workers)]
        self._threads: dict[int, WorkerThread] = {}

    def handle(self, order: Order) -> None:
        """Never waits. A worker's process is started by its first batch, unless it is there already."""
        process = self.processes[order.worker]
        if order.worker not in self._threads:
            thread = WorkerThread(process, self)
            thread.start()
            self._threads[order.worker] = thread
        if isinstance(order, Stop):
            process.is_stopped = True
            process.kill()
        self._threads[order.worker].orders.put(order)

    def pids(self) -> list[int]:
        return [pid for process in self.processes if (pid := process.pid)]

    def close(self) -> list[Reply]:
        """Wait for the workers to end, and return what they printed last. Stop the busy ones first."""
        for thread in self._threads.values():
            thread.orders.put(None)
        for thread in self._threads.values():
            thread.join()
        return [reply for thread in self._threads.values() for reply in thread.last_output]
