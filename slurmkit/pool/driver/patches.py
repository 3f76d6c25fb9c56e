"""The state of installed libraries that the user's code may change, which travels as its own globals do.

That is what the code assigns to, patches or changes in place, and what the libraries' functions write that it calls.
"""

from __future__ import annotations

import abc
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from slurmkit.pool.driver.code import is_users
from slurmkit.pool.driver.library_writes import (
    LibraryChange,
    LibraryState,
    UnsentCall,
    assigned,
    attribute_of,
    changed_by_a_method,
    in_place,
    is_shared,
    tables_among,
    written_by_call,
)
from slurmkit.pool.driver.places import Place, Scope, called_with, place_named, place_of, place_within
from slurmkit.pool.driver.statements import (
    BINDINGS,
    Steps,
    constants_in,
    enters_a_block,
    follow,
    has_a_call,
    names_among,
    paths_in,
    quoted_in,
    statements_of,
    statements_using,
)
from slurmkit.pool.wire.functions import functions_within
from slurmkit.pool.wire.pickler import is_installed_file
from slurmkit.pool.wire.settings import SETTERS, SETTINGS
from slurmkit.pool.wire.values import ATOMIC

SETTER_DEPTH = 4
# A name adds to what the code shows: a setter is followed further, and is warned of if nothing is found.
_SETTER = re.compile(
    r"_*(?i:(re)?set(?!tings)|(un)?register|add_|enable|disable|use|configure|install|update|apply|errstate|rc\b|rc_)"
)
# Nor is a call of one of these passed over in silence, though no code shows what it does.
_STARTER = re.compile("(?i)init|load_|start|connect|switch_|activate|cache_clear")
_FOR_ONE_PROCESS = re.compile("(?i)thread|seed|device|logg|log_?(level|file)|_log$|verbos|^(setlevel|ion|ioff)$|_lock")
_PATCHERS = ("patch", "parametrize", "setattr", "delattr", "setitem", "delitem")
_FOR_TASKS = ("submit", "map", "delayed", "Executor")
_BINDINGS = (*BINDINGS, "STORE_FAST", "STORE_DEREF")


def _patched(steps: Steps, scope: Scope) -> Iterator[LibraryState]:
    """Yield what `setattr`, `mock.patch` or pytest's `monkeypatch` changes. A test's parameter may name it."""
    quoted, places = quoted_in(steps, scope.code), [scope.place_at(path) for path in paths_in(steps)]
    if not names_among(steps).isdisjoint(("dict", "setitem", "delitem")):
        yield from tables_among((*places[1:], *map(place_named, quoted)))
        return
    is_a_mock = steps[0].argval not in ("setattr", "delattr")
    targets = [(place_named(owner), name) for owner, _, name in (text.rpartition(".") for text in quoted) if owner]
    for owner in places[1:2] if names_among(steps) & {"object", "multiple", "setattr", "delattr"} else ():
        attributes = getattr(owner.value, "__dict__", {})
        public = [name for name, value in attributes.items() if name[0] != "_" and type(value) in ATOMIC]
        named = [text for text in quoted if text.isidentifier()]
        targets += [(owner, name) for name in named or public]
    for owner, name in targets:
        is_pythons_own = not is_installed_file(str(getattr(sys.modules.get(owner.module), "__file__", "")))
        must_be_named = is_a_mock and is_pythons_own and type(owner.attribute(name).value) not in ATOMIC - {type(None)}
        yield from (state._replace(must_be_named=must_be_named) for state in attribute_of(owner, name))


def _set_by(called: Place, owner: Place, arguments: list[Place], depth: int) -> Iterator[LibraryChange]:
    """Yield what a call of a library's setter changes, also in a class that it is given."""
    if type(called.value) is MethodType:  # as `calendar.setfirstweekday` is
        owner = place_within(sys.modules.get(called.module), called.value.__self__)
    if owner.module and not owner.is_a_namespace:
        yield from in_place(owner)
        return
    for function in functions_within(getattr(called.value, "__func__", called.value)) if depth else ():
        if isinstance(function, FunctionType):
            given = (owner, *arguments, *map(place_of, function.__defaults__ or ()))
            for kind in [Place(None), *(each for each in given if each.module and isinstance(each.value, type))]:
                scope = called_with(function, kind)
                yield from _changed_by(scope, depth - 1) if is_shared(scope.module) else ()


def _travels_anyway(path: Steps, scope: Scope) -> bool:
    """Whether what it names is a setter of `SETTINGS` or of a process's own state, or registers a subclass."""
    name, owner = path[-1].argval, scope.place_at(path[:-1]) if path[1:] else Place(None)
    is_a_registration = getattr(type(owner.value), name, None) is abc.ABCMeta.register
    is_a_setting = f"{scope.place_at(path).module}.{name}" in SETTERS
    return is_a_registration or is_a_setting or bool(_FOR_ONE_PROCESS.search(name))


def _set_by_name(steps: Steps, scope: Scope, depth: int) -> Iterator[LibraryChange]:
    """Yield what a call of a table's method, or of a function that is named as a setter, changes."""
    path, *arguments = paths_in(steps)
    yield from changed_by_a_method(steps, scope)
    if _SETTER.match(path[-1].argval) and not _travels_anyway(path, scope):
        owner = scope.place_at(path[:-1]) if path[1:] else Place(None)
        yield from _set_by(scope.place_at(path), owner, list(map(scope.place_at, arguments)), depth)


def _module_of(value: Any) -> str:
    """Name the module that it is, or that defines it or its class. No code runs for that, as a proxy's may raise."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(follow(value, ["__name__"]))
    is_code = kind in (FunctionType, MethodType) or issubclass(kind, type)
    return str(getattr(value if is_code else kind, "__module__", ""))


@functools.cache
def _libraries_of(module: str) -> list[str]:
    """Name the libraries that a module has imported, less those whose settings travel however they were made."""
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    names = {_module_of(each) for each in values}
    packages = {name.partition(".")[0] for name in names} - {setting.module for setting in SETTINGS.values()}
    return sorted(name for name in packages if is_installed_file(str(follow(sys.modules.get(name), ["__file__"]))))


def _written_by(path: Steps, steps: Steps, scope: Scope, is_for_effect: bool) -> Iterator[LibraryChange]:
    """Yield what the code of a library's function writes, if that is all that it does. Otherwise yield the call."""
    called, name = scope.place_at(path), path[-1].argval
    if called.value is None or _travels_anyway(path, scope):
        return
    writes = written_by_call(path, scope)
    # A `with` block that has no `as` is there only for what it changes.
    is_meant_to = is_shared(called) and (_SETTER.match(name) or _STARTER.match(name) or enters_a_block(steps))
    if writes.states and not writes.does_more:
        yield from writes.states
    elif writes.keeps_an_argument or (is_for_effect and (is_meant_to or writes.is_its_purpose)):
        arguments = repr(sorted({*names_among(steps), *map(repr, constants_in(steps, scope.code))}))
        packages = sorted({state.module.partition(".")[0] for state in writes.states})
        others = _libraries_of(_module_of(called.value))
        yield UnsentCall(called.module or packages[0], called.path[:-1], name, arguments, (*packages, *others))


def _called(steps: Steps, scope: Scope, depth: int, is_for_effect: bool) -> Iterator[LibraryChange]:
    """Yield what the calls in a statement of the user's change."""
    first, *others = paths_in(steps)
    is_in_c = isinstance(scope.place_at(first).value, BuiltinFunctionType)
    is_for_effect |= is_in_c and first[-1].argval.startswith("set_")  # it may return the old value
    yield from (found := list(_set_by_name(steps, scope, depth)) if is_for_effect else [])
    yield from () if found else _written_by(first, steps, scope, is_for_effect)
    for path in others if names_among(steps).isdisjoint(_FOR_TASKS) else ():
        yield from _written_by(path, steps, scope, is_for_effect=False)


def _through_other_names(steps: Steps, target: str, scope: Scope, depth: int) -> Iterator[LibraryChange]:
    """Yield what the user's code may change through a variable or a parameter that a statement gives a value."""
    paths = (path[:-1] if path[1:] and path[-1].argval in ("items", "values") else path for path in paths_in(steps))
    places = list(map(scope.place_at, paths))
    function = places[0].value if has_a_call(steps) and places else None
    is_passed = isinstance(function, FunctionType) and is_users(function.__globals__)
    if is_passed or (target and (steps[-1].opname == "FOR_ITER" or not has_a_call(steps))):
        given = [each for each in places if is_shared(each) and type(each.value) not in (*ATOMIC, FunctionType)]
        yield from tables_among(given)
        for place in given if depth else ():
            if is_passed and function:
                yield from _changed_by(called_with(function, place), depth - 1)
            elif not scope.given:
                yield from _changed_by(scope.with_alias(target, place), depth - 1)


def _changed_at(index: int, scope: Scope, depth: int) -> Iterator[LibraryChange]:
    """Yield what one statement of the scope's code may change."""
    is_a_librarys, statements = bool(scope.module.module), statements_of(scope.code)
    steps = statements[index]
    names, last, calls = names_among(steps), steps[-1].opname, has_a_call(steps) and any(paths_in(steps))
    if last.startswith(("STORE_", "DELETE_")):
        yield from assigned(steps, scope)
    if is_a_librarys:
        yield from _set_by_name(steps, scope, depth) if calls else ()
        return
    store = statements[index + 1][-1] if last == "FOR_ITER" and statements[index + 1 : index + 2] else steps[-1]
    yield from _through_other_names(steps, store.argval if store.opname in _BINDINGS else "", scope, depth)
    if not names.isdisjoint(_PATCHERS):
        yield from _patched(steps, scope)
    elif calls:
        kinds = {step.opname for step in steps}
        is_a_decorator = "register" in " ".join(names) and "MAKE_FUNCTION" in kinds
        yield from _called(steps, scope, depth, last == "POP_TOP" or is_a_decorator)


def _changed_by(scope: Scope, depth: int) -> Iterator[LibraryChange]:
    indexes: Iterable[int] = range(len(statements_of(scope.code)))
    if scope.given and not scope.module.module:  # the user's other statements are read without it
        indexes = sorted({index for name in scope.given for index in statements_using(scope.code).get(name, ())})
    for index in indexes:
        yield from _changed_at(index, scope, depth)


def changed_in_libraries(code: CodeType, variables: dict[str, Any]) -> Iterator[tuple[int, LibraryChange]]:
    """Yield what the user's code may change, with its classes, and its functions that a test's fixture may be.

    Each change comes with the offset of its statement, or with 0 if it is in such inner code.
    """
    scope = Scope(code, variables)
    for index, steps in enumerate(statements_of(code)):
        yield from ((steps[-1].offset, change) for change in _changed_at(index, scope, SETTER_DEPTH))
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        is_a_class = not inner.co_flags & inspect.CO_OPTIMIZED
        if is_a_class or "patch" in inner.co_names or "monkeypatch" in inner.co_varnames:
            yield from ((0, change) for _, change in changed_in_libraries(inner, variables))
