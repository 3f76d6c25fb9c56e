"""An agent's connection to the driver. It is a dask client, so nothing listens on the agent's node."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slurmkit.pool.transport.dask_setup import JOINING, TO_DRIVER, Contact
from slurmkit.pool.transport.link import Link

HEARTBEATS_IN_A_SILENCE = 12
ECHO_SECONDS = 0.02


class UnreachableError(Exception):
    """The driver never answered."""


class DriverConnection:
    """Make it inside the event loop."""

    def __init__(self, contact: Contact, name: str) -> None:
        self._contact, self._name = contact, name
        self._link = Link()
        self._loop = asyncio.get_running_loop()
        self._may_send = asyncio.Event()
        self._failure: asyncio.Future[None] = self._loop.create_future()

    def send(self, message: object) -> None:
        """Send a message to the driver. Any thread may call this."""
        self._link.put(message)
        self._loop.call_soon_threadsafe(self._may_send.set)

    def fail(self, error: BaseException) -> None:
        """Have `serve` raise an error that names this one. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._failure.set_exception, RuntimeError(repr(error)))

    async def serve(self, security: Any, greeting: Callable[[], object], on_message: Callable[[Any], None]) -> None:
        """Returns when the connection is lost."""
        from distributed import Client, Event

        subscribed = asyncio.Event()

        def on_event(event: tuple[float, Any]) -> None:
            subscribed.set()
            try:
                for message in self._link.receive(event[1]):
                    on_message(message)
            except BaseException as error:  # dask would only log it
                self.fail(error)
            if self._link.has_frames():
                self._may_send.set()

        try:
            client = await Client(self._contact.url, security=security, asynchronous=True, set_as_default=False)
        except OSError as error:
            raise UnreachableError(str(error.__cause__ or error)) from None
        with suppress(OSError):
            client.subscribe_topic(self._name, on_event)
            # dask does not confirm a subscription, and drops what is published before it.
            while not subscribed.is_set():
                await client.log_event(self._name, [])
                await _wait(subscribed, ECHO_SECONDS)
            await client.log_event(JOINING, (client.id, self._name))
            self._link.put(greeting())
            # Nobody sets this event, but waiting for it fails as soon as the scheduler has gone.
            await asyncio.gather(Event("slurmkit-never", client).wait(), self._keep_sending(client), self._failure)

    async def _keep_sending(self, client: Any) -> None:
        """What comes up during one message goes into the next. An empty one is a heartbeat."""
        while True:
            await client.log_event(TO_DRIVER, (self._name, self._link.take()))
            while not self._link.has_frames():
                self._may_send.clear()
                if not await _wait(self._may_send, self._contact.silence_seconds / HEARTBEATS_IN_A_SILENCE):
                    break


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
