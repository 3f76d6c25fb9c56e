"""What the statements of the driver's code may do to globals, as far as their bytecode shows."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import IN_A_QUERY, is_own, is_users
from slurmkit.pool.driver.library_writes import LibraryChange, LibraryState
from slurmkit.pool.driver.patches import changed_in_libraries
from slurmkit.pool.driver.places import is_a_librarys
from slurmkit.pool.driver.statements import (
    BINDINGS,
    GLOBALS,
    NAMED,
    Steps,
    follow,
    has_a_call,
    locals_in,
    names_among,
    paths_in,
    quoted_in,
    statements_of,
)
from slurmkit.pool.wire.functions import functions_within
from slurmkit.pool.wire.values import ATOMIC

CALL_DEPTH = 16
MODULE_SEED = "random.seed"  # among the altered names, for the generator of `random` or `numpy.random`
_IN_PLACE = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_RESETTING = frozenset({"clear", "pop", "fill", "reset", "setattr"})
_EMPTYING = frozenset({"clear", "fill", "popitem"})
_FOR_TASKS = frozenset({"submit", "map", "delayed", "Executor", "atexit"})
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_UNKNOWN_CALLER = compile("", "", "exec")  # stands for the code that calls a built-in method
_ONLY_READ = frozenset({"submit", "map", "print", "debug", "info", "warning"})


class Effect(NamedTuple):
    """The names of globals, or of a module's attributes."""

    cleared: frozenset[str] = frozenset()  # as by `model = None` or `cache.clear()`
    assigned: frozenset[str] = frozenset()  # in any other way
    altered: frozenset[str] = frozenset()  # perhaps, as by `grid[:] = 0` or `fill(grid)`
    reset: frozenset[str] = frozenset()  # of all those, the ones that it gives a fixed value
    # The functions that it hands on, as to a thread, each with what it resets. Nothing shows when those are called.
    handed_on: frozenset[tuple[CodeType, frozenset[str]]] = frozenset()
    in_libraries: frozenset[LibraryChange] = frozenset()
    in_queries: frozenset[str] = frozenset()  # the names that its text has after an @

    @property
    def names(self) -> frozenset[str]:
        return self.cleared | self.assigned | self.altered


Known = dict[tuple[CodeType, int, int], Effect]  # of whole functions, by their code and their globals' id and length


def combined(effects: Iterable[Effect]) -> Effect:
    return Effect(*(frozenset[Any]().union(*names) for names in zip(*effects)))


def _may_alter(steps: Steps) -> bool:
    """Whether it is a call that is made for its effect, or sets or deletes a part of something."""
    names = names_among(steps)
    is_for_effect = steps[-1].opname in ("POP_TOP", *_IN_PLACE) or (has_a_call(steps) and bool(_RESETTING & names))
    return is_for_effect and _ONLY_READ.isdisjoint(names)


def _is_fixed(steps: Steps) -> bool:
    """Whether it has the same outcome each time, as `model = None`, `grid[:] = 0` and `cache.clear()` do."""
    if has_a_call(steps):
        return not _RESETTING.isdisjoint(names_among(steps))
    return not locals_in(steps) and all(step.opname.startswith(("LOAD_", "BUILD_")) for step in steps[:-1])


@functools.lru_cache(maxsize=1024)
def _alters_an_argument(code: CodeType) -> bool:
    """Tell whether the code alters an argument, directly or through the variable of a loop over it.

    `grid *= 0` counts.
    """
    given = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    is_loop_over_one = False
    for steps in statements_of(code):
        last, used = steps[-1], locals_in(steps) & given
        if used and (_may_alter(steps) or (last.opname == "STORE_FAST" and last.argval == steps[0].argval)):
            return True
        if is_loop_over_one and last.opname == "STORE_FAST":
            given.add(last.argval)
        is_loop_over_one = bool(used) and last.opname == "FOR_ITER"
    return False


def _users_functions_at(path: Steps, variables: dict[str, Any]) -> list[FunctionType]:
    """List the functions that `reset` or `store.reset` is. There are several if it is decorated."""
    attributes = [step.argval for step in path[1:]]
    if path[0].opname in GLOBALS:
        owners = [variables.get(path[0].argval)]
    else:  # as in `self.reset()`, where it could be the method of any class that is in sight
        owners = [each for each in variables.values() if isinstance(each, type)] if attributes else []
        attributes = attributes[-1:]
    return users_functions_in(follow(owner, attributes) for owner in owners)


def users_functions_in(values: Iterable[Any]) -> list[FunctionType]:
    called = (follow(it, ["__init__"]) if isinstance(it, type) else it for it in values)
    within = [each for it in called for each in functions_within(it.__func__ if type(it) is MethodType else it)]
    return [each for each in within if isinstance(each, FunctionType) and is_users(each.__globals__)]


def _called_by_python(kind: type) -> Iterator[object]:
    """Yield the methods that run without being named: all those of a library's subclass, as `Thread.run` does."""
    is_extension = any(map(is_a_librarys, kind.__mro__[1:-1]))
    for name, value in vars(kind).items():
        if name != "__init__" and (is_extension or name.startswith("__") or isinstance(value, property)):
            yield value


def _handed_on(steps: Steps, variables: dict[str, Any]) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Yield the user's code that a statement lets run at some unknown time, with that code's globals."""
    if not _FOR_TASKS.isdisjoint(names := names_among(steps)):  # then only a generator runs in the driver
        named = (each for path in paths_in(steps) for each in _users_functions_at(path, variables))
        yield from ((each.__code__, each.__globals__) for each in named if each.__code__.co_flags & _RESUMABLE)
        return
    is_a_definition = steps[-1].opname == "STORE_NAME" and steps[-1].argval
    for code in (step.argval for step in steps if isinstance(step.argval, CodeType)):
        if code.co_name != is_a_definition and (code.co_name == "<lambda>" or code.co_name.isidentifier()):
            yield code, variables
    functions = []
    for path in paths_in(steps):
        is_called = path[0] is steps[0] and has_a_call(steps)
        found = _users_functions_at(path, variables)
        functions += [each for each in found if not is_called or each.__code__.co_flags & _RESUMABLE]
    kinds = [kind for kind in map(variables.get, names) if isinstance(kind, type)]
    kinds = [kind for kind in kinds if kind.__name__ != is_a_definition or "setUp" in vars(kind)]  # unittest finds it
    functions += users_functions_in(method for kind in kinds for method in _called_by_python(kind))
    is_looked_up = steps[0].argval in ("getattr", "globals") and names.isdisjoint(("update", "pop", "setdefault"))
    if is_looked_up and steps[-1].opname == "POP_TOP":  # it may call any function
        values = list(variables.values())
        functions += users_functions_in(
            values + [it for kind in values if isinstance(kind, type) for it in vars(kind).values()]
        )
    yield from ((function.__code__, function.__globals__) for function in functions)


def _held_by(names: frozenset[str], variables: dict[str, Any]) -> frozenset[str]:
    """Name the globals that are among the items of these, as in `for cache in CACHES`."""
    holders: list[Any] = [variables.get(name) for name in names]
    holders = [each for each in holders if type(each) in (list, tuple, dict) and len(each) < 100]
    items = {
        id(item)
        for each in holders
        for item in (each.values() if type(each) is dict else each)
        if type(item) not in ATOMIC
    }
    return frozenset(name for name, value in list(variables.items()) if id(value) in items) if items else frozenset()


def _effect_of_store(steps: Steps, variables: dict[str, Any]) -> Effect:
    last = steps[-1]
    target = [last] if last.opname in BINDINGS else steps[1:]
    if last.opname == "STORE_ATTR" and not any(_is_a_module(step, variables) for step in steps):
        target, bound = target[:-1], frozenset[str]()  # an object's attribute, which is no global of that name
    else:
        bound = names_among([last])
    is_simple = bool(steps[1:]) and all(step.opname.startswith("LOAD_") for step in steps[:-1])
    if is_simple and any(step.opname in (*GLOBALS, *BINDINGS) for step in target):
        return Effect(cleared=names_among(target))
    return Effect(assigned=bound, altered=names_among(steps[:-1]) if _may_alter(steps) else frozenset())


def _is_a_module(step: dis.Instruction, variables: dict[str, Any]) -> bool:
    """Whether it loads one of the user's. A local variable is taken for the module of its name."""
    found = variables if step.opname in GLOBALS else sys.modules
    return isinstance(step.argval, str) and is_own(found.get(step.argval))


def _whole_effect(code: CodeType, variables: dict[str, Any], depth: int, known: Known) -> Effect:
    if (key := (code, id(variables), len(variables))) not in known:
        known[key] = Effect()  # for a call of itself
        known[key] = combined(effect for _, effect in effects_in(code, variables, known, depth))
    return known[key]


def _effect_of_call(steps: Steps, function: FunctionType, depth: int, known: Known) -> Effect:
    inner = _whole_effect(function.__code__, function.__globals__, depth, known)
    altered = inner.altered | names_among(steps) if _alters_an_argument(function.__code__) else inner.altered
    if steps[-1].opname == "POP_TOP":
        return inner._replace(altered=altered)
    return inner._replace(cleared=frozenset(), assigned=inner.cleared | inner.assigned, altered=altered)


def _value_at(path: Steps, variables: dict[str, Any]) -> Any:
    return follow(variables.get(path[0].argval), [step.argval for step in path[1:]])


def _may_clear_an_argument(path: Steps, variables: dict[str, Any]) -> bool:
    """Whether it is a function that may do so, as in `count = memo.evict()` or `count = tools.wipe(cache)`."""
    functions = (each for each in functions_within(_value_at(path, variables)) if isinstance(each, FunctionType))
    codes = (each.__code__ for each in functions if not is_users(each.__globals__))  # the user's are read whole
    return any(not _EMPTYING.isdisjoint(code.co_names) and _alters_an_argument(code) for code in codes)


def _standing_effects(steps: Steps, variables: dict[str, Any], depth: int, known: Known) -> Iterator[Effect]:
    """Yield what a statement does that goes on after it."""
    for code, its_globals in _handed_on(steps, variables) if depth else ():
        inner = _whole_effect(code, its_globals, depth - 1, known)
        own = {(code, inner.reset)} if inner.reset else set()
        yield Effect(handed_on=inner.handed_on | own, in_libraries=inner.in_libraries, in_queries=inner.in_queries)
    if names_among(steps) >= {"random", "seed"} and "Executor" not in names_among(steps):  # it is the initializer
        yield Effect(altered=frozenset([MODULE_SEED]))
    for path in paths_in(steps):  # as in `hooks = [cache.clear]` or `watcher.on_change(cache.clear)`
        if path[-1].argval in ("clear", "cache_clear") and callable(_value_at(path, variables)):
            after = steps[steps.index(path[-1]) + 1]
            is_called = has_a_call(steps) and (path[0] is steps[0] or ("CALL" in after.opname and not after.arg))
            yield Effect(handed_on=frozenset([] if is_called else [(_UNKNOWN_CALLER, names_among(path))]))


def effects_in(
    code: CodeType, variables: dict[str, Any], known: Known, depth: int = CALL_DEPTH
) -> Iterator[tuple[int, Effect]]:
    """Yield each statement's effects, with its offset. A call of the user's own function has that function's."""
    texts = " ".join(quoted_in([step for steps in statements_of(code) for step in steps], code))
    changes, in_queries = list(changed_in_libraries(code, variables)), frozenset(IN_A_QUERY.findall(texts))
    yield 0, Effect(in_libraries=frozenset(change for _, change in changes), in_queries=in_queries)
    written: dict[int, list[Effect]] = {}  # as by `linecache.clearcache()`, which resets what tasks have kept there
    for offset, change in (each for each in changes if isinstance(each[1], LibraryState)):
        written.setdefault(offset, []).append(Effect(assigned=frozenset([change.name])))
    aliases: dict[str, frozenset[str]] = {}  # the names in what was last assigned to each variable, with no call
    for steps in statements_of(code):
        last, names = steps[-1], names_among(steps)
        callee = next(paths_in(steps), None) if depth and has_a_call(steps) else None
        called = _users_functions_at(callee, variables) if callee and callee[0] is steps[0] else []
        effects = [_effect_of_call(steps, function, depth - 1, known) for function in called]
        effects += [*_standing_effects(steps, variables, depth, known), *written.get(last.offset, ())]
        if steps[0].argval in ("globals", "setattr") or ("globals" in names and last.opname == "STORE_SUBSCR"):
            effects.append(Effect(assigned=(quoted := quoted_in(steps, code)), reset=quoted))
        if last.opname.startswith("STORE_"):
            effects.append(_effect_of_store(steps, variables))
        elif last.opname == "POP_TOP" and steps[0].opname in NAMED and not names.isdisjoint(("clear", "pop")):
            effects.append(Effect(cleared=names))
        elif not (called and steps[0].opname in GLOBALS) and (_may_alter(steps) or last.opname == "FOR_ITER"):
            effects.append(Effect(altered=names | _held_by(names, variables) if last.opname == "FOR_ITER" else names))
        if has_a_call(steps) and any(_may_clear_an_argument(path, variables) for path in paths_in(steps)):
            effects.append(Effect(altered=names))
        used = [aliases[name] for name in names | locals_in(steps) if name in aliases]
        if used and _may_alter(steps):
            effects.append(Effect(altered=frozenset().union(*used)))
        if last.opname in (*BINDINGS, "STORE_FAST"):
            aliases[last.argval] = frozenset() if has_a_call(steps) else names_among(steps[:-1]).union(*used)
        if any(effect := combined(effects)):
            effect = effect._replace(reset=effect.reset | (effect.names & names)) if _is_fixed(steps) else effect
            yield steps[0].offset if last.opname == "FOR_ITER" else last.offset, effect
