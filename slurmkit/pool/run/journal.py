"""Which lines of `slurmkit run` have succeeded: a header, then a line of JSON for each command that ended."""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import os
import shlex
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable, quoted
from slurmkit.pool.run.commands import Ending, ShellCommand

VERSION_KEY, VERSION = "slurmkit_journal", 1
HEADER = json.dumps({VERSION_KEY: VERSION}).encode()

logger = logging.getLogger("slurmkit")


def _digest(line: ShellCommand) -> str:
    return hashlib.sha256(line.command).hexdigest()


def _record(row: bytes) -> dict[str, Any]:
    """Empty for a row that was torn."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(row.decode("utf-8-sig", "replace")), dict):
            return record
    return {}


def _rows(data: bytes) -> list[bytes]:
    # After a crash, a file system can leave NULs where a write should have gone.
    return [row for row in data.replace(b"\0", b"\n").splitlines() if row.strip()]


def parse_journal(data: bytes, name: str) -> Counter[str]:
    """How often each command succeeded, by its digest."""
    rows = _rows(data)
    if not rows or (len(rows) == 1 and HEADER.startswith(rows[0])):
        return Counter()
    version = _record(rows[0]).get(VERSION_KEY)
    if version is None:
        raise BadValueError(f"{name} is not a journal of slurmkit run; move it, or name another with --journal")
    if version != VERSION:
        raise BadValueError(f"{name} has format {quoted(version)}, and this slurmkit reads {VERSION}; upgrade slurmkit")
    return Counter(str(record.get("sha256")) for record in map(_record, rows[1:]) if record.get("status") == 0)


def still_to_run(lines: list[ShellCommand], succeeded: Counter[str]) -> list[ShellCommand]:
    """Commands are known by their text, so the file may be edited. One that is there twice must succeed twice."""
    seen: Counter[str] = Counter()
    left = []
    for line in lines:
        digest = _digest(line)
        seen[digest] += 1
        if seen[digest] > succeeded[digest]:
            left.append(line)
    return left


def _keep_copy(path: Path, data: bytes) -> Path:
    """As PATH.1, PATH.2 and so on. A rename would leave the lock with the old file."""
    mode = path.stat().st_mode & 0o777
    numbers = itertools.count(1)
    while True:
        copy = path.with_name(f"{path.name}.{next(numbers)}")
        try:
            descriptor = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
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


class Journal:
    """Without `resume` it keeps a copy of what is there, and starts afresh once a line has ended.

    If the copy cannot be made, it raises OSError and leaves the file as it was.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        name = printable(str(path))
        with ExitStack() as undo:
            self._file = undo.enter_context(path.open("a+b", buffering=0))
            self._lock(name)
            self._file.seek(0)
            data = self._file.read()
            succeeded = parse_journal(data, name)
            if not resume and len(_rows(data)) > 1:
                kept = printable(shlex.quote(str(_keep_copy(path, data))))
                logger.warning(
                    f"without --resume every line runs again. The earlier journal is kept as {kept}; "
                    f"to go on from it instead, stop this run and give --resume --journal {kept}"
                )
            self._undo = undo.pop_all()
        self.succeeded = succeeded if resume else Counter()
        self._is_fresh = not self.succeeded
        self._is_torn = not data.endswith(b"\n")

    def _lock(self, name: str) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadValueError(f"another slurmkit run is using {name}; wait for it, or give --journal") from None
            except OSError:
                pass  # Lustre may be mounted without locks

    def add(self, line: ShellCommand, ending: Ending) -> None:
        seconds = None if ending.seconds is None else round(ending.seconds, 3)
        record = {"line": line.number, "sha256": _digest(line), "status": ending.status}
        row = json.dumps(record | {"command": line.text, "node": ending.node, "seconds": seconds}).encode() + b"\n"
        if self._is_fresh:
            self._file.truncate(0)
            row = HEADER + b"\n" + row
        elif self._is_torn:
            row = b"\n" + row
        self._is_torn = True
        while row:
            row = row[self._file.write(row) :]
        self._is_fresh = self._is_torn = False

    def close(self) -> None:
        self._undo.close()
