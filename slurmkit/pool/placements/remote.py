"""What placements on other nodes have in common: the transport, and agents that come, fall silent and go."""

from __future__ import annotations

import functools
import json
import time
from abc import abstractmethod
from collections.abc import Set
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from slurmkit.context import here
from slurmkit.escaping import printable
from slurmkit.pool.agent.memory_limits import top_of_step
from slurmkit.pool.agent.process import EXIT_SECONDS
from slurmkit.pool.causes import RELEASED, Cause, Kind
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements.address import default_address, given_address
from slurmkit.pool.placements.background import AwakeClock
from slurmkit.pool.placements.cleanup import PoolFolder
from slurmkit.pool.placements.driver_signals import DriverSignals
from slurmkit.pool.placements.folder import end_of_log
from slurmkit.pool.placements.footprint import BESIDE_THE_DRIVER_BYTES, driver_bytes
from slurmkit.pool.placements.losses import with_log
from slurmkit.pool.placements.node import SETTINGS, NodeSettings
from slurmkit.pool.placements.placement import Listener, Placement, logger
from slurmkit.pool.request import Size
from slurmkit.pool.room import Room
from slurmkit.pool.transport.driver import Transport, require_dask
from slurmkit.pool.wire.channel import take_one
from slurmkit.pool.wire.messages import Close, Closed, Greeting, MemoryUsage, Order, Reply

CLOSING_SECONDS = EXIT_SECONDS + 1
NODE_PROGRAM = "slurmkit.pool.placements.node"
FAILED_STARTS = 2  # in a row, after which no more are tried
START_SECONDS = 300  # from running to connected; importing from a busy file system can take minutes
NOT_CONNECTED = Cause(Kind.UNRESPONSIVE, f"did not connect in {START_SECONDS} s")
QUIET_SHARE = 0.25  # of the silence that means a hang: from here an agent gets no new task, and Slurm is asked about it


class ClosingAgents:
    """They have a queue of their own, since the dispatcher handles no more events once it is closing the pool."""

    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}
        self._heard: SimpleQueue[tuple[str, list[Reply]]] = SimpleQueue()

    @property
    def awaited(self) -> Set[str]:
        return self._deadlines.keys()

    def expect(self, name: str) -> None:
        self._deadlines[name] = time.monotonic() + CLOSING_SECONDS

    def notice(self, name: str, messages: list[Any] | None) -> None:
        """Note what a closing agent has sent. From any thread. None says that the agent has gone."""
        for message in [Closed([])] if messages is None else messages:
            if isinstance(message, Closed):
                self._heard.put((name, message.last_output))

    def collect(self, wait: bool) -> list[Reply]:
        """Returns what the workers that have ended printed last."""
        output: list[Reply] = []
        with suppress(Empty):
            while True:
                seconds = max(self._deadlines.values(), default=0.0) - time.monotonic() if wait else 0.0
                name, replies = take_one(self._heard, seconds)
                self._deadlines.pop(name, None)
                output += replies
        self._deadlines = {name: due for name, due in self._deadlines.items() if due > time.monotonic()}
        return output


class Remote(Placement):
    def __init__(
        self,
        options: Options,
        listener: Listener,
        workers: int,
        nodes: list[str],
        threads: int,
        variables: dict[str, str],
    ) -> None:
        """Set up the connection to the workers.

        `nodes` are where workers will run, if that is known. `variables` are for their environment.
        """
        super().__init__(listener, workers, Size(threads, options.memory_bytes, options.gpus_per_worker))
        require_dask("workers on other nodes need", ", or use where='local'")
        address = given_address(options.address) if options.address else default_address(nodes)
        self.known: set[str] = set()  # groups that have connected, or that must be ignored if they do
        self.disconnected: set[str] = set()
        self._clock = AwakeClock()
        self._heard: dict[str, float] = {}  # by that clock
        self._seen_suspended: dict[str, float] = {}
        self._has_told_of_memory = False
        self.closing_agents = ClosingAgents()
        self.pool_folder = PoolFolder()
        self.folder = self.pool_folder.path
        with ExitStack() as undo:
            undo.callback(self.pool_folder.close)
            self._transport = Transport(self.folder, address, self._post_messages, listener.post_error)
            undo.callback(self._transport.close)
            place = here()
            settings = NodeSettings(
                contact=self._transport.contact,
                threads=threads,
                memory_bytes=options.memory_bytes,
                gpus=options.gpus_per_worker,
                fits_memory=not options.max_workers,
                taken_bytes={place.own.text("SLURMD_NODENAME"): driver_bytes() + BESIDE_THE_DRIVER_BYTES},
                drivers_step={place.own.text("SLURMD_NODENAME"): top_of_step(place)} if nodes else {},
                variables=variables,
            )
            self.pool_folder.write(SETTINGS, json.dumps(settings._asdict()).encode())
            # A pool whose nodes are known has steps in this job, which report the warnings that they get.
            self.signals = DriverSignals(functools.partial(listener.post, self.warn_tasks), needs_a_step=not nodes)
            undo.callback(self.signals.close)
            self._undo = undo.pop_all()

    @property
    def awake_seconds(self) -> float:
        return self._clock.seconds

    def is_known(self, name: str) -> bool:
        """Whether a greeting under this name is to be ignored."""
        return name in self.known

    def send(self, group: WorkerGroup, order: Order) -> None:
        self._transport.send(group.name, order)

    def _post_messages(self, name: str, messages: list[Any] | None) -> None:
        self.closing_agents.notice(name, messages)
        self.listener.post(self._on_messages, name, messages)

    def _on_messages(self, name: str, messages: list[Any] | None) -> None:
        if name in self.groups:
            self._heard[name] = self.awake_seconds
            if messages is None:
                self.disconnected.add(name)
                self.groups[name].takes_tasks = False
        for message in messages or ():
            if isinstance(message, Greeting) and not self.is_known(name):
                self._on_greeting(name, message)
            elif isinstance(message, Reply) and name in self.groups:
                self.listener.on_reply(self.groups[name], message)
            elif isinstance(message, MemoryUsage) and name in self.groups:
                self.listener.on_usage(self.groups[name], message)
            elif isinstance(message, Closed):
                self.on_agent_closed()

    def ask_to_close(self, name: str) -> None:
        """Ask an agent to close, for a group whose workers are idle, or have been stopped.

        One that cannot answer is not asked.
        """
        if name not in self.disconnected and not self._is_quiet(name) and self._transport.process.poll() is None:
            self.closing_agents.expect(name)
            self._transport.send(name, Close())

    def on_agent_closed(self) -> None:
        self._relay_last_output(wait=False)

    def _relay_last_output(self, wait: bool) -> None:
        for reply in self.closing_agents.collect(wait):
            self.listener.on_output(reply)

    def _is_quiet(self, name: str) -> bool:
        return self.awake_seconds - self._heard[name] > QUIET_SHARE * self._transport.contact.silence_seconds

    def _on_greeting(self, name: str, greeting: Greeting) -> None:
        node, began = printable(greeting.node), time.monotonic() - greeting.age_seconds
        group = WorkerGroup(name, self.label(name, node), greeting.workers, cpus=greeting.cpus, began=began)
        group.host, group.memory_bytes = node, greeting.memory_bytes
        has = Size(greeting.cpus, greeting.memory_bytes, greeting.gpus)
        group.room = Room(group.workers, has, self.worker_size)
        if greeting.shortage and not self._has_told_of_memory:
            self._has_told_of_memory = True
            logger.warning(f"on {node}, {greeting.shortage}")
        self.known.add(name)
        self._heard[name] = self.awake_seconds
        self.on_connected(group, greeting)
        self.admit(group)

    def find_quiet(self) -> set[str]:
        """Call this at each tick. Returns the groups that are connected but have not been heard for a while."""
        self._clock.tick()
        quiet = set(filter(self._is_quiet, self.groups)) - self.disconnected
        for name, group in self.groups.items():
            group.takes_tasks = name not in quiet and name not in self.disconnected and group.has_time()
        return quiet

    def excuse(self, name: str) -> None:
        """Do not count the silence so far of a group that Slurm has suspended."""
        self._seen_suspended[name] = self.awake_seconds

    def is_hung(self, name: str) -> bool:
        since = max(self._heard[name], self._seen_suspended.get(name, 0.0))
        return self.awake_seconds - since > self._transport.contact.silence_seconds

    def disown(self, name: str, cause: Cause = RELEASED) -> None:
        """Give this group nothing more, even if it has yet to connect."""
        self.known.add(name)
        self.disconnected.discard(name)
        self._heard.pop(name, None)
        self._seen_suspended.pop(name, None)
        if name in self.groups:
            self.dismiss(self.groups[name], cause)

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def explained(self, name: str, cause: Cause) -> Cause:
        """Add what that group's log says of its end."""
        return with_log(cause, end_of_log(self.log(name)))

    def close(self) -> None:
        with self._undo:
            self.pool_folder.are_workers_gone = False
            try:
                for name in self.groups:
                    self.ask_to_close(name)
                self._relay_last_output(wait=True)
            finally:
                self.pool_folder.are_workers_gone = self.end_workers()
            for group in list(self.groups.values()):
                self.stop_counting(group)

    @abstractmethod
    def label(self, name: str, node: str) -> str: ...

    @abstractmethod
    def on_connected(self, group: WorkerGroup, greeting: Greeting) -> None: ...

    @abstractmethod
    def warn_tasks(self, number: int, steps_have_it: bool) -> None:
        """Pass on a warning signal of the driver's job, which Slurm may have sent to that job's steps."""

    @abstractmethod
    def end_workers(self) -> bool:
        """End all the workers. False if some may be left."""
