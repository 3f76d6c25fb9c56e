"""The state of installed libraries that the user's code may change, which travels as its own globals do.

That is what the code assigns to, patches or changes in place, and what the libraries' setters do that it calls.
"""

from __future__ import annotations

import abc
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import is_users
from slurmkit.pool.driver.places import Place, Scope, called_with, place_named, place_of, place_within
from slurmkit.pool.driver.statements import (
    BINDINGS,
    Steps,
    constants_in,
    has_a_call,
    names_among,
    paths_in,
    quoted_in,
    statements_of,
    statements_using,
)
from slurmkit.pool.wire.functions import functions_within
from slurmkit.pool.wire.settings import SETTERS
from slurmkit.pool.wire.values import ATOMIC, TABLES

SETTER_DEPTH = 4
_SETTER = re.compile(
    r"_*(?i:(re)?set(?!tings)|(un)?register|add_|enable|disable|use|configure|install|update|apply|errstate|rc\b|rc_)"
)
# What these leave behind may claim a start that a worker has not made, so it is warned of and not sent.
_STARTER = re.compile("(?i)init|load_|start|connect|switch_|activate")
_FOR_ONE_PROCESS = re.compile("(?i)thread|seed|device|log|verbos|level|_lock")
_CHANGES_A_TABLE = frozenset("add append clear discard extend insert pop remove setdefault update".split())
_PATCHERS = ("patch", "parametrize", "setattr", "delattr", "setitem", "delitem")
_BINDINGS = (*BINDINGS, "STORE_FAST", "STORE_DEREF")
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
    call: str = ""  # with its arguments, if it is only a call whose effect cannot travel, as that of a setter in C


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


def _tables_among(places: Iterable[Place]) -> Iterator[LibraryState]:
    for place in places:
        yield from _in_place(place) if isinstance(place.value, TABLES) else ()


def _returned_by(getter: Place) -> Iterator[Place]:
    """Yield the globals that a library's function returns."""
    if getter.module and isinstance(function := getter.value, FunctionType):
        scope = Scope(function.__code__, function.__globals__)
        returns = (steps for steps in statements_of(scope.code) if steps[-1].opname == "RETURN_VALUE")
        yield from (scope.place_at(path) for steps in returns if not has_a_call(steps) for path in paths_in(steps))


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
        for place in map(scope.place_at, paths):
            yield from _tables_among([place, *_returned_by(place)])


def _patched(steps: Steps, scope: Scope) -> Iterator[LibraryState]:
    """Yield what `setattr`, `mock.patch` or pytest's `monkeypatch` changes. A test's parameter may name it."""
    quoted, places = quoted_in(steps, scope.code), [scope.place_at(path) for path in paths_in(steps)]
    if not names_among(steps).isdisjoint(("dict", "setitem", "delitem")):
        yield from _tables_among((*places[1:], *map(place_named, quoted)))
        return
    is_a_mock = steps[0].argval not in ("setattr", "delattr")
    targets = [(place_named(owner), name) for owner, _, name in (text.rpartition(".") for text in quoted) if owner]
    for owner in places[1:2] if names_among(steps) & {"object", "multiple", "setattr", "delattr"} else ():
        attributes = getattr(owner.value, "__dict__", {})
        public = [name for name, value in attributes.items() if name[0] != "_" and type(value) in ATOMIC]
        named = [text for text in quoted if text.isidentifier()]
        targets += [(owner, name) for name in named or public]
    for owner, name in targets:
        is_pythons_own = "-packages" not in str(getattr(sys.modules.get(owner.module), "__file__", ""))
        must_be_named = is_a_mock and is_pythons_own and type(owner.attribute(name).value) not in ATOMIC - {type(None)}
        yield from (state._replace(must_be_named=must_be_named) for state in _attribute_of(owner, name))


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
            for kind in [Place(None), *(each for each in given if each.module and isinstance(each.value, type))]:
                scope = called_with(function, kind)
                yield from _changed_by(scope, depth - 1) if _is_shared(scope.module) else ()


def _called(steps: Steps, scope: Scope, depth: int) -> Iterator[LibraryState]:
    """Yield what a call of a table's method, or of a setter, changes."""
    path, *arguments = paths_in(steps)
    name = path[-1].argval
    if not _CHANGES_A_TABLE.isdisjoint(names_among(steps)):  # also that of an item, as in `table["a"].append(1)`
        yield from _tables_among([scope.place_at(path[:-1] if name in _CHANGES_A_TABLE and path[1:] else path)])
    if not (_SETTER.match(name) or _STARTER.match(name)) or _FOR_ONE_PROCESS.search(name):
        return
    called, owner = scope.place_at(path), scope.place_at(path[:-1]) if path[1:] else Place(None)
    is_a_registration = getattr(type(owner.value), name, None) is abc.ABCMeta.register
    if f"{called.module}.{name}" not in SETTERS and not is_a_registration:  # those travel anyway
        given = list(map(scope.place_at, arguments))
        yield from (found := list(_set_by(called, owner, given, depth)) if _SETTER.match(name) else [])
        if not found and not scope.module.module and called.value is not None and _is_shared(called):
            call = repr(sorted({*names_among(steps), *map(repr, constants_in(steps, scope.code))}))
            yield LibraryState(called.module, called.path[:-1], name, call=call)


def _through_other_names(steps: Steps, target: str, scope: Scope, depth: int) -> Iterator[LibraryState]:
    """Yield what the user's code may change through a variable or a parameter that a statement gives a value."""
    paths = (path[:-1] if path[1:] and path[-1].argval in ("items", "values") else path for path in paths_in(steps))
    places = list(map(scope.place_at, paths))
    function = places[0].value if has_a_call(steps) and places else None
    is_passed = isinstance(function, FunctionType) and is_users(function.__globals__)
    if is_passed or (target and (steps[-1].opname == "FOR_ITER" or not has_a_call(steps))):
        given = [each for each in places if _is_shared(each) and type(each.value) not in (*ATOMIC, FunctionType)]
        yield from _tables_among(given)
        for place in given if depth else ():
            if is_passed and function:
                yield from _changed_by(called_with(function, place), depth - 1)
            elif not scope.given:
                yield from _changed_by(scope.with_alias(target, place), depth - 1)


def _changed_by(scope: Scope, depth: int) -> Iterator[LibraryState]:
    is_a_librarys, statements = bool(scope.module.module), statements_of(scope.code)
    indexes: Iterable[int] = range(len(statements))
    if scope.given and not is_a_librarys:  # the others are read without it
        indexes = sorted({index for name in scope.given for index in statements_using(scope.code).get(name, ())})
    for index in indexes:
        steps = statements[index]
        names, last, paths = names_among(steps), steps[-1].opname, list(paths_in(steps))
        if last.startswith(("STORE_", "DELETE_")):
            yield from _assigned(steps, scope)
        if not is_a_librarys:
            store = statements[index + 1][-1] if last == "FOR_ITER" and statements[index + 1 : index + 2] else steps[-1]
            yield from _through_other_names(steps, store.argval if store.opname in _BINDINGS else "", scope, depth)
        is_a_decorator = "register" in " ".join(names) and any(step.opname == "MAKE_FUNCTION" for step in steps)
        if names & _PANDAS_SETTERS and any(scope.place_at(path[:1]).module.startswith("pandas") for path in paths):
            yield _PANDAS_OPTIONS
        elif not is_a_librarys and not names.isdisjoint(_PATCHERS):
            yield from _patched(steps, scope)
        elif paths and has_a_call(steps) and (last == "POP_TOP" or is_a_decorator or is_a_librarys):
            yield from _called(steps, scope, depth)


def changed_in_libraries(code: CodeType, variables: dict[str, Any]) -> Iterator[LibraryState]:
    """Yield what the user's code may change, with its classes, and its functions that a test's fixture may be."""
    yield from _changed_by(Scope(code, variables), SETTER_DEPTH)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        is_a_class = not inner.co_flags & inspect.CO_OPTIMIZED
        if is_a_class or "patch" in inner.co_names or "monkeypatch" in inner.co_varnames:
            yield from changed_in_libraries(inner, variables)
