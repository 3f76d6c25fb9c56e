"""The driver's terminal: what tasks print and log, and the progress bar below it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from slurmkit.pool.wire import log_records
from slurmkit.pool.wire.messages import Reply
from slurmkit.progress import ProgressBar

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


class Display:
    """`on_write_error` is told of the first error with which some output was lost."""

    def __init__(self, progress: bool, on_write_error: Callable[[OSError], None] | None) -> None:
        self._bar = ProgressBar() if progress and sys.stderr and sys.stderr.isatty() else None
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

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def show(self, done: int, total: int, failed: int, workers: int) -> None:
        if done == total:
            self.hide()
        elif self._bar:
            note = "1 worker" if workers == 1 else f"{workers} workers"
            self._bar.show(done, total, f"{note}, {failed} failed" if failed else note)

    def hide(self) -> None:
        if self._bar:
            self._bar.hide()
