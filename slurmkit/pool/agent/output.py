"""What a worker prints, cut into whole lines."""

from __future__ import annotations

LONGEST_LINE_BYTES = 8 << 20


class OutputBuffer:
    """One of a worker's output streams."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._ends_a_line = True
        self.ready_bytes = 0

    def add(self, data: bytes) -> None:
        start = max(len(self._held) - 1, 0)
        self._held += data
        # A progress bar ends its lines with CR. One that came last may be half of a CRLF.
        end = max(self._held.rfind(b"\n", start), self._held.rfind(b"\r", start, -1))
        self.ready_bytes = max(self.ready_bytes, end + 1)
        if len(self._held) - self.ready_bytes > LONGEST_LINE_BYTES:
            self.ready_bytes = len(self._held)

    def take(self, finished: bool) -> bytes:
        if finished and not (self._held.endswith(b"\n") if self._held else self._ends_a_line):
            self.add(b"\n")
        lines = bytes(self._held[: self.ready_bytes])
        del self._held[: self.ready_bytes]
        self.ready_bytes = 0
        if lines:
            self._ends_a_line = lines.endswith(b"\n")
        return lines
