"""A file of shell commands, one to a line."""

from __future__ import annotations

import codecs
import functools
import os
import shutil
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, NamedTuple

from slurmkit.context import WORKER_VARIABLE
from slurmkit.errors import UNFINISHED, BadValueError
from slurmkit.pool.agent.share import node_name
from slurmkit.pool.run.background import (
    DISOWNS,
    Stragglers,
    file_for_the_record,
    read_record,
    script_for,
    with_noted_processes,
)
from slurmkit.pool.run.pipelines import PIPEFAIL, with_checked_pipelines
from slurmkit.pool.run.plain import plain_words, shell_variables
from slurmkit.pool.run.privacy import Readers, unquotable
from slurmkit.pool.run.size_comment import split_size_comment
from slurmkit.pool.signals import trappable
from slurmkit.sizing.cpus import cpus
from slurmkit.sizing.task_variables import task_variables
from slurmkit.textfile import WIDE_ENCODINGS, encoding_of

SIGNAL_SECONDS = 1.0


class ShellCommand(NamedTuple):
    number: int
    command: bytes  # as in the file, since the names in it need not be UTF-8
    options: Mapping[str, object] = {}  # as for `Executor.options`, from its comment

    @property
    def text(self) -> str:
        return self.command.decode(errors="replace")


def parse_commands(data: bytes, name: str) -> list[ShellCommand]:
    """Read a file of commands, without its blank lines and comments. `name` is the file's, for errors."""
    if (encoding := encoding_of(data)) in WIDE_ENCODINGS:  # a shell reads the others as they are
        data = data.decode(encoding).encode()
    lines, whole = [], {}
    # Old editors end a file with Ctrl-Z. A lone CR ends a line only where nothing else does.
    for number, raw in enumerate(data.rstrip(b"\x1a").split(b"\n" if b"\n" in data else b"\r"), 1):
        # Files joined by cat have a BOM in the middle.
        line = ShellCommand(number, raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r"))
        whole[number] = line.command
        if b"\0" in raw:
            raise BadValueError(
                f"{name}, line {number}, has a NUL byte, as in damaged UTF-16; give a text file, saved as UTF-8"
            )
        line = _with_options(line, name) if b"slurmkit" in raw.lower() else line
        if line.text.strip()[:1] in ("", "#"):
            continue
        if (len(line.command) - len(line.command.rstrip(b"\\"))) % 2:
            raise BadValueError(f"{name}, line {number}, ends in a backslash; each line runs alone, so join the two")
        lines.append(line)
    return _told_apart_by_size(lines, whole) if any(line.options for line in lines) else lines


def _told_apart_by_size(lines: list[ShellCommand], whole: Mapping[int, bytes]) -> list[ShellCommand]:
    """Give back their comments to lines that differ in nothing else, or the journal would take one for another."""
    sizes = defaultdict(set)
    for line in lines:
        sizes[line.command].add(frozenset(line.options.items()))
    return [line._replace(command=whole[line.number]) if len(sizes[line.command]) > 1 else line for line in lines]


def _with_options(line: ShellCommand, name: str) -> ShellCommand:
    """Take a size comment off the line, so that its journal does not count a new size as a new command."""
    try:
        command, options = split_size_comment(line.command)
    except BadValueError as error:
        raise BadValueError(f"{name}, line {line.number}: {error}") from None
    return ShellCommand(line.number, command, options)


def _parses(shell: str, line: str) -> bool:
    quiet = subprocess.DEVNULL
    return subprocess.call([shell, "-n", "-c", "--", line], stdin=quiet, stderr=quiet) == 0


class CommandOutcome(NamedTuple):
    status: int | None  # negative for a signal; None if the command timed out or lost its worker
    node: str | None = None
    seconds: float | None = None
    left_work_running: bool = False  # in the background


class CommandFailedError(Exception):
    """Carries the `CommandOutcome` of a line that is to be retried if it fails."""


class Log(NamedTuple):
    path: str
    appends: bool
    readers: Readers


@functools.cache
def _shell() -> str:
    return shutil.which("bash") or "sh"


def _checking_pipelines(shell: str, line: str) -> str:
    checked = with_checked_pipelines(line, is_bash=shell != "sh")
    # The parser that finds the pipelines is not the shell's, so the shell has the last word.
    return checked if checked == line or _parses(shell, checked) else PIPEFAIL + line


def _run(
    line: str, stream: IO[bytes] | None, variables: Mapping[str, str], is_secret: bool, inherited: int
) -> tuple[int, bool]:
    """Returns its status, and whether one of its own background commands was not seen to end."""

    def start(argv: list[str], changes: Mapping[str, str], *descriptors: int) -> subprocess.Popen[bytes]:
        is_inherited = all(os.environ.get(name) == value for name, value in changes.items())  # which is faster
        env = None if is_inherited else {**os.environ, **changes}
        return subprocess.Popen(argv, stdout=stream, stderr=stream, env=env, pass_fds=(inherited, *descriptors))

    def start_shell(script: str, *descriptors: int) -> subprocess.Popen[bytes]:
        script = unquotable(script, line, parses) if is_secret and shell != "sh" else script
        with trappable() if "trap" in line else nullcontext("") as prefix:
            return start([shell, "-c", "--", prefix + script], variables, *descriptors)

    shell = _shell()
    parses = functools.partial(_parses, shell)
    if words := plain_words(shell, line):
        with suppress(OSError):  # the shell says why, or runs it as a script
            return start(words, {**variables, **shell_variables()}).wait(), False
    if not (noted := with_noted_processes(line, parses)):
        return start_shell(_checking_pipelines(shell, line)).wait(), False
    with file_for_the_record() as record:
        script = script_for(noted._replace(text=_checking_pipelines(shell, noted.text)), record)
        status = start_shell(script, record).wait()
        failure, left_work_running = read_record(record)
        return status or failure, left_work_running


@contextmanager
def _opened(log: Log, command: bytes) -> Iterator[IO[bytes]]:
    with open(log.path, "ab" if log.appends else "wb", buffering=0) as file:
        if file.tell():  # what is there may be another command's, if the lines have been edited
            file.write(
                b"\n--- slurmkit run --resume%s\n" % (b": " + command if log.readers.cover(Path(log.path)) else b"")
            )
        yield file


@functools.lru_cache(maxsize=1)
def _counts(worker_share: str | None, runtimes: tuple[str, ...]) -> dict[str, str]:
    """Return what `slurmkit exec` would set in this worker. A new share makes it look again."""
    return task_variables(cpus(), os.environ, runtimes)


def run_command(
    command: bytes,
    log: Log | None = None,
    variables: Mapping[str, str] | None = None,
    is_secret: bool = False,
    raises: bool = False,
    runtimes: tuple[str, ...] = (),
) -> CommandOutcome:
    """Run one line in a worker, with `variables` added to its environment, and its count for each of `runtimes`.

    `is_secret` holds if there is no log.
    """
    began, variables = time.monotonic(), {**_counts(os.environ.get(WORKER_VARIABLE), runtimes), **(variables or {})}
    with _opened(log, command) if log else nullcontext() as stream, closing(Stragglers()) as stragglers:
        is_secret = not log.readers.cover(Path(log.path)) if log else is_secret
        status, left_work_running = _run(
            line := os.fsdecode(command), stream, variables, is_secret, stragglers.descriptor
        )
        seconds = time.monotonic() - began
        left_work_running = left_work_running or (status == 0 and not DISOWNS.search(line) and stragglers.remain())
    if status in (-signal.SIGTERM, 128 + signal.SIGTERM):
        time.sleep(SIGNAL_SECONDS)  # if Slurm is ending the job this worker is next, and the line must be run again
    outcome = CommandOutcome(status, node_name(), seconds, left_work_running)
    if raises and status not in (0, UNFINISHED):
        raise CommandFailedError(outcome)
    return outcome
