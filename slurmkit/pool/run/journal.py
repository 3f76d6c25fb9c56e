"""Which lines of `slurmkit run` have succeeded: a header, then a line of JSON for each command that ended."""

from __future__ import annotations

import fcntl
import glob
import hashlib
import itertools
import json
import logging
import os
import re
import shlex
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable
from slurmkit.pool.run.array_task import TASK_VARIABLE, task_suffix
from slurmkit.pool.run.commands import CommandOutcome, ShellCommand
from slurmkit.pool.run.kept_output import write_all
from slurmkit.pool.run.privacy import Readers, open_private
from slurmkit.textfile import read_bytes

VERSION_KEY, VERSION = "slurmkit_journal", 1
HEADER = json.dumps({VERSION_KEY: VERSION}).encode()
TASK_KEY, DIRECTORY_KEY = "array_task", "directory"  # rows from before release 0.2.0 lack them

logger = logging.getLogger("slurmkit")


def _digest(line: ShellCommand) -> str:
    return hashlib.sha256(line.command).hexdigest()


def _record(row: bytes) -> dict[str, Any]:
    """Parse one row. The result is empty for a row that was torn."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(row.decode("utf-8-sig", "replace")), dict):
            return record
    return {}


def _rows(data: bytes) -> list[bytes]:
    # After a crash, a file system can leave NULs where a write should have gone.
    return [row for row in data.replace(b"\0", b"\n").splitlines() if row.strip()]


def _records(data: bytes, name: str) -> list[dict[str, Any]]:
    """The rows of the commands that ended. Raises BadValueError if `data` is no journal that we can read."""
    rows = _rows(data)
    if not rows or (len(rows) == 1 and HEADER.startswith(rows[0])):
        return []
    version = _record(rows[0]).get(VERSION_KEY)
    if not isinstance(version, int):
        raise BadValueError(f"{name} is not a journal of slurmkit run; move it, or name another with --journal")
    if version != VERSION:
        raise BadValueError(f"{name} has format {version}, and this slurmkit reads {VERSION}; upgrade slurmkit")
    return list(map(_record, rows[1:]))


def _successes(data: bytes, name: str) -> list[dict[str, Any]]:
    return [record for record in _records(data, name) if record.get("status") == 0]


def _count(successes: list[dict[str, Any]]) -> Counter[str]:
    return Counter(str(record.get("sha256")) for record in successes)


def _read(path: Path) -> bytes:
    return read_bytes(path) if path.exists() else b""


class JournalPlace(NamedTuple):
    """Which journal a run has, and which rows count for it."""

    given: Path  # by --journal, or FILE.journal
    task: int | None = None  # of a job array
    is_named: bool = False  # by --journal

    @property
    def path(self) -> Path:
        return Path(f"{self.given}{task_suffix(self.given, self.task)}")

    @property
    def output_path(self) -> Path:
        return Path(f"{self.path}.output")

    @property
    def working_directory(self) -> str:
        """Return the working directory relative to the journal, so that a project can move as a whole."""
        return os.path.relpath(os.curdir, self.path.parent.resolve())

    def check_directory(self, successes: list[dict[str, Any]], lines: list[ShellCommand]) -> None:
        """Raises BadValueError if a line would be skipped for what it did elsewhere. A named journal is trusted."""
        if self.is_named:
            return
        current, digests = self.working_directory, set(map(_digest, lines))
        for row in successes:
            if row.get(DIRECTORY_KEY, current) != current and str(row.get("sha256")) in digests:
                other = os.path.normpath(self.path.parent.resolve() / str(row[DIRECTORY_KEY]))
                raise BadValueError(
                    f"the lines in {printable(str(self.path))} succeeded in another directory, {printable(other)}; "
                    "go on from there, or leave out --resume to run them here. "
                    f"To skip them here too, give --journal {printable(shlex.quote(str(self.given)))}"
                )

    def own_successes(self, data: bytes, lines: list[ShellCommand]) -> list[dict[str, Any]]:
        """Read the successes in `data`. A row counts only for the task of an array that wrote it, or for no task."""
        rows = _successes(data, printable(str(self.path)))
        if self.task is not None and self.path == self.given and not self.is_named:
            return self._of_this_task(rows, lines)  # FILE may end in the task's number by chance
        named = re.search(r"\.task(\d+)(\.\d+)?$", self.path.name)  # as when a user goes on from a task's by hand
        task = int(named[1]) if named and self.task is None else self.task
        return [row for row in rows if row.get(TASK_KEY, task) == task]

    def inherited_successes(self, lines: list[ShellCommand]) -> list[dict[str, Any]]:
        """Read the given journal's successes, for a task that has no journal yet."""
        if self.path == self.given or _read(self.path):
            return []
        return self._of_this_task(_successes(_read(self.given), printable(str(self.given))), lines)

    def _of_this_task(self, rows: list[dict[str, Any]], lines: list[ShellCommand]) -> list[dict[str, Any]]:
        """An old row does not say which task ran its line, so it counts unless the line names the task's index."""
        by_task = {_digest(line) for line in lines if TASK_VARIABLE in line.text}
        return [
            row
            for row in rows
            if (row[TASK_KEY] == self.task if TASK_KEY in row else str(row.get("sha256")) not in by_task)
        ]

    def read(self, lines: list[ShellCommand]) -> Counter[str]:
        """How often each command succeeded, for a dry run, which changes nothing."""
        successes = self.own_successes(_read(self.path), lines) + self.inherited_successes(lines)
        self.check_directory(successes, lines)
        return _count(successes)

    def read_outcomes(self, lines: list[ShellCommand]) -> tuple[Counter[str], dict[int, object]]:
        """How often each command succeeded in any directory, and the last status of each line, by its number."""
        data = _read(self.path)
        rows = _records(data, printable(str(self.path)))
        by_text = {str(row.get("sha256")): row.get("status") for row in rows}
        by_place = {(str(row.get("sha256")), str(row.get("line"))): row.get("status") for row in rows}
        # A line may have been moved since it ran. One that is there twice has only its number to tell it by.
        copies, last = Counter(line.command for line in lines), {}
        for line in lines:
            if (place := (digest := _digest(line), str(line.number))) in by_place and copies[line.command] > 1:
                last[line.number] = by_place[place]
            elif digest in by_text and copies[line.command] == 1:
                last[line.number] = by_text[digest]
        return _count(self.own_successes(data, lines)), last


def still_to_run(lines: list[ShellCommand], succeeded: Counter[str]) -> list[ShellCommand]:
    """List the lines that have not succeeded.

    Commands are known by their text, so the file may be edited. One that is there twice must succeed twice.
    """
    seen: Counter[str] = Counter()
    left = []
    for line in lines:
        digest = _digest(line)
        seen[digest] += 1
        if seen[digest] > succeeded[digest]:
            left.append(line)
    return left


def _keep_copy(path: Path, data: bytes) -> Path:
    """Copy the journal to PATH.1, PATH.2 and so on. A rename would leave the lock with the old file."""
    numbers = itertools.count(1)
    while True:
        copy = path.with_name(f"{path.name}.{next(numbers)}")
        try:
            descriptor = open_private(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            break
        except FileExistsError:
            with suppress(OSError):
                if copy.stat().st_size == len(data) and copy.read_bytes() == data:
                    return copy
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)  # NFS tells of a full disk only now
    except BaseException:
        copy.unlink()
        raise
    return copy


def _restrict_older(path: Path, readers: Readers) -> None:
    """Restrict `path` and its kept copies, as far as they are journals."""
    numbered = path.parent.glob(f"{glob.escape(path.name)}.[0-9]*")
    for each in (path, *numbered):
        try:
            if each.is_file() and not readers.cover(each) and VERSION_KEY.encode() in read_bytes(each, len(HEADER)):
                readers.restrict(each)
        except (OSError, BadValueError):
            logger.warning(f"{printable(str(each))} may show the commands to other users; ask its owner to delete it")


class Journal:
    """An open, locked journal. Raises OSError if it cannot be written, or kept from others than `readers`."""

    def __init__(self, place: JournalPlace, readers: Readers, lines: list[ShellCommand]) -> None:
        self.place, self._lines = place, lines
        with ExitStack() as undo:
            self._file = undo.enter_context(open(place.path, "a+b", buffering=0, opener=open_private))
            self._lock()
            self._file.seek(0)
            self._found = self._file.read()
            self._successes = place.own_successes(self._found, lines)
            self._origin = {TASK_KEY: place.task, DIRECTORY_KEY: place.working_directory}
            readers.restrict(place.path)
            for path in {place.path, place.given}:
                _restrict_older(path, readers)
            self._undo = undo.pop_all()
        self._is_torn = not self._found.endswith(b"\n")

    @property
    def succeeded(self) -> Counter[str]:
        """How often each command succeeded in earlier runs, by its digest."""
        return _count(self._successes)

    def has_other_successes(self) -> bool:
        """Whether a line that succeeded has since been edited or deleted."""
        return not self.succeeded.keys() <= set(map(_digest, self._lines))

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            name = printable(str(self.place.path))
            raise BadValueError(f"another slurmkit run is using {name}; wait for it, or give --journal") from None
        except OSError:
            pass  # Lustre may be mounted without locks

    def resume(self) -> None:
        """Go on from the rows that are there."""
        self.place.check_directory(self._successes, self._lines)
        if len(_rows(self._found)) <= 1:
            inherited = self.place.inherited_successes(self._lines)
            self._replace_rows([row | {TASK_KEY: self.place.task} for row in inherited])

    def start_afresh(self) -> str | None:
        """Forget every row for good. Returns the name of the copy that has them, quoted for a shell, if any.

        If the copy cannot be made, it raises OSError and leaves the journal as it was.
        """
        self._file.seek(0)
        data = self._file.read()
        kept = _keep_copy(self.place.path, data) if len(_rows(data)) > 1 else None
        self._replace_rows([])
        return printable(shlex.quote(str(kept))) if kept else None

    def _replace_rows(self, successes: list[dict[str, Any]]) -> None:
        self._file.truncate(0)
        write_all(self._file, b"\n".join([HEADER, *(json.dumps(row).encode() for row in successes), b""]))
        os.fsync(self._file.fileno())
        self.place.output_path.unlink(missing_ok=True)
        self._successes, self._is_torn = successes, False

    def add(self, line: ShellCommand, ending: CommandOutcome) -> None:
        """Record how a line ended. Call `resume` or `start_afresh` first."""
        seconds = None if ending.seconds is None else round(ending.seconds, 3)
        record = {"line": line.number, "sha256": _digest(line), "status": ending.status, "command": line.text}
        row = json.dumps(record | {"node": ending.node, "seconds": seconds} | self._origin).encode()
        start, self._is_torn = b"\n" if self._is_torn else b"", True
        write_all(self._file, start + row + b"\n")
        self._is_torn = False

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._undo.close()
