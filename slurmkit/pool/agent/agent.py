"""The agent takes the driver's orders for one node's workers. It runs in the driver itself, or in a step or job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import SimpleQueue

from slurmkit.context import here
from slurmkit.pool.agent.memory_limits import find_limits
from slurmkit.pool.agent.memory_watch import MemoryWatch, WorkerMemory
from slurmkit.pool.agent.process import WorkerProcess
from slurmkit.pool.agent.spawn import allow_descriptors
from slurmkit.pool.causes import OUT_OF_MEMORY
from slurmkit.pool.signals import forward
from slurmkit.pool.wire import blocks
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import (
    NO_POSITION,
    Death,
    Drop,
    FailedStart,
    Keep,
    MemoryUsage,
    Order,
    Reply,
    Results,
    Run,
    Setup,
    Share,
    Stop,
    Warn,
    WorkerOrder,
    WorkerSettings,
)
from slurmkit.pool.wire.payload import Pieces

DESCRIPTORS = 6  # that an agent holds for each worker


class WorkerThread(threading.Thread):
    """Waits on one worker, so that nobody else has to."""

    def __init__(self, process: WorkerProcess, memory: WorkerMemory, agent: Agent) -> None:
        super().__init__(name="slurmkit-worker", daemon=True)
        self.process, self._memory, self._agent = process, memory, agent
        self._shared_bytes = 0  # the blocks of its batch
        self.orders: SimpleQueue[WorkerOrder | Callable[[], object] | None] = SimpleQueue()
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
                self._start(order)
            del order  # a large argument must not stay in memory while its task runs
            reply = self.process.listen()
        except Exception as error:
            reply = self.process.give_up(error)
        self._agent.on_reply(self._with_memory(reply) if reply.final else reply)
        return True

    def _start(self, order: Run) -> None:
        agent, copies = self._agent, self._agent.copies
        self._shared_bytes = sum(len(copies[number]) for number in order.blocks) if order.blocks else 0
        self.process.send(order, agent.setup, copies)

    def _with_memory(self, reply: Reply) -> Reply:
        """Add the batch's peak. Its last results do not count if the kernel has killed a program that made them."""
        peak_bytes, outcomes = self._agent.watch.end(self._memory, self._shared_bytes), reply.outcomes
        if self._memory.ran_out:
            self.process.discard()
            blocks.trim_heap()  # of the results that have passed through here
            is_spoilt = self._memory.has_lost_a_program and isinstance(outcomes[-1], Results)
            if is_spoilt or isinstance(outcomes[-1], FailedStart):
                outcomes[-1] = Death(OUT_OF_MEMORY, NO_POSITION)
        return reply._replace(peak_bytes=peak_bytes) if peak_bytes else reply


class Agent:
    """The callbacks are called from other threads. After `on_error`, some replies may never come.

    `other_steps` has the top process of each other step of this job on the node, whose memory counts too.
    """

    def __init__(
        self,
        workers: int,
        environment: Callable[[int, Share | None], Mapping[str, str]],
        settings: WorkerSettings,
        on_reply: Callable[[Reply], None],
        on_usage: Callable[[MemoryUsage], None],
        on_error: Callable[[BaseException], None],
        other_steps: Sequence[int] = (),
    ) -> None:
        allow_descriptors(workers * DESCRIPTORS + 2 * blocks.MOST_MAPPINGS)
        self.on_reply, self.on_error = on_reply, on_error
        self.processes = [
            WorkerProcess(worker, partial(environment, worker), settings, partial(self._ran_out, worker))
            for worker in range(workers)
        ]
        self._memories = [
            WorkerMemory(partial(getattr, process, "pid"), partial(self._retire, worker))
            for worker, process in enumerate(self.processes)
        ]
        self.watch = MemoryWatch(self._memories, partial(find_limits, here(), other_steps), on_usage, on_error)
        self.setup: Setup  # the driver's first order
        self.copies: dict[int, blocks.Copy | Pieces] = {}  # the driver drops none that a batch still needs
        self._threads: dict[int, WorkerThread] = {}
        self._starting = threading.Lock()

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
            start_thread("signal", partial(forward, order.signal, self.pids(), is_unasked=True), self.on_error)
        else:
            self._pass_on(order)

    def _pass_on(self, order: WorkerOrder) -> None:
        """A worker's process is started by its first batch, unless it is there already."""
        thread = self._thread(order.worker)
        if isinstance(order, Stop):
            thread.process.is_stopped = True
            thread.process.kill()
        elif isinstance(order, Run):
            self.watch.begin(self._memories[order.worker], order)  # at once, or it might be retired as idle
            for has_ended in self.watch.make_room(self._memories[order.worker], order.expected_bytes):
                thread.orders.put(has_ended.wait)
        thread.orders.put(order)

    def _thread(self, worker: int) -> WorkerThread:
        with self._starting:
            if worker not in self._threads:
                thread = WorkerThread(self.processes[worker], self._memories[worker], self)
                thread.start()
                self._threads[worker] = thread
            return self._threads[worker]

    def _ran_out(self, worker: int) -> bool:
        return self.watch.ran_out(self._memories[worker])

    def _retire(self, worker: int) -> threading.Event:
        thread, has_ended = self._thread(worker), threading.Event()
        thread.orders.put(thread.process.retire)
        thread.orders.put(has_ended.set)
        return has_ended

    def call_in_thread(self, worker: int, function: Callable[[], None]) -> None:
        """Call `function` in the thread of a worker that is idle."""
        self._threads[worker].orders.put(function)

    def pids(self) -> list[int]:
        return [pid for process in self.processes if (pid := process.pid)]

    def close(self) -> list[Reply]:
        """Wait for the workers to end, and return what they printed last. Stop the busy ones first."""
        self.watch.close()
        for thread in self._threads.values():
            thread.orders.put(None)
        for thread in self._threads.values():
            thread.join()
        self.copies.clear()
        return [reply for thread in self._threads.values() for reply in thread.last_output]
