"""Running a file's commands on a pool, with the journal kept up to date."""

from __future__ import annotations

import functools
import logging
import os
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from slurmkit.context import BATCH, here
from slurmkit.errors import BadValueError, SlurmkitError
from slurmkit.escaping import printable
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.errors import TaskTimeoutError, WorkerStartError
from slurmkit.pool.executor import Executor
from slurmkit.pool.placements.signal_relay import SignalRelay
from slurmkit.pool.run.commands import Ending, Log, ShellCommand, parse_commands, run_line
from slurmkit.pool.run.journal import Journal, parse_journal, still_to_run
from slurmkit.pool.signals import WARNING_SIGNALS
from slurmkit.pool.summary import Summary
from slurmkit.slurm.signals import reaches_every_process
from slurmkit.textfile import read_bytes

logger = logging.getLogger("slurmkit")


@dataclass
class FailedCommand:
    line: int
    command: str
    status: int | None  # None if it timed out or lost its worker
    cause: str


@dataclass
class RunReport:
    """This record is `slurmkit run --json`."""

    lines: int
    skipped: int = 0
    succeeded: int = 0
    not_run: int = 0
    failures: list[FailedCommand] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)


@dataclass(frozen=True)
class RunSettings:
    """The options of `slurmkit run` that are not the pool's."""

    journal: str | None = None
    resume: bool = False
    logs: str | None = None
    tag: bool = False
    halt_after: int | None = None
    dry_run: bool = False


def _journal_path(file: str, settings: RunSettings) -> Path | None:
    if not settings.journal and (file == "-" or not Path(file).is_file() or file.startswith("/dev/std")):
        if settings.resume:
            raise BadValueError("--resume needs --journal when the commands come from a pipe")
        return None
    return Path(settings.journal or f"{file}.journal")


def _open_journal(path: Path, settings: RunSettings) -> Journal | None:
    try:
        return Journal(path, settings.resume)
    except OSError as error:
        problem = f"cannot keep a journal in {printable(str(path))}: {error.strerror}; name another with --journal"
    if settings.journal or settings.resume:
        raise BadValueError(problem)
    logger.warning(problem)
    return None


def _read_journal(path: Path) -> Counter[str]:
    """For a dry run, which changes nothing."""
    return parse_journal(read_bytes(path), printable(str(path))) if path.exists() else Counter()


def pass_on_warning_signals() -> None:
    """When this process is the one that Slurm warns. HUP is left alone, as it also says that the terminal has gone."""
    relay = SignalRelay(number for number in WARNING_SIGNALS if number.name != "SIGHUP")
    if here().context == BATCH or not reaches_every_process(os.environ):
        relay.forward_to(lambda: [child.pid for child in psutil.Process().children()])  # workers, or their sruns


class _CommandPool(Executor):
    """It stops once the commands' output cannot be written."""

    def __init__(self, settings: RunSettings, **options: Any) -> None:
        super().__init__(**options)
        dispatcher = self._dispatcher
        if settings.tag:
            dispatcher.tag_of = lambda call: b"%d: " % call.args[0].number
        # The lines of one batch can be neither cancelled nor told apart.
        if settings.halt_after or settings.tag:
            dispatcher.sender.largest_batch = 1
        dispatcher.display.on_write_error = lambda error: dispatcher.abort()

    def write_error(self) -> OSError | None:
        """The first with which some of the commands' output was lost."""
        return self._dispatcher.display.write_error


def _make_log_folder(name: str) -> Path:
    try:
        os.makedirs(name, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        raise BadValueError(f"--logs: cannot write in {printable(name)}: {error.strerror}; name another") from None
    return Path(name).absolute()


class Runner:
    """`file` may be - for standard input. Close it to release the journal."""

    def __init__(self, file: str, settings: RunSettings) -> None:
        data = sys.stdin.buffer.read() if file == "-" else read_bytes(Path(file))
        commands = parse_commands(data, printable(file))
        self._settings = settings
        self._logs = _make_log_folder(settings.logs) if settings.logs is not None and not settings.dry_run else None
        path = _journal_path(file, settings)
        self.journal = _open_journal(path, settings) if path and not settings.dry_run else None
        succeeded = (
            self.journal.succeeded if self.journal else _read_journal(path) if path and settings.resume else None
        )
        self.left = still_to_run(commands, succeeded) if succeeded else commands
        self.report = RunReport(lines=len(commands), skipped=len(commands) - len(self.left), not_run=len(self.left))
        self._pool_error: WorkerStartError | None = None
        self._futures: list[Future[Ending]] = []  # to cancel at a halt
        self._submitting = threading.RLock()
        self._timeout_seconds: float | None = None

    def log_of(self, line: int) -> Path | None:
        return self._logs and self._logs / f"{line}.log"

    @property
    def has_halted(self) -> bool:
        return bool(self._settings.halt_after and len(self.report.failures) >= self._settings.halt_after)

    def run(self, **pool_options: Any) -> None:
        if not self.left:
            return
        self._timeout_seconds = pool_options.get("task_timeout")
        with _CommandPool(self._settings, **pool_options) as pool:
            try:
                self._submit_all(pool)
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

    def _submit_all(self, pool: _CommandPool) -> None:
        for command in self.left:
            with self._submitting:
                if self.has_halted:
                    return
                log = self.log_of(command.number)
                future = pool.submit(run_line, command, Log(str(log), appends=self._settings.resume) if log else None)
                if self._settings.halt_after:
                    self._futures.append(future)
                future.add_done_callback(functools.partial(self._on_done, pool, command))

    def _halt(self) -> None:
        with self._submitting:
            while self._futures:
                self._futures.pop().cancel()

    def _on_done(self, pool: _CommandPool, command: ShellCommand, future: Future[Ending]) -> None:
        """Called as each command ends, so that the journal is up to date whenever the run is stopped."""
        if future.cancelled() or isinstance(error := future.exception(), CancelledError):
            return
        if isinstance(error, WorkerStartError):
            self._pool_error = error
            return
        if pool.write_error():  # the output that was lost may be this command's
            return
        if isinstance(error, TaskTimeoutError):
            ending = Ending(None, error.host, self._timeout_seconds)
        else:
            ending = Ending(None) if error else future.result()
        self.report.not_run -= 1
        if ending.status == 0:
            self.report.succeeded += 1
        else:
            cause = str(error) if error else describe_exit(ending.status)
            self.report.failures.append(FailedCommand(command.number, command.text, ending.status, cause))
            if self.has_halted:
                self._halt()
        self._record(command, ending)

    def _record(self, command: ShellCommand, ending: Ending) -> None:
        try:
            if self.journal:
                self.journal.add(command, ending)
        except OSError as why:
            logger.warning(f"cannot write the journal, so --resume would run further lines again: {why.strerror}")
            self.close()
            self.journal = None

    def close(self) -> None:
        if self.journal:
            self.journal.close()
