"""Running a file's commands on a pool, with the journal kept up to date."""

from __future__ import annotations

import functools
import logging
import os
import sys
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from slurmkit.context import BATCH, here
from slurmkit.errors import BadValueError, SlurmkitError
from slurmkit.escaping import printable
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.agent.signals import WARNING_SIGNALS
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.executor import Executor
from slurmkit.pool.placements.signal_relay import SignalRelay
from slurmkit.pool.run.commands import ShellCommand, parse_commands, run_command
from slurmkit.pool.run.journal import Journal, still_to_run
from slurmkit.pool.summary import Summary
from slurmkit.slurm.signals import reaches_every_process
from slurmkit.textfile import read_bytes

logger = logging.getLogger("slurmkit")


@dataclass
class FailedCommand:
    line: int
    command: str
    status: int | None  # None if it lost its worker
    cause: str


@dataclass
class RunReport:
    """This record is `slurmkit run --json`."""

    lines: int
    skipped: int = 0
    succeeded: int = 0
    failures: list[FailedCommand] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)


def _open_journal(file: str, chosen: str | None, resume: bool) -> Journal | None:
    if not chosen and (file == "-" or not Path(file).is_file() or file.startswith("/dev/std")):
        if resume:
            raise BadValueError("--resume needs --journal when the commands come from a pipe")
        return None
    path = chosen or f"{file}.journal"
    try:
        return Journal(Path(path), resume)
    except OSError as error:
        problem = f"cannot keep a journal in {printable(path)}: {error.strerror}; name another with --journal"
    if chosen or resume:
        raise BadValueError(problem)
    logger.warning(problem)
    return None


def pass_on_warning_signals() -> None:
    """When this process is the one that Slurm warns. HUP is left alone, as it also says that the terminal has gone."""
    relay = SignalRelay(number for number in WARNING_SIGNALS if number.name != "SIGHUP")
    if here().context == BATCH or not reaches_every_process(os.environ):
        relay.forward_to(lambda: [child.pid for child in psutil.Process().children()])  # workers, or their sruns


class _CommandPool(Executor):
    """It stops once the commands' output cannot be written."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        dispatcher = self._dispatcher
        dispatcher.display.on_write_error = lambda error: dispatcher.abort()

    def write_error(self) -> OSError | None:
        """The first with which some of the commands' output was lost."""
        return self._dispatcher.display.write_error


class Runner:
    """`file` may be - for standard input. Close it to release the journal."""

    def __init__(self, file: str, journal: str | None, resume: bool) -> None:
        data = sys.stdin.buffer.read() if file == "-" else read_bytes(Path(file))
        commands = parse_commands(data, printable(file))
        self.journal = _open_journal(file, journal, resume)
        self._left = still_to_run(commands, self.journal.succeeded) if self.journal else commands
        self.report = RunReport(lines=len(commands), skipped=len(commands) - len(self._left))
        self._pool_error: WorkerStartError | None = None

    def run(self, **pool_options: Any) -> None:
        if not self._left:
            return
        with _CommandPool(**pool_options) as pool:
            try:
                for command in self._left:
                    on_done = functools.partial(self._on_done, pool, command)
                    pool.submit(run_command, command.command).add_done_callback(on_done)
            except RuntimeError:
                if not pool.write_error():
                    raise
        if error := pool.write_error():
            fix = "; --resume runs the lines that are left" if self.journal else ""
            raise SlurmkitError(f"stopped, as the commands' output cannot be written: {error.strerror}{fix}")
        if self._pool_error:
            raise self._pool_error
        self.report.failures.sort(key=lambda failure: failure.line)
        self.report.summary = pool.summary()
        self.report.summary.failed = len(self.report.failures)

    def _on_done(self, pool: _CommandPool, command: ShellCommand, future: Future[int]) -> None:
        """Called as each command ends, so that the journal is up to date whenever the run is stopped."""
        if future.cancelled() or isinstance(error := future.exception(), CancelledError):
            return
        if isinstance(error, WorkerStartError):
            self._pool_error = error
            return
        if pool.write_error():  # the output that was lost may be this command's
            return
        status = None if error else future.result()
        if status == 0:
            self.report.succeeded += 1
        else:
            cause = str(error) if status is None else describe_exit(status)
            self.report.failures.append(FailedCommand(command.number, command.text, status, cause))
        try:
            if self.journal:
                self.journal.add(command, status)
        except OSError as why:
            logger.warning(f"cannot write the journal, so --resume would run further lines again: {why.strerror}")
            self.close()
            self.journal = None

    def close(self) -> None:
        if self.journal:
            self.journal.close()
