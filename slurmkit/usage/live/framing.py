"""Messages from probes. srun mixes the lines of its tasks and cuts long ones, and a login may print a banner."""

from __future__ import annotations

import re

from slurmkit.escaping import printable

PIECE = 700  # srun keeps a line whole up to 1,024 bytes
_LINE = re.compile(r"slurmkit-probe (\S+) ([+.])(.*)\|$")


def frame(node: str, message: str) -> bytes:
    """`message` is ASCII on one line."""
    starts = range(0, len(message), PIECE)
    lines = (f"slurmkit-probe {node} {'.' if at == starts[-1] else '+'}{message[at : at + PIECE]}|\n" for at in starts)
    return "".join(lines).encode()


class Unframer:
    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {}
        self._other: list[str] = []

    def feed(self, line: bytes) -> tuple[str, str] | None:
        """(node, message) if this line completes one."""
        text = line.decode(errors="replace").strip()
        if not (found := _LINE.search(text)):
            # srun's last words are that a task exited, which must not crowd out the task's reason.
            if text and not (self._other and "Exited with exit code" in text):
                self._other = [*self._other, printable(text)[:200]][-2:]
            return None
        self._pieces.setdefault(found[1], []).append(found[3])
        return (found[1], "".join(self._pieces.pop(found[1]))) if found[2] == "." else None

    def complaint(self) -> str:
        """The last lines that were no part of a message."""
        return "; ".join(self._other)
