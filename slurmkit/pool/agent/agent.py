"""The agent takes the driver's orders for one node's workers. It runs in the driver itself, or in a step or job."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue

from slurmkit.pool.agent.process import WorkerProcess
from slurmkit.pool.agent.spawn import allow_descriptors
from slurmkit.pool.signals import forward
from slurmkit.pool.wire import blocks
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import Drop, Keep, Order, Reply, Run, Setup, Stop, Warn, WorkerOrder, WorkerSettings
from slurmkit.pool.wire.payload import Pieces

DESCRIPTORS = 6  # that an agent holds for each worker


class WorkerThread(threading.Thread):
    """Waits on one worker, so that nobody else has to."""

    def __init__(self, process: WorkerProcess, agent: Agent) -> None:
        super().__init__(name="slurmkit-worker", daemon=True)
        self.process, self._agent = process, agent
        self.orders: SimpleQueue[WorkerOrder | Callable[[], None] | None] = SimpleQueue()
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
        if callable(order):
            order()
            return True
        if isinstance(order, Stop):
            self.process.discard()
            self.process.is_stopped = False
            return True
        try:
            if isinstance(order, Run):
                self.process.send(order, self._agent.setup, self._agent.copies)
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
        environment: Callable[[int], Mapping[str, str]],
        settings: WorkerSettings,
        on_reply: Callable[[Reply], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        allow_descriptors(workers * DESCRIPTORS + 2 * blocks.MOST_MAPPINGS)
        self.on_reply, self.on_error = on_reply, on_error
        self.processes = [
            WorkerProcess(worker, functools.partial(environment, worker), settings) for worker in range(workers)
        ]
        self.setup: Setup  # the driver's first order
        self.copies: dict[int, blocks.Copy | Pieces] = {}  # the driver drops none that a batch still needs
        self._threads: dict[int, WorkerThread] = {}

    def handle(self, order: Order) -> None:
        """Carry out an order from the driver. It never waits for a worker."""
        if isinstance(order, Setup):
            self.setup = order
        elif isinstance(order, Keep):
            self.copies[order.number] = blocks.store(order.data) if isinstance(order.data, Pieces) else order.data
        elif isinstance(order, Drop):
            for number in order.numbers:
                del self.copies[number]
        elif isinstance(order, Warn):
            start_thread(
                "signal", functools.partial(forward, order.signal, self.pids(), is_unasked=True), self.on_error
            )
        else:
            self._pass_on(order)

    def _pass_on(self, order: WorkerOrder) -> None:
        """A worker's process is started by its first batch, unless it is there already."""
        process = self.processes[order.worker]
        if order.worker not in self._threads:
            thread = WorkerThread(process, self)
            thread.start()
            self._threads[order.worker] = thread
        if isinstance(order, Stop):
            process.is_stopped = True
            process.kill()
        self._threads[order.worker].orders.put(order)

    def call_in_thread(self, worker: int, function: Callable[[], None]) -> None:
        """Call `function` in the thread of a worker that is idle."""
        self._threads[worker].orders.put(function)

    def pids(self) -> list[int]:
        return [pid for process in self.processes if (pid := process.pid)]

    def close(self) -> list[Reply]:
        """Wait for the workers to end, and return what they printed last. Stop the busy ones first."""
        for thread in self._threads.values():
            thread.orders.put(None)
        for thread in self._threads.values():
            thread.join()
        self.copies.clear()
        return [reply for thread in self._threads.values() for reply in thread.last_output]
