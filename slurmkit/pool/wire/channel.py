"""Messages between a process and its child, over a socket pair that no other process can reach."""

from __future__ import annotations

import socket
import struct
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from slurmkit.pool.wire.frames import Assembler, to_frames

_HEADER = struct.Struct("!BQ")
_JOINED_BYTES = 1 << 16  # up to here, a copy costs less than a second system call


class Channel:
    """Any thread may send, and one may receive. Nothing is read ahead, so `socket` can be waited on."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever a user has given to setdefaulttimeout
        self.socket = connection
        self._assembler = Assembler()
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        frames = to_frames(message)
        with self._sending:
            for kind, data in frames:
                header = _HEADER.pack(kind, len(data))
                for part in (header + data,) if len(data) <= _JOINED_BYTES else (header, data):
                    self.socket.sendall(part)

    def receive(self) -> Any:
        """Raises EOFError if the other end has closed."""
        while True:
            kind, size = _HEADER.unpack(self._read(_HEADER.size))
            if messages := self._assembler.add(kind, self._read(size)):
                return messages[0]

    def _read(self, size: int) -> bytes:
        data = self.socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:  # a signal came
            if not (more := self.socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data

    def close(self) -> None:
        self.socket.close()


def take_one(queue: SimpleQueue[Any], seconds: float) -> Any:
    """Raises Empty. In early Python 3.9, a short timeout can last for ever unless the queue was just found empty."""
    try:
        return queue.get_nowait()
    except Empty:
        return queue.get(timeout=max(seconds, 0))


def take_all(queue: SimpleQueue[Any]) -> list[Any]:
    """Wait for one item, and take the rest that are there too."""
    first = queue.get()
    return [first, *(queue.get() for _ in range(queue.qsize()))]


def start_thread(name: str, target: Callable[[], object], on_error: Callable[[BaseException], object]) -> None:
    """A thread that ended without a word would leave tasks waiting for ever."""

    def run() -> None:
        try:
            target()
        except BaseException as error:
            on_error(error)

    threading.Thread(target=run, name=f"slurmkit-{name}", daemon=True).start()
