"""What a file or folder was like when a task used it, so that a later run can tell whether it has changed."""

from __future__ import annotations

import functools
import itertools
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from slurmkit.pool.wire.payload import PIECE_BYTES

DIGESTED_BYTES = 256 << 20  # a larger file is known by its size and time alone
MOST_FILES = 2000  # in a folder that counts as a whole
SETTLED_NS = 2_000_000_000  # a file that changed more recently could change again and keep its times
MISSING, FOLDER, DEVICE = -1, -2, -3  # in place of a size
_LEFT_BY_RUNS = re.compile(
    r"\d+\.results|.*\.journal|slurm-[\d_]+\.out|.*\.job\d+\.run\d+|__pycache__|\.git|\.ipynb_checkpoints"
)

# What a task did. The journal stores these words.
READ, WROTE, LISTED, WHOLE, RACED, IMPORTED = "read", "wrote", "listed", "whole", "raced", "imported"
IN_THE_CODE = ""  # stands for every path that a global, the initializer or a map's function has
ELSEWHERE = "*"  # and this for those that the task made by itself


class FileState(NamedTuple):
    size: int
    modified_ns: int = 0
    changed_ns: int = 0  # or 0, if equal times would not prove equal contents
    digest: int | None = None


class FolderState(NamedTuple):
    """Of a folder that a task handed on, as to another program, so that it may have read any file there."""

    digest: int | None  # of the files that the task did not change; None if there are too many
    before_ns: int | None = None  # those are older than this, if it changed any


class FileUse(NamedTuple):
    given: str  # the task's path that led to it
    path: str
    how: str
    state: Any  # a FileState; a FolderState if WHOLE; the sorted names if LISTED; the module's name if IMPORTED
    is_exclusive: bool = True  # what it WROTE must stay so, as the driver may have read that before the next task
    is_a_guess: bool = False  # that the task WROTE it, as it was there before and changed out of Python's sight


def join_paths(paths: Iterable[str]) -> str:
    """Make one string, which is far quicker to send and compare. An empty path only has the task watched."""
    return "".join(f"\0{path}" for path in dict.fromkeys(paths))


def split_paths(joined: str) -> list[str]:
    return [path for path in joined.split("\0") if path]


def state_of(path: str) -> FileState:
    """Read the size and times, without the contents."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return FileState(MISSING)
    if not stat.S_ISREG(found.st_mode):
        return FileState(FOLDER if stat.S_ISDIR(found.st_mode) else DEVICE)
    if not found.st_size and path.endswith("-wal"):  # SQLite makes an empty one for every reader
        return FileState(MISSING)
    return FileState(found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def digest_of_file(path: str) -> int | None:
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:
            while piece := file.read(PIECE_BYTES):
                digest.update(piece)
    except OSError:
        return None
    return digest.intdigest()


@functools.lru_cache(maxsize=1 << 14)
def _digest_of_settled(path: str, _state: FileState) -> int | None:
    return digest_of_file(path)


def with_digest(path: str, state: FileState) -> FileState:
    if not 0 <= state.size <= DIGESTED_BYTES:
        return state
    if time.time_ns() - state.changed_ns < SETTLED_NS:
        return state._replace(changed_ns=0, digest=digest_of_file(path))
    return state._replace(digest=_digest_of_settled(os.path.abspath(path), state))


def is_unchanged(path: str, then: FileState) -> bool:
    """Compare a file with its earlier state. Other times alone are no change, as after a copy or a checkout."""
    now = state_of(path)
    if now.size != then.size or now[:3] == then[:3]:
        return now.size == then.size
    if then.digest is None:
        return now.modified_ns == then.modified_ns
    return with_digest(path, now).digest == then.digest


def may_be_an_input(name: str) -> bool:
    """Whether it is other than what every run leaves in a project's folder."""
    return not _LEFT_BY_RUNS.fullmatch(name)


def _files_within(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(may_be_an_input, folders)
        yield from (os.path.join(parent, name) for name in filter(may_be_an_input, names))


def states_within(folder: str) -> dict[str, FileState] | None:
    """Return the state of each file by its path within the folder, or None if there are too many."""
    paths = list(itertools.islice(_files_within(folder), MOST_FILES + 1))
    return None if len(paths) > MOST_FILES else {os.path.relpath(path, folder): state_of(path) for path in paths}


def digest_of_folder(folder: str, states: dict[str, FileState], before_ns: int | None) -> int:
    """Digest the names and contents of the files, or of those that were last written before that time."""
    digest = xxhash.xxh3_128()
    for name, state in sorted(states.items()):
        if before_ns is None or state.modified_ns < before_ns:
            contents = with_digest(os.path.join(folder, name), state).digest
            digest.update(ascii((name, state[:2] if contents is None else contents)).encode())
    return digest.intdigest()
