"""Watching what a task does with the paths that it was given, so that the journal can tell its inputs from its outputs.

An audit hook shows what Python opens. C code and other programs are out of its sight, but a task must turn a `Path`
into text to hand it to them, so that is watched too.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from slurmkit.pool.wire.file_states import (
    FOLDER,
    IN_THE_CODE,
    LISTED,
    MISSING,
    NAMED,
    RACED,
    READ,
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

Paths = tuple[str, ...]

_APPENDED = "appended"
_WAYS = {"os.listdir": LISTED, "os.scandir": LISTED, "os.mkdir": WROTE, "os.remove": WROTE, "os.truncate": WROTE}
_EVENTS = frozenset({"open", "os.rename", "os.fork", *_WAYS})
_READERS_OF_CODE = ("importlib", "_frozen_importlib", "zipimport", "tokenize", "linecache")
_CLOCK_LAG_NS = 10_000_000  # files get their times from a coarser clock

_watches: list[_Watch] = []  # the running task's, if it has paths
_unreported: dict[tuple[str, str], FileUse] = {}  # what failed tasks have read, and may have cached
_of_initializers: list[_Watch] = []
_too_large: set[str] = set()


@dataclasses.dataclass
class _Seen:
    given: str
    path: str  # as the driver would write it
    before: FileState
    ways: set[str]
    names: list[str] | None = None  # if it was listed


def _by_full_path(paths: Paths) -> dict[str, str]:
    return {full(path): path for path in paths for full in (os.path.realpath, os.path.abspath)}


@functools.lru_cache(maxsize=4)
def _shared_by_full_path(paths: Paths, _working_folder: str) -> dict[str, str]:
    return _by_full_path(paths)


def _folders_above(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


class _Watch:
    def __init__(self, own: Paths, in_the_code: Paths) -> None:
        self._own, self._shared = _by_full_path(own), _shared_by_full_path(in_the_code, os.getcwd())
        self._began_ns = time.time_ns() - _CLOCK_LAG_NS
        self._seen: dict[str, _Seen] = {}
        for path in own:  # even one that it never names, since an earlier task may have cached the contents
            self._seen[os.path.abspath(path)] = _Seen(path, path, state_of(path), set())

    def roots(self) -> list[str]:
        return [*self._own.values(), *self._shared.values()]

    def note(self, path: str, way: str) -> None:
        """Note what the task is about to do with a path, if that is one of those given or lies inside one."""
        full = os.path.abspath(path)
        if not (seen := self._seen.get(full) or self._first_seen(full)):
            return
        seen.ways.add(way)
        if way == LISTED and seen.names is None:
            seen.names = []  # listing it comes here again
            with suppress(OSError):
                seen.names = sorted(os.listdir(full))

    def _first_seen(self, full: str) -> _Seen | None:
        for above in (full, *_folders_above(full)):
            if root := self._own.get(above) or self._shared.get(above):
                if above != full and is_installed_file(full[len(above) :]):
                    return None
                path = os.path.normpath(root + full[len(above) :]) if above != full else root
                given = root if above in self._own else IN_THE_CODE
                self._seen[full] = _Seen(given, path, state_of(full), set())
                return self._seen[full]
        return None

    def take_over(self, other: _Watch) -> None:
        """Count as read what another has seen being read."""
        for full, old in other._seen.items():
            if old.ways.isdisjoint((WROTE, _APPENDED)) and (seen := self._first_seen(full)):
                self._seen[full] = dataclasses.replace(old, given=IN_THE_CODE, path=seen.path)

    def uses(self) -> Iterator[FileUse]:
        """Say what the task has done with each path, now that it has ended."""
        with_contents_seen = {folder for full in self._seen for folder in _folders_above(full)}
        appended = {seen.path for seen in self._seen.values() if _APPENDED in seen.ways}
        for full, seen in self._seen.items():
            if (after := state_of(full)).size != FOLDER:
                yield from () if seen.path in appended else _use_of_file(full, seen, after)
            elif seen.names is not None:
                yield FileUse(seen.given, seen.path, LISTED, seen.names)
            elif seen.ways and full not in with_contents_seen:
                yield from self._uses_of_folder(full, seen)

    def _uses_of_folder(self, full: str, seen: _Seen) -> Iterator[FileUse]:
        if full in _too_large or (states := states_within(full)) is None:
            _too_large.add(full)
            yield FileUse(seen.given, seen.path, NAMED, FolderState(None))
            return
        written = {name: state for name, state in states.items() if state.modified_ns >= self._began_ns}
        before_ns = self._began_ns if written or WROTE in seen.ways else None
        yield FileUse(seen.given, seen.path, NAMED, FolderState(digest_of_folder(full, states, before_ns), before_ns))
        for name, state in written.items():
            path = os.path.join(seen.path, name)
            yield FileUse(seen.given, os.path.normpath(path), WROTE, with_digest(os.path.join(full, name), state))


def _use_of_file(full: str, seen: _Seen, after: FileState) -> Iterator[FileUse]:
    if after.size == seen.before.size == MISSING and (not seen.ways or WROTE in seen.ways):
        return  # it is another task's, or was a temporary one
    if WROTE in seen.ways:
        how = WROTE
    elif after == seen.before:
        how = READ
    elif READ in seen.ways:
        how = RACED  # somebody else has changed it, and nobody knows which contents the task got
    elif seen.ways:
        how = WROTE  # through C code or another program
    else:
        return
    is_a_guess = how == WROTE and WROTE not in seen.ways and seen.before.size != MISSING
    yield FileUse(seen.given, seen.path, how, with_digest(full, after), is_a_guess)


def _way_of_opening(flags: int) -> str:
    return _APPENDED if flags & os.O_APPEND else WROTE if flags & (os.O_WRONLY | os.O_RDWR) else READ


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _watches:
        return
    if str(sys._getframe(1).f_globals.get("__name__")).startswith(_READERS_OF_CODE):
        return
    if event == "os.fork":  # the child may use any of them
        for path in _watches[0].roots():
            _note(path, NAMED)
        return
    way = _way_of_opening(args[2]) if event == "open" else _WAYS.get(event, WROTE)
    for path in args[: 2 if event == "os.rename" else 1]:
        if isinstance(path, (str, bytes, os.PathLike)):
            _note(os.fsdecode(path), way)


def _note(path: str, way: str) -> None:
    with suppress(IndexError, OSError):  # in a thread that outlasts its task, or in a folder that was deleted
        _watches[0].note(path, way)


@functools.cache
def _install_hooks() -> None:
    plain, reduce = pathlib.PurePath.__str__, pathlib.PurePath.__reduce__

    @functools.wraps(plain)
    def as_text(path: pathlib.PurePath) -> str:
        text = plain(path)
        if _watches:
            _note(text, NAMED)
        return text

    @functools.wraps(reduce)
    def as_pickle(path: pathlib.PurePath) -> Any:
        as_text(path)  # it may be for another process
        return reduce(path)

    pathlib.PurePath.__str__ = as_text  # type: ignore[method-assign,assignment]
    pathlib.PurePath.__reduce__ = as_pickle  # type: ignore[method-assign,assignment]
    sys.addaudithook(_on_event)


@contextmanager
def _watching(watch: _Watch) -> Iterator[None]:
    _install_hooks()
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.clear()


def run_task(function: Callable[..., Any], own: Paths, in_the_code: Paths, /, *args: Any, **kwargs: Any) -> Any:
    """Return the call's value and its `FileUse`s. `own` are the paths among its arguments."""
    if not own and not in_the_code:
        return function(*args, **kwargs), ()
    watch = _Watch(own, in_the_code)
    while _of_initializers:
        watch.take_over(_of_initializers.pop())
    try:
        with _watching(watch):
            value = function(*args, **kwargs)
    except BaseException:
        _unreported.update((use[:2], use) for use in watch.uses() if use.how != WROTE)
        raise
    uses = [*watch.uses(), *_unreported.values()]
    _unreported.clear()
    return value, uses


def run_initializer(function: Callable[..., object], /, *args: Any) -> None:
    """What it reads is reported with the next task, which knows the paths that count."""
    with _watching(watch := _Watch((), (os.sep,))):
        function(*args)
    _of_initializers.append(watch)


def unwatched(function: object) -> object:
    """Return the user's function, if this is a partial of `run_task` or `run_initializer`."""
    is_watched = type(function) is functools.partial and function.func in (run_task, run_initializer)
    return function.args[0] if is_watched else function  # type: ignore[attr-defined]
