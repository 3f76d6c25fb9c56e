"""The pool's private directory, which has its key, its agents' settings and their logs."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from slurmkit.errors import SlurmkitError
from slurmkit.escaping import printable
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.transport.keys import write_key

DIRECTORY_VARIABLE = "SLURMKIT_POOL_DIR"
LOG_LINES = 12
ROOM_BYTES = 64 << 10


def _check_room(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(ROOM_BYTES))
        file.flush()
        os.fsync(file.fileno())  # NFS reports a full quota no sooner


def cannot_write(place: object, error: Exception) -> WorkerStartError:
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return WorkerStartError(
        f"cannot keep the pool's key and logs in {printable(str(place))}: {printable(str(error))}. "
        f"{'Make room there, or set' if is_full else 'Set'} {DIRECTORY_VARIABLE} to a directory that the nodes share"
    )


def _in_shared_place(use: Callable[[Path], Path], refuse: Callable[[str, Exception], SlurmkitError]) -> Path:
    """Call `use` on the first directory that it works in.

    That must be the same directory on every node, which /tmp is not and a home usually is.
    """
    chosen, problems = os.environ.get(DIRECTORY_VARIABLE), []
    for parent in [chosen] if chosen else ["~/.cache/slurmkit", "."]:
        try:
            path = Path(parent).expanduser().resolve()
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return use(path)
        except (OSError, RuntimeError) as error:  # RuntimeError is for a user without a home
            problems.append(refuse(parent, error))
    raise problems[0]


def shared_parent(refuse: Callable[[str, Exception], SlurmkitError]) -> Path:
    """Return the directory that pools keep their files in. `refuse` makes the error if there is none with room."""

    def checked(path: Path) -> Path:
        _check_room(path)
        return path

    return _in_shared_place(checked, refuse)


def make_folder() -> Path:
    """Make the pool's private directory."""

    def make(parent: Path) -> Path:
        with ExitStack() as undo:
            folder = Path(tempfile.mkdtemp(prefix="slurmkit-pool-", dir=parent))
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            write_key(folder)
            _check_room(folder)
            undo.pop_all()
        return folder

    return _in_shared_place(make, cannot_write)


def end_of_log(path: Path) -> str:
    """Return the last lines of a log, to append to a message."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
            lines = file.read().decode(errors="replace").strip().splitlines()[-LOG_LINES:]
    except OSError:
        lines = None
    if lines:
        return ". Its log ends:" + "".join(f"\n  {printable(line)}" for line in lines)
    try:
        _check_room(path.parent)
    except OSError as error:
        return f". It left no log: {cannot_write(path.parent.parent, error)}"
    if lines is None:
        return f". It left no log: if its node cannot write to {path.parent.parent}, set {DIRECTORY_VARIABLE}"
    return ""
