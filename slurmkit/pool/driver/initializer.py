"""The function that each worker's process runs before its first task, and what it means when that fails."""

from __future__ import annotations

import functools

from slurmkit.escaping import printable
from slurmkit.pool.driver.contents import Block
from slurmkit.pool.driver.packer import Packer
from slurmkit.pool.driver.tasks import last_line, remote_traceback, unpicklable
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.wire.blocks import TaskPickle


class Initializer:
    """It is pickled at once, so that a worker that comes late gets the same as the first."""

    def __init__(self, options: Options, packer: Packer) -> None:
        self._retries, self._deaths = options.retries, 0
        self.blocks: list[Block] = []
        self.pickled: TaskPickle | None = None
        if options.initializer is not None:
            try:
                self.pickled = packer.dump(functools.partial(options.initializer, *options.initargs), self.blocks)
            except Exception as why:
                raise unpicklable(why, "initializer or initargs") from why

    def error(self, place: str, traceback: str) -> WorkerStartError:
        error = WorkerStartError(f"on {place}, the initializer failed with {printable(last_line(traceback))}")
        error.__cause__ = remote_traceback(traceback)
        return error

    def on_success(self) -> None:
        self._deaths = 0

    def on_death(self, cause: str) -> None:
        """A process may be killed at any moment, so only a series of deaths breaks the pool."""
        self._deaths += 1
        if self._deaths > self._retries:
            raise WorkerStartError(f"workers die in the initializer: {cause}")
