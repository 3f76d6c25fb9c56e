"""Slurm's commands, run in threads: a slow controller must not hold up tasks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from slurmkit.pool.wire.channel import start_thread

POLL_RANGE_SECONDS = (2.0, 30.0)
LONGEST_TICK_SECONDS = 1.0


class AwakeClock:
    """A clock that stands still while the driver is suspended, provided that it is ticked often."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_tick = time.monotonic()

    def tick(self) -> None:
        now = time.monotonic()
        self.seconds += min(now - self._last_tick, LONGEST_TICK_SECONDS)
        self._last_tick = now


class BackgroundCommand:
    """One kind of command, of which one runs at a time."""

    def __init__(self) -> None:
        self.future: Future[Any] | None = None
        self.due = 0.0

    def is_due(self) -> bool:
        return not self.future and time.monotonic() >= self.due

    def start(self, command: Callable[[], object]) -> None:
        future = self.future = Future()
        start_thread("slurm", lambda: future.set_result(command()), future.set_exception)

    def collect(self) -> Future[Any] | None:
        if not (self.future and self.future.done()):
            return None
        done, self.future = self.future, None
        return done


class Poll(BackgroundCommand):
    """A question that is asked less and less often."""

    def __init__(self) -> None:
        super().__init__()
        self._pause_seconds = POLL_RANGE_SECONDS[0]

    def hurry(self) -> None:
        """Start again from the shortest pause, as something has changed."""
        now, self._pause_seconds = time.monotonic(), POLL_RANGE_SECONDS[0]
        self.due = min(max(self.due, now + self._pause_seconds / 2), now + self._pause_seconds)

    def start(self, command: Callable[[], object]) -> None:
        self.due = math.inf
        super().start(command)

    def collect(self) -> Future[Any] | None:
        if done := super().collect():
            self.due = time.monotonic() + self._pause_seconds
            self._pause_seconds = min(self._pause_seconds * 2, POLL_RANGE_SECONDS[1])
        return done
