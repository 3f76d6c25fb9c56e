"""The state of installed libraries that the user's code may change, which travels as its own globals do.

That is what the code assigns to, patches or changes in place, and what the libraries' setters do that it calls.
"""

from __future__ import annotations

import abc
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from slurmkit.pool.driver.places import Place, Scope, place_named, place_of, place_within
from slurmkit.pool.driver.statements import Steps, has_a_call, names_among, paths_in, quoted_in, statements_of
from slurmkit.pool.wire.functions import functions_within
from slurmkit.pool.wire.settings import SETTERS
from slurmkit.pool.wire.values import ATOMIC, TABLES

SETTER_DEPTH = 4
_SETTER = re.compile(r"_*(?i:(re)?set|(un)?register|add_|enable|disable|use|configure|install|update|apply|rc\b|rc_)")
_FOR_ONE_PROCESS = re.compile("(?i)thread|seed|device|log|verbos|level|_lock")
_CHANGES_A_TABLE = frozenset("add append clear discard extend insert pop remove setdefault update".split())
# Each process has its own state of these, apart from what `SETTINGS` carries.
_OWN_STATE = frozenset(
    """asyncio atexit concurrent decimal faulthandler fcntl gc importlib locale logging mpmath multiprocessing os pytest
    random resource signal site slurmkit termios threading time tracemalloc tty warnings""".split()
)


class LibraryState(NamedTuple):
    """The attribute `name` of what the attributes `path` lead to from a library's module."""

    module: str
    path: tuple[str, ...]
    name: str
    is_in_place: bool = False  # whether its object is changed, and not replaced
    must_be_named: bool = False  # by a task's code. A mock of `time.sleep` would otherwise stop the worker's own.
    is_opaque: bool = False  # whether it is only a setter that does not show what it sets, as one in C does not


_PANDAS_OPTIONS = LibraryState("pandas._config.config", (), "_global_config", is_in_place=True)
_PANDAS_SETTERS = frozenset({"set_option", "option_context", "options"})


def _is_shared(place: Place) -> bool:
    return bool(place.module) and place.module.partition(".")[0] not in _OWN_STATE


def _attribute_of(owner: Place, name: str) -> Iterator[LibraryState]:
    is_known = bool(owner.module) if owner.is_a_namespace else _is_shared(owner) and type(owner.value) not in ATOMIC
    if is_known and not owner.module.startswith("slurmkit"):
        yield LibraryState(owner.module, owner.path, name)


def _in_place(place: Place) -> Iterator[LibraryState]:
    is_the_interpreters = place.value is sys.modules or place.value is sys.path
    if _is_shared(place) and not place.is_a_namespace and not is_the_interpreters:
        yield LibraryState(place.module, place.path[:-1], place.path[-1], is_in_place=True)


def _assigned(steps: Steps, scope: Scope) -> Iterator[LibraryState]:
    """Yield what `Image.MAX_IMAGE_PIXELS = None`, `constants.g *= 2` or `rcParams["font.size"] = 9` changes."""
    paths, last = list(paths_in(steps)), steps[-1]
    if last.opname == "STORE_GLOBAL":
        yield from _attribute_of(scope.module, last.argval)
    elif last.opname in ("STORE_ATTR", "DELETE_ATTR"):
        owners = [path for path in paths if path[-1] is steps[-2]] or [path[:-1] for path in paths[:1] if path[1:]]
        for path in owners:
            yield from _attribute_of(scope.place_at(path), last.argval)
    is_of_an_item = last.opname == "STORE_ATTR" and steps[-2].opname.startswith("BINARY_")
    if is_of_an_item or last.opname.endswith(("_SUBSCR", "_SLICE")):
        for path in paths:
            if isinstance((place := scope.place_at(path)).value, TABLES):
                yield from _in_place(place)


def _patched(steps: Steps, scope: Scope) -> Iterator[LibraryState]:
    """Yield what `setattr`, `mock.patch` or pytest's `monkeypatch` changes."""
    quoted, places = quoted_in(steps, scope.code), [scope.place_at(path) for path in paths_in(steps)]
    if not names_among(steps).isdisjoint(("dict", "setitem")):
        for table in (*places[1:], *map(place_named, quoted)):
            yield from _in_place(table) if isinstance(table.value, TABLES) else ()
        return
    targets = [(place_named(owner), name) for owner, _, name in (text.rpartition(".") for text in quoted) if owner]
    for owner in places[1:2]:
        public = (
            key for key, it in getattr(owner.value, "__dict__", {}).items() if key[0] != "_" and type(it) in ATOMIC
        )
        named = [text for text in quoted if inspect.getattr_static(owner.value, text, owner) is not owner]
        targets += [(owner, name) for name in named or (public if steps[0].argval == "setattr" else ())]
    for owner, name in targets:
        is_for_a_test = steps[0].argval != "setattr" and _is_pythons_own(owner.module)
        yield from (state._replace(must_be_named=is_for_a_test) for state in _attribute_of(owner, name))


def _is_pythons_own(module: str) -> bool:
    return "-packages" not in str(getattr(sys.modules.get(module), "__file__", ""))


def _set_by(called: Place, owner: Place, arguments: list[Place], depth: int) -> Iterator[LibraryState]:
    """Yield what a call of a library's setter changes, also in a class that it is given."""
    if type(called.value) is MethodType:  # as `calendar.setfirstweekday` is
        owner = place_within(sys.modules.get(called.module), called.value.__self__)
    if owner.module and not owner.is_a_namespace:
        yield from _in_place(owner)
        return
    for function in functions_within(getattr(called.value, "__func__", called.value)) if depth else ():
        if isinstance(function, FunctionType):
            given = (owner, *arguments, *map(place_of, function.__defaults__ or ()))
            for kind in [None, *(each for each in given if each.module and isinstance(each.value, type))]:
                scope = Scope(function.__code__, function.__globals__, kind)
                yield from _changed_by(scope, depth - 1) if _is_shared(scope.module) else ()


def _called(paths: list[Steps], scope: Scope, depth: int) -> Iterator[LibraryState]:
    """Yield what a call of a table's method, or of a setter, changes."""
    path, name = paths[0], paths[0][-1].argval
    is_a_setter = _SETTER.match(name) and not _FOR_ONE_PROCESS.search(name) and name not in SETTERS
    if not is_a_setter and name not in _CHANGES_A_TABLE:
        return
    owner = scope.place_at(path[:-1]) if path[1:] else Place(None)
    if isinstance(owner.value, TABLES):
        yield from _in_place(owner)
    elif is_a_setter and getattr(type(owner.value), name, None) is not abc.ABCMeta.register:  # those travel anyway
        called = scope.place_at(path)
        yield from (found := list(_set_by(called, owner, list(map(scope.place_at, paths[1:])), depth)))
        if not found and not scope.module.module and _is_shared(called):
            yield LibraryState(called.module, called.path[:-1], name, is_opaque=True)


def _changed_by(scope: Scope, depth: int) -> Iterator[LibraryState]:
    is_a_librarys = bool(scope.module.module)
    for steps in statements_of(scope.code):
        names, last, paths = names_among(steps), steps[-1].opname, list(paths_in(steps))
        if last.startswith(("STORE_", "DELETE_")):
            yield from _assigned(steps, scope)
        if names & _PANDAS_SETTERS and any(scope.place_at(path[:1]).module.startswith("pandas") for path in paths):
            yield _PANDAS_OPTIONS
        elif not is_a_librarys and not names.isdisjoint(("patch", "setattr", "setitem")):
            yield from _patched(steps, scope)
        elif paths and has_a_call(steps) and (last == "POP_TOP" or is_a_librarys):
            yield from _called(paths, scope, depth)


def changed_in_libraries(code: CodeType, variables: dict[str, Any]) -> Iterator[LibraryState]:
    """Yield what the user's code may change, with the bodies of its classes."""
    yield from _changed_by(Scope(code, variables), SETTER_DEPTH)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and not inner.co_flags & inspect.CO_OPTIMIZED:
            yield from changed_in_libraries(inner, variables)
