"""What a statement, or a call of a library's function, writes in an installed library, as far as its bytecode shows."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import NamedTuple, Union

from slurmkit.pool.driver.places import Place, Scope, place_named, place_of, place_within
from slurmkit.pool.driver.statements import (
    GLOBALS,
    Steps,
    enters_a_block,
    has_a_call,
    locals_in,
    names_among,
    paths_in,
    statements_of,
)
from slurmkit.pool.wire.functions import CachedFunction, functions_within
from slurmkit.pool.wire.settings import HOLDERS
from slurmkit.pool.wire.values import ATOMIC, TABLES

HELPER_DEPTH = 3
CHANGES_A_TABLE = frozenset("add append clear discard extend insert pop remove setdefault update".split())
_REMOVERS = frozenset({"clear", "discard", "pop", "remove"})
_REPORTERS = ("warn", "warning", "info", "debug")
_RUNS_ANYTHING = {"__import__", "eval", "exec", "open"}
_HARMLESS = {*dir(str), *dir(dict), *dir(builtins), *CHANGES_A_TABLE, *_REPORTERS} - _RUNS_ANYTHING
# Each process has its own state of these, apart from what `SETTINGS` carries.
_OWN_STATE = frozenset(
    """asyncio atexit concurrent contextlib decimal faulthandler fcntl gc importlib locale logging mpmath
    multiprocessing os pytest random resource signal site slurmkit termios threading time tracemalloc tty
    typing typing_extensions warnings""".split()
)


class LibraryState(NamedTuple):
    """The attribute `name` of what the attributes `path` lead to from a library's module."""

    module: str
    path: tuple[str, ...]
    name: str
    is_in_place: bool = False  # whether its object is changed, and not replaced
    must_be_named: bool = False  # by a task's code. A mock of `time.sleep` would otherwise stop the worker's own.


class UnsentCall(NamedTuple):
    """A call of a library's function whose effect cannot travel, as that of a setter in C."""

    module: str
    path: tuple[str, ...]
    name: str
    arguments: str  # so that an initializer's call excuses only its like
    packages: tuple[str, ...] = ()  # in which it may write, as seaborn does in matplotlib


LibraryChange = Union[LibraryState, UnsentCall]


class Writes(NamedTuple):
    """What a library's function writes in its library."""

    states: frozenset[LibraryState] = frozenset()
    keeps_an_argument: bool = False  # there. A cache keeps only what was computed from one.
    is_its_purpose: bool = False  # it writes in its own code, or in a helper that it always calls
    does_more: bool = False  # that the bytecode does not show, so a flag among the states may be untrue of a worker


def is_shared(place: Place) -> bool:
    """Whether it is in a library whose state follows the driver's, and is not among `SETTINGS`."""
    is_a_setting = ".".join((place.module, *place.path)).startswith(HOLDERS)
    return bool(place.module) and place.module.partition(".")[0] not in _OWN_STATE and not is_a_setting


def attribute_of(owner: Place, name: str) -> Iterator[LibraryState]:
    is_known = bool(owner.module) if owner.is_a_namespace else is_shared(owner) and type(owner.value) not in ATOMIC
    if is_known and not owner.module.startswith("slurmkit"):
        yield LibraryState(owner.module, owner.path, name)


def in_place(place: Place) -> Iterator[LibraryState]:
    is_the_interpreters = place.value is sys.modules or place.value is sys.path
    if is_shared(place) and not place.is_a_namespace and not is_the_interpreters:
        yield LibraryState(place.module, place.path[:-1], place.path[-1], is_in_place=True)


def tables_among(places: Iterable[Place]) -> Iterator[LibraryState]:
    for place in places:
        yield from in_place(place) if isinstance(place.value, TABLES) else ()


def _returned_by(getter: Place) -> Iterator[Place]:
    """Yield the globals that a library's function returns."""
    if getter.module and isinstance(function := getter.value, FunctionType):
        scope = Scope(function.__code__, function.__globals__)
        returns = (steps for steps in statements_of(scope.code) if steps[-1].opname == "RETURN_VALUE")
        yield from (scope.place_at(path) for steps in returns if not has_a_call(steps) for path in paths_in(steps))


def assigned(steps: Steps, scope: Scope) -> Iterator[LibraryState]:
    """Yield what `Image.MAX_IMAGE_PIXELS = None`, `constants.g *= 2` or `rcParams["font.size"] = 9` changes."""
    paths, last = list(paths_in(steps)), steps[-1]
    if last.opname == "STORE_GLOBAL":
        yield from attribute_of(scope.module, last.argval)
    elif last.opname in ("STORE_ATTR", "DELETE_ATTR"):
        owners = [path for path in paths if path[-1] is steps[-2]] or [path[:-1] for path in paths[:1] if path[1:]]
        for path in owners:
            yield from attribute_of(scope.place_at(path), last.argval)
    is_of_an_item = last.opname == "STORE_ATTR" and steps[-2].opname.startswith("BINARY_")
    if is_of_an_item or last.opname.endswith(("_SUBSCR", "_SLICE")):
        is_augmented = any(step.opname.startswith(("SWAP", "ROT_")) for step in steps)
        if scope.module.module and last.opname == "STORE_SUBSCR" and not is_augmented:  # less the value and the key
            paths = [path for path in paths if path[0] is not steps[0] and path[-1] is not steps[-2]]
        for place in map(scope.place_at, paths):
            yield from tables_among([place, *_returned_by(place)])


def changed_by_a_method(steps: Steps, scope: Scope) -> Iterator[LibraryState]:
    """Yield the table that `table.clear()` or `table["a"].append(1)` changes."""
    if not CHANGES_A_TABLE.isdisjoint(names_among(steps)) and (path := next(paths_in(steps), None)):
        table = path[:-1] if path[-1].argval in CHANGES_A_TABLE and path[1:] else path
        yield from tables_among([scope.place_at(table)])


def _written_by_statement(steps: Steps, scope: Scope, paths: list[Steps]) -> Iterator[LibraryState]:
    if steps[-1].opname.startswith(("STORE_", "DELETE_")):
        yield from assigned(steps, scope)
    if has_a_call(steps):
        yield from changed_by_a_method(steps, scope)
    names = [step.argval for step in paths[0]] if paths and has_a_call(steps) else [""]
    if names == ["setattr"] and paths[1:]:
        yield from _any_attribute_of(scope.place_at(paths[1]))
    elif names[1:] and names[-1] in ("set", "cache_clear"):
        owner = scope.place_at(paths[0][:-1])
        yield from in_place(owner) if isinstance(owner.value, (ContextVar, CachedFunction)) else ()
    if "globals" in names_among(steps) and (steps[-1].opname == "STORE_SUBSCR" or "update" in names_among(steps)):
        yield from _any_attribute_of(scope.module)


def _any_attribute_of(owner: Place) -> Iterator[LibraryState]:
    """Yield what an assignment to a computed name may change. In a module or class, that is a public value."""
    yield from in_place(owner)
    for name, value in list(vars(owner.value).items()) if owner.is_a_namespace else ():
        yield from attribute_of(owner, name) if type(value) in ATOMIC and not name.startswith("_") else ()


def _may_do_more(path: Steps, place: Place) -> bool:
    """Whether calling it could have an effect, other than to print or to change a table."""
    name, value = path[-1].argval, place.value
    if name in _HARMLESS or (path[0].argval in _HARMLESS and path[0].opname in GLOBALS):
        return False
    is_an_error = isinstance(value, type) and issubclass(value, BaseException)
    is_unknown = value is None and (bool(path[1:]) or name in vars(builtins))  # as a C function is until its first use
    return is_unknown or (callable(value) and not is_an_error)


def _joined(several: Iterable[Writes]) -> Writes:
    states, *flags = zip(Writes(), *several)
    return Writes(frozenset[LibraryState]().union(*states), *map(any, flags))


class _Reader:
    """Reads one function of a library's. `owner` is the library's object or class, if the function is its method."""

    def __init__(self, function: FunctionType, owner: Place, depth: int) -> None:
        code, self._depth = function.__code__, depth
        starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        self._arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred])
        self._places = {code.co_varnames[0]: owner} if owner.module and code.co_argcount else {}
        self._scope = Scope(code, function.__globals__)
        self._scope.given = self._places
        self._consulted: set[str] = set()  # the names in what it has tested, returned or looked up so far
        self._branch_ends = 0  # the offset up to which a jump may skip the code
        self._last_value = Steps()  # the last statement that computed one
        returns = (steps for steps in statements_of(code) if steps[-1].opname == "RETURN_VALUE")
        gives_a_value = code.co_name == "__init__" or any(any(paths_in(steps)) for steps in returns)
        self._is_a_getter = gives_a_value or depth < HELPER_DEPTH

    def read(self) -> Iterator[Writes]:
        loop = Steps()
        for steps in statements_of(self._scope.code):
            last = steps[-1].opname
            if "JUMP_IF" in last or last == "RETURN_VALUE" or (last == "STORE_FAST" and steps[2:]):
                self._consulted |= names_among(steps)
            yield from self._writes_of(steps)
            self._last_value = steps if steps[1:] else self._last_value
            if last == "STORE_FAST":
                self._note_alias(steps[-1].argval, loop or ([] if has_a_call(steps) else steps))
            else:
                loop = steps if last == "FOR_ITER" else []
            if last.startswith(("JUMP", "POP_JUMP")):
                self._branch_ends = max(self._branch_ends, steps[-1].argval)

    def _note_alias(self, name: str, source: Steps) -> None:
        """Note a variable that is another name for an argument or a table, or for one of their items."""
        if not self._arguments.isdisjoint(locals_in(source)):
            self._arguments.add(name)
        for path in paths_in(source):
            place = self._scope.place_at(path[:-1] if path[1:] and path[-1].argval in ("items", "values") else path)
            if is_shared(place) and type(place.value) not in ATOMIC:
                self._places[name] = place

    def _keeps_an_argument(self, steps: Steps) -> bool:
        """Whether what the statement stores is an argument. It is not in `cache[key] = compute(key)`."""
        used, last = self._used_by(steps), steps[-1].opname
        is_computed = last == "STORE_SUBSCR" and (has_a_call(steps) or used <= locals_in(steps[-2:]))
        removes = last.startswith("DELETE_") or not _REMOVERS.isdisjoint(names_among(steps))
        return bool(used) and used <= self._arguments and not is_computed and not removes

    def _used_by(self, steps: Steps) -> set[str]:
        """Name the locals that it reads. A lone store is a later target of `old, value = value, new`."""
        return locals_in(steps if steps[1:] else self._last_value) - self._places.keys()

    def _is_a_cache(self, states: Iterable[LibraryState]) -> bool:
        """Whether a getter has looked at these before it fills them, as it will in each worker."""
        return self._is_a_getter and any(state.name in self._consulted for state in states)

    def _writes_of(self, steps: Steps) -> Iterator[Writes]:
        scope, paths, is_always_run = self._scope, list(paths_in(steps)), steps[0].offset >= self._branch_ends
        yield Writes(does_more=any(step.opname == "IMPORT_NAME" for step in steps))
        if states := frozenset(it for it in _written_by_statement(steps, scope, paths) if not it.name.startswith("__")):
            is_its_purpose = (is_always_run or not self._is_a_getter) and not self._is_a_cache(states)
            yield Writes(states, self._keeps_an_argument(steps), is_its_purpose)
        if has_a_call(steps) and paths:
            is_for_effect = steps[-1].opname in ("POP_TOP", "RETURN_VALUE") and not enters_a_block(steps)
            if is_followed := self._depth and is_for_effect and functions_at(paths[0], scope):
                inner = written_by_call(paths[0], scope, self._depth - 1)
                keeps = inner.keeps_an_argument and not self._arguments.isdisjoint(self._used_by(steps))
                is_its_purpose = inner.is_its_purpose and is_always_run and not self._is_a_cache(inner.states)
                yield inner._replace(keeps_an_argument=keeps, is_its_purpose=is_its_purpose)
            others = paths[1:] if is_followed else paths
            yield Writes(does_more=any(_may_do_more(path, scope.place_at(path)) for path in others))


def functions_at(path: Steps, scope: Scope) -> list[FunctionType]:
    """List the Python functions that a call runs, with their decorators. A class may be that of a `with` block."""
    called = scope.place_at(path)
    parts = map(called.attribute, ("__init__", "__enter__")) if isinstance(called.value, type) else [called]
    values = (part.value.__func__ if type(part.value) is MethodType else part.value for part in parts)
    return [each for value in values for each in functions_within(value) if type(each) is FunctionType]


@functools.lru_cache(maxsize=4096)
def _writes_of(function: FunctionType, module: str, path: tuple[str, ...], depth: int) -> Writes:
    if not is_shared(place_named(str(function.__globals__.get("__name__")))):
        return Writes()
    try:
        return _joined(_Reader(function, place_of(sys.modules.get(module)).follow(path), depth).read())
    except Exception:  # a library's proxy, such as Flask's `request`, may raise at any look
        return Writes(does_more=True)


def written_by_call(path: Steps, scope: Scope, depth: int = HELPER_DEPTH) -> Writes:
    """Read a library's function, and those that it calls for their effect."""
    if not (functions := functions_at(path, scope)):
        return Writes()
    called, owner = scope.place_at(path), scope.place_at(path[:-1]) if path[1:] else Place(None)
    if type(called.value) is MethodType:
        owner = place_within(sys.modules.get(called.module), called.value.__self__)
    is_on_a_class = isinstance(owner.value, type) and type(called.value) in (classmethod, MethodType)
    is_on_an_object = not owner.is_a_namespace and type(called.value) in (FunctionType, MethodType)
    owner = owner if is_shared(owner) and (is_on_a_class or is_on_an_object) else Place(None)
    return _joined(_writes_of(function, owner.module, owner.path, depth) for function in functions)
