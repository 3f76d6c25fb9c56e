"""The driver's terminal: what tasks print and log, and their progress."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TextIO

from slurmkit.pool.wire import log_records
from slurmkit.pool.wire.messages import Reply
from slurmkit.progress import NotebookBar, ProgressBar, is_in_notebook

FIRST_LINE_SECONDS, LONGEST_PAUSE_SECONDS = 30.0, 600.0  # between lines of progress, which come ever more seldom

logger = logging.getLogger("slurmkit")


def _write(stream: TextIO, lines: bytes) -> None:
    if hasattr(stream, "buffer"):
        stream.flush()
        stream.buffer.write(lines)
    else:  # a notebook, or a StringIO
        stream.write(lines.decode(errors="replace"))
    stream.flush()


def tagged(reply: Reply, tag: bytes) -> Reply:
    """Return the reply with `tag` before each line that it printed."""
    stdout, stderr = (
        lines and tag + lines[:-1].replace(b"\n", b"\n" + tag) + lines[-1:] for lines in (reply.stdout, reply.stderr)
    )
    return reply._replace(stdout=stdout, stderr=stderr)


def has_output(reply: Reply) -> bool:
    return bool(reply.stdout or reply.stderr or reply.records or reply.killed)


def _warn_of_loss(error: OSError) -> None:
    if not isinstance(error, BrokenPipeError):  # whoever closed it wants no more
        logger.warning(f"what tasks print is being lost, as it cannot be written: {error.strerror}")


class Counts(NamedTuple):
    done: int
    failed: int
    left: int

    def __str__(self) -> str:
        failed = f"{self.failed} failed, " if self.failed else ""
        return f"{self.done} done, {failed}{self.left} left"


def _remark(text: str) -> None:
    with suppress(OSError, ValueError):
        _write(sys.stderr, f"slurmkit: {text}\n".encode())


class Display:
    """`on_write_error` is told of the first error with which some output was lost.

    `progress` is a bar in a terminal or a notebook, and a line now and then elsewhere.
    """

    def __init__(self, progress: bool, on_write_error: Callable[[OSError], None] | None) -> None:
        self.shows_progress = progress and sys.stderr is not None
        self._bar: ProgressBar | NotebookBar | None = None
        if self.shows_progress:
            self._bar = NotebookBar() if is_in_notebook() else ProgressBar() if sys.stderr.isatty() else None
        self.recount: Callable[[Counts], Counts] = lambda counts: counts  # for one who knows more than the pool
        self._pause_seconds, self._last_line = FIRST_LINE_SECONDS, time.monotonic()
        self.write_error: OSError | None = None
        self._on_write_error = on_write_error or _warn_of_loss

    def relay(self, reply: Reply) -> None:
        if has_output(reply):
            self.hide()
        for stream, lines in ((sys.stdout, reply.stdout), (sys.stderr, reply.stderr)):
            try:
                if lines and stream is not None:
                    _write(stream, lines)
            except ValueError:
                pass  # the driver has closed it
            except OSError as error:
                if not self.write_error:
                    self.write_error = error
                    self._on_write_error(error)
        for record in reply.records:
            with suppress(Exception):  # a user's handler or filter must not break the pool
                log_records.handle(record)
        if reply.killed:
            logger.warning(
                f"the worker's process {reply.killed.pid} was killed, as it had not ended {reply.killed.seconds:g} s "
                "after its last task. An exit handler or a thread of a task's was still running, and what it had yet "
                "to write is lost. Do such work in a task"
            )

    def show(self, counts: Counts, workers: int) -> None:
        is_idle, counts, now = not counts.left, self.recount(counts), time.monotonic()
        notes = [] if is_idle else ["1 worker" if workers == 1 else f"{workers} workers"]
        if is_idle and not (isinstance(self._bar, NotebookBar) and any(counts)):
            self.hide()
        elif self._bar:
            notes += [f"{counts.failed} failed"] if counts.failed else []
            self._bar.show(counts.done + counts.failed, sum(counts), ", ".join(notes))
        elif now >= self._last_line + self._pause_seconds:
            self._pause_seconds, self._last_line = min(2 * self._pause_seconds, LONGEST_PAUSE_SECONDS), now
            _remark(f"at {time.strftime('%H:%M:%S')}, {counts}, {notes[0]}")

    def tell_of_rest(self, counts: Counts) -> None:
        """Say how far a pool had got that was cut short."""
        if counts.left:
            _remark(f"stopped with {self.recount(counts)}")

    def hide(self) -> None:
        if self._bar:
            self._bar.hide()
