"""Deciding, from what a task was seen to do, which files are its inputs and which its outputs."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from slurmkit.pool.wire.file_states import (
    ELSEWHERE,
    FOLDER,
    IN_THE_CODE,
    LISTED,
    MISSING,
    RACED,
    READ,
    WHOLE,
    WROTE,
    FileState,
    FileUse,
    FolderState,
    digest_of_folder,
    state_of,
    states_within,
    with_digest,
)
from slurmkit.pool.wire.pickler import is_installed_file

# Further ways in which a task meets a path.
APPENDED = "appended"
NAMED = "named"  # it made text of the Path
MENTIONED = "mentioned"  # in a program's command
CONNECTED = "connected"  # by SQLite, which adds to a database that many tasks may share
HANDED_ON = "handed on"  # as a program's working directory, or to a fork
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", os.path.join(sys.base_prefix, "lib", ""))

_too_large: set[str] = set()


def _folders_above(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


def _stem_of(path: str) -> str:
    folder, name = os.path.split(path.removesuffix("-wal"))
    return os.path.join(folder, name[:1] + name[1:].partition(".")[0])


class Roots:
    """Paths that a task was given."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self._by_full = {full(path): path for path in self.paths for full in (os.path.realpath, os.path.abspath)}
        self._by_stem = {_stem_of(full): path for full, path in self._by_full.items()}

    def locate(self, full: str) -> tuple[str, str] | None:
        """Return the given path that leads to this one, and this one as the driver would write it.

        A folder leads to all inside it, and `x.bam` to `x.bam.bai` and `x.txt`.
        """
        for above in (full, *_folders_above(full)):
            if root := self._by_full.get(above):
                inside = full[len(above) :]
                return (
                    None if is_installed_file(inside) else (root, os.path.normpath(root + inside) if inside else root)
                )
        root = self._by_stem.get(_stem_of(full))
        return (root, os.path.join(os.path.dirname(root), os.path.basename(full))) if root else None


@dataclasses.dataclass
class _Seen:
    given: str
    path: str  # as the driver would write it
    before: FileState
    ways: set[str] = dataclasses.field(default_factory=set)
    names: list[str] | None = None  # if it was listed
    within: dict[str, FileState] | None = None  # as a program got it, if it is a folder


def _states_within(folder: str) -> dict[str, FileState] | None:
    if folder in _too_large or (states := states_within(folder)) is None:
        _too_large.add(folder)
        return None
    return states


def _paths_in(value: object, depth: int = 3) -> Iterator[str]:
    if isinstance(value, pathlib.Path):
        yield os.path.abspath(value)
    elif depth and isinstance(value, (list, tuple, dict)) and len(value) <= 1000:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(each, depth - 1)


class Watch:
    """What one task has done. `own` are among its arguments."""

    def __init__(self, own: Roots, in_the_code: Roots) -> None:
        self._own, self._in_the_code, self._began_ns = own, in_the_code, time.time_ns()
        self._noting: set[int] = set()
        self.code_files: set[str] = set()  # that it may have run, or had a program run
        # These count even if it never names them, since an earlier task may have cached their contents.
        self._seen = {os.path.abspath(path): _Seen(path, path, state_of(path)) for path in own.paths}

    def given_paths(self) -> list[str]:
        return self._own.paths + self._in_the_code.paths

    def note(self, path: str, way: str) -> None:
        """Note what the task is about to do with a path."""
        if (thread := threading.get_ident()) not in self._noting:  # looking at a folder comes here again
            self._noting.add(thread)
            try:
                self._note(path, way)
            finally:
                self._noting.discard(thread)

    def _note(self, path: str, way: str) -> None:
        full = os.path.abspath(path)
        if not (seen := self._seen.get(full) or self._first_seen(full, path, way)):
            return
        seen.ways.add(way)
        if seen.before.size == FOLDER and seen.given != ELSEWHERE:
            if way == LISTED and seen.names is None:
                with suppress(OSError):
                    seen.names = sorted(os.listdir(full))
            elif way in (MENTIONED, HANDED_ON) and seen.within is None:
                seen.within = _states_within(full)

    def _first_seen(self, full: str, path: str, way: str) -> _Seen | None:
        if found := self._own.locate(full):
            given, path = found
        elif found := self._in_the_code.locate(full):
            given, path = IN_THE_CODE, found[1]
        elif way == NAMED and not full.startswith(_OF_THE_SYSTEM) and not is_installed_file(full):
            given = ELSEWHERE
        else:
            return None
        return self._seen.setdefault(full, _Seen(given, path, state_of(full)))

    def take_over(self, other: Watch) -> None:
        """Count as read what another has seen being read."""
        for full, old in other._seen.items():
            way = NAMED if NAMED in old.ways else READ
            if old.ways.isdisjoint((WROTE, APPENDED)) and (seen := self._first_seen(full, full, way)):
                given = ELSEWHERE if seen.given == ELSEWHERE else IN_THE_CODE
                self._seen[full] = dataclasses.replace(old, given=given, path=seen.path)

    def uses(self, result: object) -> Iterator[FileUse]:
        """Say what the task has done with each path, now that it has ended."""
        with_contents_seen = {folder for full in self._seen for folder in _folders_above(full)}
        appended = {seen.path for seen in self._seen.values() if APPENDED in seen.ways}
        returned = set(_paths_in(result))
        for full, seen in self._seen.items():
            if (after := state_of(full)).size != FOLDER:
                use = None if seen.path in appended else _use_of_file(seen, after)
                # Any other file counts only if Python has read it, or the result names it.
                if use and (seen.given != ELSEWHERE or full in returned or (READ in seen.ways and use.how != WROTE)):
                    yield use._replace(state=with_digest(full, after))
            elif seen.given != ELSEWHERE:
                if seen.names is not None:
                    yield FileUse(seen.given, seen.path, LISTED, seen.names)
                is_all_that_it_named = seen.ways and seen.names is None and full not in with_contents_seen
                if is_all_that_it_named or not seen.ways.isdisjoint((MENTIONED, HANDED_ON)):
                    yield from self._uses_of_folder(full, seen)

    def _uses_of_folder(self, full: str, seen: _Seen) -> Iterator[FileUse]:
        if (states := _states_within(full)) is None:
            yield FileUse(seen.given, seen.path, WHOLE, FolderState(None))
            return
        if seen.before.size == MISSING or seen.within is not None:
            written = {name for name, state in states.items() if state != (seen.within or {}).get(name)}
        else:
            written = {name for name, state in states.items() if state.modified_ns >= self._began_ns}
        # Others write there too if this task does, or if the script runs there.
        is_for_outputs = written or WROTE in seen.ways or os.path.join(os.getcwd(), "").startswith(f"{full}/")
        before_ns = min([self._began_ns, *(states[name].modified_ns for name in written)]) if is_for_outputs else None
        yield FileUse(seen.given, seen.path, WHOLE, FolderState(digest_of_folder(full, states, before_ns), before_ns))
        for name, state in states.items():
            if before_ns and state.modified_ns >= before_ns and (file := os.path.join(full, name)) not in self._seen:
                path = os.path.normpath(os.path.join(seen.path, name))
                yield FileUse(seen.given, path, WROTE if name in written else READ, with_digest(file, state))


def _use_of_file(seen: _Seen, after: FileState) -> FileUse | None:
    if after.size == seen.before.size == MISSING and (seen.ways <= {MENTIONED, HANDED_ON} or WROTE in seen.ways):
        return None  # it is another task's, was a temporary one, or is a word that names no file
    if WROTE in seen.ways:
        how = WROTE
    elif after == seen.before:
        how = READ
    elif READ in seen.ways:
        how = RACED  # somebody else has changed it, and nobody knows which contents the task got
    elif CONNECTED in seen.ways:
        return None if seen.path.endswith("-wal") else FileUse(seen.given, seen.path, WROTE, after, is_exclusive=False)
    elif seen.ways:  # through C code or another program
        return FileUse(seen.given, seen.path, WROTE, after, is_a_guess=MISSING not in (seen.before.size, after.size))
    else:
        return None
    return FileUse(seen.given, seen.path, how, after)
