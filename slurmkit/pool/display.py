"""The driver's terminal: what tasks print, and the progress bar below it."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TextIO

from slurmkit.pool.messages import Reply
from slurmkit.progress import ProgressBar


def _write(stream: TextIO | None, lines: bytes) -> None:
    if not lines or stream is None:
        return
    with suppress(OSError, ValueError):  # a closed pipe is no reason to fail a task
        if hasattr(stream, "buffer"):
            stream.flush()
            stream.buffer.write(lines)
        else:  # a notebook, or a StringIO
            stream.write(lines.decode(errors="replace"))
        stream.flush()


class Display:
    def __init__(self, progress: bool) -> None:
        self._bar = ProgressBar() if progress and sys.stderr and sys.stderr.isatty() else None

    def relay(self, reply: Reply) -> None:
        if reply.stdout or reply.stderr:
            self.hide()
            _write(sys.stdout, reply.stdout)
            _write(sys.stderr, reply.stderr)

    def show(self, done: int, total: int, failed: int, workers: int) -> None:
        if done == total:
            self.hide()
        elif self._bar:
            note = "1 worker" if workers == 1 else f"{workers} workers"
            self._bar.show(done, total, f"{note}, {failed} failed" if failed else note)

    def hide(self) -> None:
        if self._bar:
            self._bar.hide()
