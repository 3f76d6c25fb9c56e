"""Waiting for agents to end their workers, before Slurm kills them with whatever they have not yet written."""

from __future__ import annotations

import time
from collections.abc import Set
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from slurmkit.pool.agent.process import EXIT_SECONDS
from slurmkit.pool.wire.channel import take_one
from slurmkit.pool.wire.messages import Closed, Reply

CLOSING_SECONDS = EXIT_SECONDS + 1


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
        """From any thread. None says that the agent has gone."""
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
