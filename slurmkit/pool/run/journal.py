"""Which lines of `slurmkit run` have succeeded: a header, then a line of JSON for each command that ended."""

from __future__ import annotations

import hashlib
import json
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable, quoted
from slurmkit.pool.run.commands import ShellCommand

VERSION_KEY, VERSION = "slurmkit_journal", 1
HEADER = json.dumps({VERSION_KEY: VERSION}).encode()


def _digest(line: ShellCommand) -> str:
    return hashlib.sha256(line.command).hexdigest()


def _record(row: bytes) -> dict[str, Any]:
    """Empty for a row that was torn."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(row.decode("utf-8-sig", "replace")), dict):
            return record
    return {}


def parse_journal(data: bytes, name: str) -> Counter[str]:
    """How often each command succeeded, by its digest."""
    # After a crash, a file system can leave NULs where a write should have gone.
    rows = [row for row in data.replace(b"\0", b"\n").splitlines() if row.strip()]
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


class Journal:
    """Without `resume` it starts afresh, but not before a line has ended: a run that cannot start loses nothing."""

    def __init__(self, path: Path, resume: bool) -> None:
        name = printable(str(path))
        with ExitStack() as undo:
            self._file = undo.enter_context(path.open("a+b", buffering=0))
            self._lock(name)
            self._file.seek(0)
            data = self._file.read()
            succeeded = parse_journal(data, name)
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

    def add(self, line: ShellCommand, status: int | None) -> None:
        """`status` is None for a command that lost its worker."""
        row = json.dumps({"line": line.number, "sha256": _digest(line), "status": status}).encode() + b"\n"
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
