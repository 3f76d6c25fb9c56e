"""Watching what a task does with files, so that the journal can tell its inputs from its outputs.

An audit hook shows what Python opens, and the command of each program that it starts. C code is out of its sight, but a
task must turn a `Path` into text to hand it on, so that is watched too.
"""

from __future__ import annotations

import functools
import os
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from slurmkit.pool.wire.file_states import LISTED, READ, WROTE, FileUse, split_paths
from slurmkit.pool.worker import module_watch, program_watch
from slurmkit.pool.worker.file_uses import APPENDED, CONNECTED, HANDED_ON, MENTIONED, NAMED, Roots, Watch

_WAYS = {"os.listdir": LISTED, "os.scandir": LISTED, "os.mkdir": WROTE, "os.remove": WROTE, "os.truncate": WROTE}
_EVENTS = {*_WAYS, *"open os.rename os.fork os.system subprocess.Popen sqlite3.connect exec ctypes.dlopen".split()}
_READERS_OF_CODE = ("importlib", "_frozen_importlib", "zipimport", "tokenize", "linecache")
_WORD = re.compile(r"""[^\s<>|;&'"=,()`]+""")
_APPENDED_TO = re.compile(rf""">>\s*["']?({_WORD.pattern})""")

_watches: list[Watch] = []  # the running task's, if it has paths
_unreported: dict[tuple[str, str], FileUse] = {}  # what failed tasks have read, and may have cached
_of_initializers: list[Watch] = []


def _way_of_opening(flags: int) -> str:
    if flags & os.O_APPEND and not flags & os.O_RDWR:
        return APPENDED
    return WROTE if flags & (os.O_WRONLY | os.O_RDWR) else READ


def _paths_in_command(arguments: Any, folder: Any) -> Iterator[tuple[str, str]]:
    """Yield each word that may be a path, with its way. A pattern stands for its whole folder."""
    words = program_watch.words_of(arguments)
    appended = _APPENDED_TO.findall(command := " ".join(words))
    for word in dict.fromkeys([*words, *_WORD.findall(command)]):
        plain, *pattern = re.split(r"[*?\[${]", word, maxsplit=1)
        if path := os.path.dirname(plain) if pattern else plain:
            yield os.path.join(os.fsdecode(folder or ""), path), APPENDED if word in appended else MENTIONED
    if folder and os.path.abspath(folder) != os.getcwd():  # where it would start anyway
        yield os.fsdecode(folder), HANDED_ON


def _paths_in_event(event: str, args: tuple[Any, ...], watch: Watch) -> Iterator[tuple[str, str]]:
    if event == "os.fork":  # the child may use any of them
        yield from ((path, HANDED_ON) for path in watch.given_paths())
    elif event == "sqlite3.connect":
        yield from ((os.fsdecode(args[0]) + suffix, CONNECTED) for suffix in ("", "-wal"))
    elif event == "ctypes.dlopen":
        yield from ((os.fsdecode(args[0]), way) for way in (NAMED, READ) if os.path.isfile(args[0]))
    elif event == "os.system":
        yield from _paths_in_command(args[0], None)
    elif event == "subprocess.Popen":
        yield from _paths_in_command(args[1], args[2])
    else:
        way = _way_of_opening(args[2]) if event == "open" else _WAYS.get(event, WROTE)
        paths = args[: 2 if event == "os.rename" else 1]
        yield from ((os.fsdecode(path), way) for path in paths if isinstance(path, (str, bytes, os.PathLike)))


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (watch := _watches and _watches[0]):
        return
    if event == "exec":
        watch.code_files.add(getattr(args[0], "co_filename", ""))
    elif not str(sys._getframe(1).f_globals.get("__name__")).startswith(_READERS_OF_CODE):
        with suppress(OSError, TypeError, ValueError):  # the call itself will say what is wrong with it
            for path, way in _paths_in_event(event, args, watch):
                watch.note(path, way)
                watch.code_files.update([path] if way == MENTIONED else ())


@functools.cache
def _install_hooks() -> None:
    plain, reduce = pathlib.PurePath.__str__, pathlib.PurePath.__reduce__

    @functools.wraps(plain)
    def as_text(path: pathlib.PurePath) -> str:
        text = plain(path)
        for watch in _watches:
            with suppress(OSError, ValueError):
                watch.note(text, NAMED)
        return text

    @functools.wraps(reduce)
    def as_pickle(path: pathlib.PurePath) -> Any:
        as_text(path)  # it may be for another process
        return reduce(path)

    pathlib.PurePath.__str__ = as_text  # type: ignore[method-assign,assignment]
    pathlib.PurePath.__reduce__ = as_pickle  # type: ignore[method-assign,assignment]
    sys.addaudithook(_on_event)


@contextmanager
def _watching(watch: Watch) -> Iterator[None]:
    _install_hooks()
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.clear()


@functools.lru_cache(maxsize=4)
def _roots_in_the_code(paths: str, _working_folder: str) -> Roots:
    return Roots(split_paths(paths))


def run_task(function: Callable[..., Any], in_the_code: str, own: str, /, *args: Any, **kwargs: Any) -> Any:
    """Return the call's value and its `FileUse`s, or None for those.

    `own` has the paths among its arguments and `in_the_code` the others, as `join_paths` writes them.
    """
    module_watch.begin_task()
    program_watch.begin_task()
    uses = None
    try:
        if not own and not in_the_code:
            value = function(*args, **kwargs)
        else:
            value, uses = _run_watched(lambda: function(*args, **kwargs), own, in_the_code)
    finally:
        if modules := module_watch.end_task():
            _report_later(modules)
    if error := program_watch.interruption():
        _report_later(uses or ())
        raise error
    if _unreported:
        uses = [*(uses or ()), *_unreported.values()]
        _unreported.clear()
    return value, uses


def _run_watched(call: Callable[[], Any], own: str, in_the_code: str) -> tuple[Any, list[FileUse]]:
    watch = Watch(Roots(split_paths(own)), _roots_in_the_code(in_the_code, os.getcwd()))
    while _of_initializers:
        watch.take_over(_of_initializers.pop())
    try:
        with _watching(watch):
            value = call()
    except BaseException:
        _report_later(watch.uses(None))
        raise
    return value, [*watch.uses(value), *module_watch.uses_of_scripts(watch.code_files)]


def _report_later(uses: Iterable[FileUse]) -> None:
    _unreported.update((use[:2], use) for use in uses if use.how != WROTE)


def run_initializer(function: Callable[..., object], /, *args: Any) -> None:
    """What it reads is reported with the next task, which knows the paths that count."""
    module_watch.begin_task()
    with _watching(watch := Watch(Roots(()), Roots([os.sep]))):
        function(*args)
    _report_later(module_watch.end_task())
    _of_initializers.append(watch)


def unwatched(function: object) -> object:
    """Return the user's function, if this is a partial of `run_task` or `run_initializer`."""
    is_watched = type(function) is functools.partial and function.func in (run_task, run_initializer)
    return function.args[0] if is_watched else function  # type: ignore[attr-defined]
