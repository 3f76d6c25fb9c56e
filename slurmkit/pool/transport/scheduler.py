"""The process beside the driver that holds dask's scheduler, and passes frames between the two."""

from __future__ import annotations

import asyncio
import json
import os
import socket
import sys
from queue import SimpleQueue
from typing import Any, NoReturn

from slurmkit.pool.agent.spawn import allow_descriptors
from slurmkit.pool.orphans import when_orphaned
from slurmkit.pool.signals import survive_warning_signals
from slurmkit.pool.transport.dask_setup import JOINING, TO_DRIVER, Contact, load_dask, make_scheduler
from slurmkit.pool.wire.channel import Channel, start_thread, take_all
from slurmkit.pool.wire.frames import Frame

MOST_CONNECTIONS = 65_536

# Between here and the driver go lists of these: an agent's name, and its frames. None says that it has gone.
Delivery = tuple[str, "list[Frame] | None"]


def _end(error: BaseException | None = None) -> NoReturn:
    """The agents see their connections close. The driver reads our last line."""
    if error is not None and not isinstance(error, EOFError):
        sys.stderr.write(f"{error!r}\n")
        sys.stderr.flush()
    os._exit(1)


async def _serve(channel: Channel, contact: Contact, security: Any) -> None:
    from distributed import SchedulerPlugin

    to_driver: SimpleQueue[Delivery] = SimpleQueue()
    agents: dict[str, str] = {}  # by the id of their client

    class Relay(SchedulerPlugin):
        def log_event(self, topic: str, msg: Any) -> None:
            if topic == JOINING:
                client, name = msg
                agents[client] = name
            elif topic == TO_DRIVER:
                to_driver.put(msg)

        def remove_client(self, scheduler: Any, client: str) -> None:
            if client in agents:
                to_driver.put((agents.pop(client), None))

    scheduler = await make_scheduler(contact, security, [Relay()])
    loop = asyncio.get_running_loop()

    def publish(deliveries: list[Delivery]) -> None:
        try:
            for name, frames in deliveries:
                scheduler.log_event(name, frames)
        except BaseException as error:
            _end(error)

    def from_driver() -> None:
        while True:
            loop.call_soon_threadsafe(publish, channel.receive())

    def towards_driver() -> None:
        while True:
            channel.send(take_all(to_driver))

    start_thread("from-driver", from_driver, _end)
    start_thread("to-driver", towards_driver, _end)
    await scheduler.finished()


def run_scheduler(connection: str, contact_text: str, driver_pid: str) -> None:
    survive_warning_signals(ignore=True)
    when_orphaned(int(driver_pid), _end)
    allow_descriptors(MOST_CONNECTIONS)
    contact = Contact(*json.loads(contact_text))
    try:
        asyncio.run(_serve(Channel(socket.socket(fileno=int(connection))), contact, load_dask(contact)))
    except BaseException as error:
        _end(error)
    _end()
