"""Noticing the user's modules that a task reaches by a name in its data, as through a pickle or a YAML tag.

A worker may have imported such a module for an earlier task, so the ways of looking one up are watched too.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from slurmkit.pool.wire.file_states import ELSEWHERE, IMPORTED, FileUse
from slurmkit.pool.wire.pickler import is_own_file

# These look a module up to write a name, or for the pool itself.
_NOT_FOR_DATA = ("pickle", "cloudpickle", "dill", "joblib.externals.cloudpickle", "slurmkit.")

_own_files: dict[str, str] = {}  # by module
_reached: set[str] = set()
_modules_seen = [0]


def _find_own_modules() -> list[str]:
    """Return those of the user's modules that were imported since the last call."""
    _modules_seen[0] = len(sys.modules)
    files = {name: str(getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items())}
    new = [name for name in files.keys() - _own_files.keys() if is_own_file(files[name]) and not _is_the_pools(name)]
    _own_files.update({name: files[name] for name in new})
    if new:
        _install_hooks()
    return new


def _is_the_pools(name: str) -> bool:
    return name.partition(".")[0] in ("__main__", "__mp_main__", "slurmkit")


def begin_task() -> None:
    if len(sys.modules) != _modules_seen[0]:
        _find_own_modules()
    _reached.clear()


def end_task() -> list[FileUse]:
    """Return a use for each of the user's modules that the task has imported or looked up."""
    if len(sys.modules) != _modules_seen[0]:
        _reached.update(_find_own_modules())
    return [FileUse(ELSEWHERE, os.path.relpath(_own_files[name]), IMPORTED, name) for name in _reached]


def uses_of_scripts(paths: Iterable[str]) -> list[FileUse]:
    """Return a use for each that is Python code of the user's, unless the task has imported it as a module."""
    scripts = {path for path in map(os.path.abspath, paths) if is_own_file(path) and os.path.isfile(path)}
    if scripts and len(sys.modules) != _modules_seen[0]:
        _reached.update(_find_own_modules())
    scripts -= {file for name, file in _own_files.items() if name in _reached}
    return [FileUse(ELSEWHERE, os.path.relpath(path), IMPORTED, "") for path in sorted(scripts)]


def _note(name: str, caller: FrameType) -> None:
    """The journal reads the user's own code, so only what a library looks up is news."""
    while caller.f_back and str(caller.f_globals.get("__name__")).startswith("importlib"):
        caller = caller.f_back
    module = str(caller.f_globals.get("__name__"))
    if not (module == "__main__" or module in _own_files or module.startswith(_NOT_FOR_DATA)):
        _reached.add(name)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "pickle.find_class" and args[0] in _own_files:
        _reached.add(args[0])


@functools.cache
def _install_hooks() -> None:
    bootstrap: Any = importlib._bootstrap
    plain_import, plain_by_name = builtins.__import__, bootstrap._gcd_import

    @functools.wraps(plain_import)
    def watched_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module = plain_import(name, globals, locals, fromlist, level)
        if name in _own_files and fromlist != []:  # C code gives an empty list, as it does to pickle a class
            _note(name, sys._getframe(1))
        elif name == "yaml":
            _watch_yaml()
        return module

    def watched_by_name(*args: Any, **kwargs: Any) -> Any:
        if (name := getattr(module := plain_by_name(*args, **kwargs), "__name__", "")) in _own_files:
            _note(name, sys._getframe(1))
        return module

    builtins.__import__, bootstrap._gcd_import = watched_import, watched_by_name
    sys.addaudithook(_on_event)
    _watch_yaml()


def _watch_yaml() -> None:
    """PyYAML's `FullLoader` imports nothing, and takes a module from `sys.modules`."""
    if constructor := getattr(sys.modules.get("yaml.constructor"), "FullConstructor", None):
        for method in ("find_python_name", "find_python_module"):
            if not hasattr(find := getattr(constructor, method), "__wrapped__"):
                setattr(constructor, method, _noting_its_name(find))


def _noting_its_name(find: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find)
    def watched(loader: object, name: str, *args: Any, **kwargs: Any) -> Any:
        _reached.update({name, name.rpartition(".")[0]} & _own_files.keys())
        return find(loader, name, *args, **kwargs)

    return watched
