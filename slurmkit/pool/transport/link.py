"""The messages between the driver and one agent. dask holds only a few megabytes of them at a time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from slurmkit.pool.wire.frames import RECEIPT, Assembler, Frame, number_frame, to_frames

WINDOW_BYTES = 4 << 20


class Link:
    """One end. Any thread may call `put`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsent: deque[Frame] = deque()
        self._unconfirmed_bytes = 0  # that we have sent
        self._received_bytes = 0  # since our last receipt
        self._assembler = Assembler()

    def put(self, message: object) -> None:
        frames = to_frames(message)
        with self._lock:
            self._unsent += frames

    def _owes_receipt(self) -> bool:
        return self._received_bytes >= WINDOW_BYTES // 4

    def has_frames(self) -> bool:
        return self._owes_receipt() or (bool(self._unsent) and self._unconfirmed_bytes < WINDOW_BYTES)

    def take(self) -> list[Frame]:
        """The frames that may be sent now."""
        frames = []
        with self._lock:
            if self._owes_receipt():
                frames.append(number_frame(RECEIPT, self._received_bytes))
                self._received_bytes = 0
            while self._unsent and self._unconfirmed_bytes < WINDOW_BYTES:
                kind, data = self._unsent.popleft()
                self._unconfirmed_bytes += len(data)
                frames.append((kind, bytes(data)))
        return frames

    def receive(self, frames: Iterable[Frame]) -> list[Any]:
        """Returns the messages that are now whole."""
        messages = []
        with self._lock:
            for kind, data in frames:
                if kind == RECEIPT:
                    self._unconfirmed_bytes -= int(data)
                else:
                    self._received_bytes += len(data)
                    messages += self._assembler.add(kind, data)
        return messages
