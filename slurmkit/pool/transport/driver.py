"""The driver's end: it starts the scheduler's process, and keeps a link to each agent."""

from __future__ import annotations

import errno
import importlib.util
import json
import os
import random
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from slurmkit.escaping import printable
from slurmkit.host.interpreter import python_command
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.transport.dask_setup import Contact
from slurmkit.pool.transport.link import Link
from slurmkit.pool.wire.channel import Channel, start_thread, take_all

PORTS = range(54000, 55001)
CONNECT_SECONDS = 20.0
SILENCE_SECONDS = 120.0  # only for a peer that hangs: one that dies closes its connection, which is seen at once


def require_dask(who_needs: str, alternative: str = "") -> None:
    for package in ("distributed", "cryptography"):
        if not importlib.util.find_spec(package):
            raise WorkerStartError(
                f"{who_needs} the `cluster` extra, and {package} is missing. Install "
                f"slurmkit-hpc[cluster], as with `pip install '.[cluster]'` in its checkout{alternative}"
            )


def _reserve_port(address: str) -> socket.socket:
    """Reserve a port, so that agents can be started while the scheduler's process still loads dask."""
    problem = "every port is in use"
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):  # `random` itself is the user's to seed
        reservation = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            reservation.bind((address, port))
        except OSError as error:
            reservation.close()
            if error.errno != errno.EADDRINUSE:
                problem = str(error)
                break
        else:
            # Only now, so that the scheduler can bind it too but another pool's reservation cannot.
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            return reservation
    raise WorkerStartError(f"cannot listen on {address} at a port from {PORTS[0]} to {PORTS[-1]}: {problem}")


@contextmanager
def reserve_contact(folder: Path, address: str) -> Iterator[Contact]:
    with _reserve_port(address) as reservation:
        yield Contact(address, reservation.getsockname()[1], str(folder), CONNECT_SECONDS, SILENCE_SECONDS)


class Transport:
    """`folder` must have the key.

    `on_messages` gets an agent's name and its new messages. Those are none for a heartbeat, and None once the agent has
    gone. Both callbacks are called from another thread.
    """

    def __init__(
        self,
        folder: Path,
        address: str,
        on_messages: Callable[[str, list[Any] | None], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._on_messages, self._on_error = on_messages, on_error
        self._links: dict[str, Link] = {}
        self._to_flush: SimpleQueue[str | None] = SimpleQueue()
        self._is_closed = False
        with ExitStack() as undo:
            self.contact = undo.enter_context(reserve_contact(folder, address))
            self._log = undo.enter_context(tempfile.TemporaryFile(dir=folder))
            ours, theirs = socket.socketpair()
            self._channel = Channel(undo.enter_context(ours))
            with theirs:
                arguments = str(theirs.fileno()), json.dumps(self.contact), str(os.getpid())
                self.process = subprocess.Popen(
                    python_command("slurmkit.pool.transport.scheduler", "run_scheduler", *arguments),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,  # Ctrl-C is for the driver to handle
                )
            self._undo = undo.pop_all()
        start_thread("from-agents", self._read, self._fail)
        start_thread("to-agents", self._write, self._fail)

    def send(self, name: str, message: object) -> None:
        """Send a message without waiting. One to an agent that has gone is dropped."""
        if link := self._links.get(name):
            link.put(message)
            self._to_flush.put(name)

    def _read(self) -> None:
        while True:
            for name, frames in self._channel.receive():
                if frames is None:
                    self._links.pop(name, None)
                    self._on_messages(name, None)
                    continue
                if name not in self._links:
                    self._links[name] = Link()
                self._on_messages(name, self._links[name].receive(frames))
                if self._links[name].has_frames():
                    self._to_flush.put(name)

    def _write(self) -> None:
        while None not in (names := set(take_all(self._to_flush))):
            taken = [(name, link.take()) for name in names if (link := self._links.get(name))]
            self._channel.send([(name, frames) for name, frames in taken if frames])

    def _fail(self, error: BaseException) -> None:
        if self._is_closed:
            return
        cause = f"the driver's connection to it failed with {error!r}"
        if isinstance(error, (EOFError, OSError)):
            with suppress(subprocess.TimeoutExpired, OSError, ValueError):
                cause = f"it {describe_exit(self.process.wait(5))}"
                self._log.seek(0)
                for line in self._log.read().decode(errors="replace").strip().splitlines()[-1:]:
                    cause += f": {printable(line)}"
        self._on_error(WorkerStartError(f"dask's scheduler, which connects the workers, has stopped: {cause}"))

    def close(self) -> None:
        self._is_closed = True
        self._to_flush.put(None)
        self.process.kill()
        self.process.wait()
        self._undo.close()
