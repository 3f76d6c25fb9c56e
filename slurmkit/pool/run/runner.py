"""Running a file's commands on a pool, with the journal kept up to date."""

from __future__ import annotations

import functools
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from slurmkit.context import NONE, here
from slurmkit.context.thread_variables import requested_runtimes
from slurmkit.errors import UNFINISHED, BadValueError, RequeueError, SlurmkitError
from slurmkit.escaping import printable
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.driver.display import Counts
from slurmkit.pool.driver.pool import Pool
from slurmkit.pool.errors import TaskTimeoutError, WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements.signal_relay import SignalRelay
from slurmkit.pool.requeue.rules import Tally
from slurmkit.pool.run.array_task import array_task, array_variables, task_suffix
from slurmkit.pool.run.commands import (
    CommandFailedError,
    CommandOutcome,
    Log,
    ShellCommand,
    parse_commands,
    run_command,
)
from slurmkit.pool.run.journal import Journal, JournalPlace, still_to_run
from slurmkit.pool.run.kept_output import KeptOutput
from slurmkit.pool.run.privacy import Readers
from slurmkit.pool.run.status import JournalStatus, read_status
from slurmkit.pool.signals import WARNING_SIGNALS
from slurmkit.pool.summary import Summary
from slurmkit.textfile import read_bytes

if TYPE_CHECKING:
    from slurmkit.pool.requeue.requeuer import Requeuer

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
    unfinished: list[int] = field(default_factory=list)  # lines that exited with 75
    failures: list[FailedCommand] = field(default_factory=list)
    left_running: list[int] = field(default_factory=list)  # lines that succeeded before their background commands ended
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
    requeue: bool = False  # with `resume`
    retry_failed: bool = False


def _is_a_file(name: str) -> bool:
    return name != "-" and Path(name).is_file() and not name.startswith(("/dev/std", "/dev/fd/"))


def _journal_place(file: str, settings: RunSettings, task: int | None) -> JournalPlace | None:
    if settings.journal:
        path = Path(settings.journal)
        return None if path.is_char_device() else JournalPlace(path, task, is_named=True)
    if _is_a_file(file):
        return JournalPlace(Path(f"{file}.journal"), task)
    if settings.resume:
        flag = "--requeue" if settings.requeue else "--resume"
        raise BadValueError(f"{flag} needs --journal when the commands come from a pipe")
    return None


def _read_commands(file: str) -> list[ShellCommand]:
    return parse_commands(sys.stdin.buffer.read() if file == "-" else read_bytes(Path(file)), printable(file))


def status_of(file: str, journal: str | None) -> list[JournalStatus]:
    return read_status(_journal_place(file, RunSettings(journal), array_task(os.environ)), _read_commands(file))


def _start_requeuer(place: JournalPlace | None) -> Requeuer | None:
    if not place:
        raise BadValueError("--requeue needs a journal to go on from; give --journal the name of a file")
    from slurmkit.pool.requeue.requeuer import start_requeuer  # which is slow to import

    return start_requeuer(str(place.path.absolute()), "--requeue", "line")


@contextmanager
def _journal_errors(place: JournalPlace) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = printable(str(place.path))
        raise BadValueError(f"cannot keep a journal in {name}: {error.strerror}; name another with --journal") from None


def _open_journal(
    place: JournalPlace, settings: RunSettings, readers: Readers, commands: list[ShellCommand]
) -> Journal | None:
    """A run can do without one, unless an old one would be left to say that its lines are done."""
    try:
        with _journal_errors(place):
            return Journal(place, readers, commands)
    except BadValueError as error:
        if settings.journal or settings.resume or os.path.exists(place.path):
            raise
        logger.warning(str(error))
        return None


def pass_on_warning_signals() -> None:
    """Pass warning signals on, for a run outside a job.

    HUP is left alone, as it also says that the terminal has gone.
    """
    relay = SignalRelay(number for number in WARNING_SIGNALS if number.name != "SIGHUP")
    if here().context == NONE:  # in a job, the pool passes them on
        relay.forward_to(lambda: [child.pid for child in psutil.Process().children()])


def _make_log_folder(name: str) -> Path:
    try:
        os.makedirs(name, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        raise BadValueError(f"--logs: cannot write in {printable(name)}: {error.strerror}; name another") from None
    return Path(name).absolute()


class Runner:
    """`file` may be - for standard input. Close it to release the journal.

    When it resumes in a job, making it prints the output that a requeue has lost.
    """

    def __init__(self, file: str, settings: RunSettings) -> None:
        try:
            os.getcwd()
        except FileNotFoundError:
            raise BadValueError("the working directory has been deleted; cd to one that exists") from None
        commands = _read_commands(file)
        self._settings, self._is_from_a_file = settings, _is_a_file(file)
        self.readers = Readers.of(Path(file)) if self._is_from_a_file else Readers()
        self._logs = _make_log_folder(settings.logs) if settings.logs is not None and not settings.dry_run else None
        self._task = array_task(os.environ)
        self.journal: Journal | None = None
        self._output: KeptOutput | None = None
        self.left = commands
        place = _journal_place(file, settings, self._task)
        # First, as it puts back the job's whole output, which leaves nothing of that to print again.
        self._requeuer = _start_requeuer(place) if settings.requeue and not settings.dry_run else None
        with ExitStack() as undo:
            if place and settings.dry_run and settings.resume:
                with _journal_errors(place):
                    self.left = still_to_run(commands, place.read(commands))
            elif place and not settings.dry_run and (journal := _open_journal(place, settings, self.readers, commands)):
                self.journal = undo.enter_context(closing(journal))
                if "SLURM_JOB_ID" in os.environ:
                    self._output = undo.enter_context(closing(KeptOutput(place.output_path, os.environ)))
                if settings.resume:
                    self._resume(journal, commands)
            self._undo = undo.pop_all()
        self.report = RunReport(lines=len(commands), skipped=len(commands) - len(self.left), not_run=len(self.left))
        self._pool_error: WorkerStartError | None = None
        self._write_error: OSError | None = None  # the first with which some of the commands' output was lost
        self._stop: Callable[[], None]
        self._futures: list[Future[CommandOutcome]] = []  # to cancel at a halt
        self._submitting = threading.RLock()

    def _resume(self, journal: Journal, commands: list[ShellCommand]) -> None:
        with _journal_errors(journal.place):
            journal.resume()
            if self._output and not self._output.can_restore():
                journal.start_afresh()
                logger.warning(
                    "every line runs again, as their output is lost and was too large to keep; "
                    "give --logs, or append to the output, as with sbatch --open-mode=append"
                )
        try:
            if self._output and self._output.restore() and journal.has_other_successes():
                logger.warning("the output that was printed again includes that of lines which the file no longer has")
        except OSError as error:
            raise SlurmkitError(
                f"cannot restore the output of the lines that have succeeded: {error.strerror}; "
                "make room for the output and the journal, and give --resume again"
            ) from None
        self.left = still_to_run(commands, journal.succeeded)

    def _forget_earlier_run(self, journal: Journal) -> None:
        """A line that starts again may destroy what it made before."""
        with _journal_errors(journal.place):
            kept = journal.start_afresh()
        if kept:
            logger.warning(
                f"without --resume every line runs again. The earlier journal is kept as {kept}; "
                f"to go on from it instead, stop this run and give --resume --journal {kept}"
            )

    def may_show_commands(self) -> bool:
        """Tell whether stderr may show the commands.

        A pipe may lead to any file, as it does under srun or before tee.
        """
        stderr = Path("/dev/fd/2")
        if stderr.is_fifo() or stderr.is_socket():
            return self.readers.others or not (self._is_from_a_file or "SLURM_JOB_ID" in os.environ)
        return self.readers.cover(stderr)

    def log_of(self, line: int) -> Path | None:
        return self._logs and self._logs / f"{line}{task_suffix(self._settings.logs or '', self._task)}.log"

    @property
    def has_halted(self) -> bool:
        return bool(self._settings.halt_after and len(self.report.failures) >= self._settings.halt_after)

    def run(self, where: str, options: Options, progress: bool) -> None:
        if not self.left:
            return
        recording = self._output.recording() if self._output else nullcontext()
        is_in_step = bool(self._settings.halt_after)  # so that a line is cancelled before it would start
        with recording, Pool(where, options, progress, self._on_write_error, is_in_step) as pool:
            self._stop, pool.display.recount = pool.abort, lambda _: self.counts()
            views = self._views_of(pool)
            if self._requeuer:
                self._requeuer.add(pool, self._tally, self._sync)
            if self.journal and not self._settings.resume:  # only now, so that a bad option costs no journal
                self._forget_earlier_run(self.journal)
            try:
                self._submit_all(views)
            except RuntimeError:
                if not self._write_error:
                    raise
        if error := self._write_error:
            fix = "; --resume runs the lines that are left" if self.journal else ""
            raise SlurmkitError(f"stopped, as the commands' output cannot be written: {error.strerror}{fix}")
        if self._pool_error:
            raise self._pool_error
        pool.check_requeue()
        if self._requeuer and (self.report.unfinished or self.report.not_run) and not self.has_halted:
            self._sync()
            self._requeuer.requeue_now()
        self.report.failures.sort(key=lambda failure: failure.line)
        self.report.unfinished.sort()
        self.report.left_running.sort()
        self.report.summary = pool.summary()
        self.report.summary.failed = len(self.report.failures)
        self.report.summary.peak_bytes = dict(zip(["lines"], self.report.summary.peak_bytes.values()))

    @property
    def is_being_requeued(self) -> bool:
        return bool(self._requeuer and self._requeuer.is_leaving)

    def counts(self) -> Counts:
        report = self.report
        return Counts(report.skipped + report.succeeded, len(report.failures), report.not_run + len(report.unfinished))

    def _tally(self) -> Tally:
        """Count the lines as the journal has them. Those that failed are left."""
        report = self.report
        done = report.skipped + report.succeeded - len(report.left_running)
        return Tally(done, report.skipped, report.lines - done, len(report.unfinished))

    def _sync(self) -> None:
        if not (journal := self.journal):
            raise SlurmkitError("the journal could not be written; make room for it, and submit the job again")
        journal.sync()

    def _views_of(self, pool: Pool) -> list[Pool]:
        """Return for each line the pool with its options. Raises BadValueError for a size that no node could hold."""
        whole = (
            pool.with_options(retry_on=(CommandFailedError, TaskTimeoutError)) if self._settings.retry_failed else pool
        )
        views, sized = [], functools.cache(whole.with_options)
        for command in self.left:
            try:
                views.append(sized(**command.options) if command.options else whole)
            except BadValueError as error:
                raise BadValueError(f"line {command.number}: {error}") from None
        return views

    def _submit_all(self, views: list[Pool]) -> None:
        variables, is_secret = array_variables(os.environ), not self.may_show_commands()
        runtimes = requested_runtimes(os.environ)  # a worker on another node starts without their variables
        for command, pool in zip(self.left, views):
            with self._submitting:
                if self.has_halted:
                    return
                path = self.log_of(command.number)
                log = Log(str(path), self._settings.resume, self.readers) if path else None
                tag = b"%d: " % command.number if self._settings.tag else b""
                on_done = functools.partial(self._on_done, command)
                arguments = command.command, log, variables, is_secret, self._settings.retry_failed, runtimes
                future = pool.submit(run_command, arguments, {}, tag=tag, on_done=on_done)
                if self._settings.halt_after:
                    self._futures.append(future)

    def _on_write_error(self, error: OSError) -> None:
        self._write_error = error
        self._stop()

    def _halt(self) -> None:
        if self._requeuer:
            self._requeuer.turn_off()
        with self._submitting:
            while self._futures:
                self._futures.pop().cancel()

    def _on_done(self, command: ShellCommand, future: Future[CommandOutcome]) -> None:
        """Record each command as it ends, so that the journal is up to date whenever the run is stopped."""
        if future.cancelled() or isinstance(error := future.exception(), (CancelledError, RequeueError)):
            return
        if isinstance(error, WorkerStartError):
            self._pool_error = error
            return
        if self._write_error:  # the output that was lost may be this command's
            return
        if isinstance(error, TaskTimeoutError):
            ending = CommandOutcome(None, error.host, error.seconds)
        elif isinstance(error, CommandFailedError):
            ending, error = error.args[0], None
        else:
            ending = CommandOutcome(None) if error else future.result()
        if ending.status not in (0, UNFINISHED) and self._requeuer and self._requeuer.on_failure():
            return  # the warning may be what ended it
        self.report.not_run -= 1
        if ending.status == UNFINISHED:
            self.report.unfinished.append(command.number)
        elif ending.status == 0:
            self.report.succeeded += 1
            if ending.left_work_running:
                self._note_left_running(command)
                ending = ending._replace(status=None)
        else:
            cause = str(error) if error else describe_exit(ending.status)
            self.report.failures.append(FailedCommand(command.number, command.text, ending.status, cause))
            if self.has_halted:
                self._halt()
        self._record(command, ending)

    def _note_left_running(self, command: ShellCommand) -> None:
        self.report.left_running.append(command.number)
        if len(self.report.left_running) == 1:
            logger.warning(
                f"line {command.number} has left a command running in the background, which may never finish. Such a "
                "line is not recorded as done. End it with `wait` to let the command finish, `kill $!` to stop it, or "
                "`disown` to leave it running"
            )

    def _record(self, command: ShellCommand, ending: CommandOutcome) -> None:
        try:
            if self.journal:
                if self._output:
                    self._output.sync()  # no row may outlast the copy of what its line printed
                self.journal.add(command, ending)
        except OSError as why:
            logger.warning(f"cannot write the journal, so --resume would run further lines again: {why.strerror}")
            self.journal = None

    def close(self) -> None:
        self._undo.close()
