"""The driver's terminal: what tasks print, and the progress bar below it."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TextIO

from slurmkit.pool.messages import Reply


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
        self._bar = None
        if progress and sys.stderr and sys.stderr.isatty():
            from rich import progress as rich
            from rich.console import Console

            self._bar = rich.Progress(
                rich.BarColumn(),
                rich.MofNCompleteColumn(),
                rich.TimeRemainingColumn(),
                rich.TextColumn("{task.description}"),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,  # rich would move it to stderr
                redirect_stderr=False,
            )
            self._row = self._bar.add_task("")

    def relay(self, reply: Reply) -> None:
        if reply.stdout or reply.stderr:
            self.hide()
            _write(sys.stdout, reply.stdout)
            _write(sys.stderr, reply.stderr)

    def show(self, done: int, total: int, failed: int, workers: int) -> None:
        if done == total:
            self.hide()
        elif self._bar:
            note = f"{workers} worker{'s' * (workers != 1)}" + f", {failed} failed" * bool(failed)
            with suppress(OSError):
                self._bar.update(self._row, completed=done, total=total, description=note, refresh=True)
                self._bar.start()
                self._bar.console.show_cursor()  # it would stay hidden if the driver were killed

    def hide(self) -> None:
        if self._bar and self._bar.live.is_started:
            with suppress(OSError):
                self._bar.stop()
