"""What the statements of the driver's code may do to globals, as far as their bytecode shows."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import ATTRIBUTE_LOADS, is_own, is_users
from slurmkit.pool.wire.functions import functions_within
from slurmkit.pool.wire.pickler import is_importable
from slurmkit.pool.wire.values import ATOMIC

CALL_DEPTH = 16
MODULE_SEED = "random.seed"  # among the altered names, for the generator of `random` or `numpy.random`
_GLOBALS = ("LOAD_NAME", "LOAD_GLOBAL")
_BINDINGS = ("STORE_NAME", "STORE_GLOBAL")
_NAMED = (*_GLOBALS, *ATTRIBUTE_LOADS, *_BINDINGS, "STORE_ATTR")
_IN_PLACE = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_FILLERS = ("NOP", "RESUME", "PUSH_NULL", "NOT_TAKEN", "END_FOR", "COPY", "DUP_TOP")
_RESETTING = frozenset({"clear", "pop", "fill", "reset", "setattr"})
_FOR_TASKS = frozenset({"submit", "map", "delayed", "Executor"})
_ONLY_READ = frozenset({"submit", "map", "print", "debug", "info", "warning"})

Steps = list[dis.Instruction]


class Assigned(NamedTuple):
    """An attribute of a library's module or class that the user's code assigns to."""

    owner: Any
    name: str


class Effect(NamedTuple):
    """The names of globals, or of a module's attributes."""

    cleared: frozenset[str] = frozenset()  # as by `model = None` or `cache.clear()`
    assigned: frozenset[str] = frozenset()  # in any other way
    altered: frozenset[str] = frozenset()  # perhaps, as by `grid[:] = 0` or `fill(grid)`
    reset: frozenset[str] = frozenset()  # of all those, the ones that it gives a fixed value
    # The functions that it hands on, as to a thread, each with what it resets. Nothing shows when those are called.
    handed_on: frozenset[tuple[CodeType, frozenset[str]]] = frozenset()
    in_libraries: frozenset[Assigned] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.cleared | self.assigned | self.altered


Known = dict[tuple[CodeType, int], Effect]  # of whole functions, by their code and the id of their globals


def combined(effects: Iterable[Effect]) -> Effect:
    return Effect(*(frozenset[Any]().union(*names) for names in zip(*effects)))


Path = tuple[str, ...]  # a variable and its attributes, as in `args.models`


class Loop(NamedTuple):
    start: int
    stop: int
    variables: tuple[str, ...]
    sources: tuple[Path, ...] | None  # of its values; None if those may repeat whatever these are, as in `[None] * 3`
    is_listed: bool = False  # whether they are its values, as in `for step in (train, test)`


def _steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the code's instructions.

    From Python 3.13, one instruction can load or store two locals. Here those are two.
    """
    for step in dis.get_instructions(code):
        if len(halves := re.findall(r"(?:LOAD|STORE)_FAST", step.opname)) == 2:
            yield from (step._replace(opname=half, argval=name) for half, name in zip(halves, step.argval))
        elif step.opname != "EXTENDED_ARG":
            yield step


@functools.lru_cache(maxsize=1024)
def _statements(code: CodeType) -> list[Steps]:
    """Split the code roughly into statements. Each target of `a = b = None` is one, with that value before it."""
    statements: list[Steps] = []
    steps: Steps = []
    is_chained = False
    for step in _steps_of(code):
        is_chained |= step.opname in ("COPY", "DUP_TOP")
        if step.opname not in _FILLERS:
            steps.append(step)
        if step.opname.startswith(("STORE_", "POP_", "JUMP", "FOR_ITER", "DELETE_", "RETURN_")):
            statements.append(steps)
            steps, is_chained = steps[:1] if is_chained and step.opname.startswith("STORE_") else [], False
    return statements


def _names_in(steps: Steps) -> frozenset[str]:
    return frozenset(step.argval for step in steps if step.opname in _NAMED)


def _has_a_call(steps: Steps) -> bool:
    return any(step.opname.startswith("CALL") for step in steps)


def _may_alter(steps: Steps) -> bool:
    """Whether it is a call that is made for its effect, or sets or deletes a part of something."""
    names = _names_in(steps)
    is_for_effect = steps[-1].opname in ("POP_TOP", *_IN_PLACE) or (_has_a_call(steps) and bool(_RESETTING & names))
    return is_for_effect and _ONLY_READ.isdisjoint(names)


def _locals_loaded(steps: Steps) -> set[str]:
    return {step.argval for step in steps if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))}


def _is_fixed(steps: Steps) -> bool:
    """Whether it has the same outcome each time, as `model = None`, `grid[:] = 0` and `cache.clear()` do."""
    if _has_a_call(steps):
        return not _RESETTING.isdisjoint(_names_in(steps))
    return not _locals_loaded(steps) and all(step.opname.startswith(("LOAD_", "BUILD_")) for step in steps[:-1])


@functools.lru_cache(maxsize=1024)
def _alters_an_argument(code: CodeType) -> bool:
    """Tell whether the code alters an argument, directly or through the variable of a loop over it.

    `grid *= 0` counts.
    """
    given = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    is_loop_over_one = False
    for steps in _statements(code):
        last, used = steps[-1], _locals_loaded(steps) & given
        if used and (_may_alter(steps) or (last.opname == "STORE_FAST" and last.argval == steps[0].argval)):
            return True
        if is_loop_over_one and last.opname == "STORE_FAST":
            given.add(last.argval)
        is_loop_over_one = bool(used) and last.opname == "FOR_ITER"
    return False


def _paths(steps: Steps) -> Iterator[Steps]:
    """Yield the loads of each variable and of its attributes."""
    for at, step in enumerate(steps):
        if step.opname.startswith((*_GLOBALS, "LOAD_FAST", "LOAD_DEREF")):
            yield [step, *itertools.takewhile(lambda step: step.opname in ATTRIBUTE_LOADS, steps[at + 1 :])]


def follow(owner: object, attributes: Iterable[str]) -> Any:
    """Look up attributes in turn, and run no code for that. Returns None if one is missing."""
    return functools.reduce(lambda found, name: inspect.getattr_static(found, name, None), attributes, owner)


def _users_functions_at(path: Steps, variables: dict[str, Any]) -> list[FunctionType]:
    """List the functions that `reset` or `store.reset` is. There are several if it is decorated."""
    attributes = [step.argval for step in path[1:]]
    if path[0].opname in _GLOBALS:
        owners = [variables.get(path[0].argval)]
    else:  # as in `self.reset()`, where it could be the method of any class that is in sight
        owners, attributes = (
            [each for each in variables.values() if isinstance(each, type)] if attributes else [],
            attributes[-1:],
        )
    return _users_functions_in(follow(owner, attributes) for owner in owners)


def _users_functions_in(values: Iterable[Any]) -> list[FunctionType]:
    within = [each for it in values for each in functions_within(it.__func__ if type(it) is MethodType else it)]
    return [each for each in within if isinstance(each, FunctionType) and is_users(each.__globals__)]


def _is_a_librarys(value: object) -> bool:
    """Whether it is a module or class that is neither the user's nor `sys`, whose attributes are a process's own."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    return isinstance(module, ModuleType) and module is not sys and not is_users(vars(module))


def _handed_on(steps: Steps, variables: dict[str, Any]) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Yield the user's code that a statement names other than to call it first, with that code's globals."""
    if not _FOR_TASKS.isdisjoint(_names_in(steps)):
        return
    is_a_definition = steps[-1].opname == "STORE_NAME" and steps[-1].argval
    for code in (step.argval for step in steps if isinstance(step.argval, CodeType)):
        if code.co_name != is_a_definition and (code.co_name == "<lambda>" or code.co_name.isidentifier()):
            yield code, variables
    for path in _paths(steps):
        functions = [] if path[0] is steps[0] and _has_a_call(steps) else _users_functions_at(path, variables)
        kind = variables.get(path[0].argval)
        if isinstance(kind, type) and any(map(_is_a_librarys, kind.__mro__[1:-1])):  # which calls it, as `Thread` does
            functions += _users_functions_in(value for name, value in vars(kind).items() if name != "__init__")
        yield from ((function.__code__, function.__globals__) for function in functions)


def _assigned_in_a_library(steps: Steps, variables: dict[str, Any]) -> Iterator[Assigned]:
    if steps[-1].opname == "STORE_ATTR" and (paths := list(_paths(steps))) and paths[-1][-1] is steps[-2]:
        first, *rest = paths[-1]
        owner = follow(
            (variables if first.opname in _GLOBALS else sys.modules).get(first.argval), (step.argval for step in rest)
        )
        if _is_a_librarys(owner) and (isinstance(owner, ModuleType) or is_importable(owner)):
            yield Assigned(owner, steps[-1].argval)


def _effect_of_store(steps: Steps, variables: dict[str, Any]) -> Effect:
    last = steps[-1]
    target = [last] if last.opname in _BINDINGS else steps[1:]
    if last.opname == "STORE_ATTR" and not any(_is_a_module(step, variables) for step in steps):
        target, bound = target[:-1], frozenset[str]()  # an object's attribute, which is no global of that name
    else:
        bound = _names_in([last])
    is_simple = bool(steps[1:]) and all(step.opname.startswith("LOAD_") for step in steps[:-1])
    if is_simple and any(step.opname in (*_GLOBALS, *_BINDINGS) for step in target):
        return Effect(cleared=_names_in(target))
    return Effect(assigned=bound, altered=_names_in(steps[:-1]) if _may_alter(steps) else frozenset())


def _is_a_module(step: dis.Instruction, variables: dict[str, Any]) -> bool:
    """Whether it loads one of the user's. A local variable is taken for the module of its name."""
    found = variables if step.opname in _GLOBALS else sys.modules
    return isinstance(step.argval, str) and is_own(found.get(step.argval))


def _whole_effect(code: CodeType, variables: dict[str, Any], depth: int, known: Known) -> Effect:
    if (key := (code, id(variables))) not in known:
        known[key] = Effect()  # for a call of itself
        known[key] = combined(effect for _, effect in effects_in(code, variables, depth, known))
    return known[key]


def _effect_of_call(steps: Steps, function: FunctionType, depth: int, known: Known) -> Effect:
    inner = _whole_effect(function.__code__, function.__globals__, depth, known)
    altered = inner.altered | _names_in(steps) if _alters_an_argument(function.__code__) else inner.altered
    if steps[-1].opname == "POP_TOP":
        return inner._replace(altered=altered)
    return inner._replace(cleared=frozenset(), assigned=inner.cleared | inner.assigned, altered=altered)


def _standing_effects(steps: Steps, variables: dict[str, Any], depth: int, known: Known) -> Iterator[Effect]:
    """Yield what a statement does that goes on after it."""
    for code, its_globals in _handed_on(steps, variables) if depth else ():
        inner = _whole_effect(code, its_globals, depth - 1, known)
        own = {(code, inner.reset)} if inner.reset else set()
        yield Effect(handed_on=inner.handed_on | own)
    if _names_in(steps) >= {"random", "seed"}:
        yield Effect(altered=frozenset([MODULE_SEED]))
    yield Effect(in_libraries=frozenset(_assigned_in_a_library(steps, variables)))


def effects_in(
    code: CodeType, variables: dict[str, Any], depth: int = CALL_DEPTH, known: Known | None = None
) -> Iterator[tuple[int, Effect]]:
    """Yield each statement's effects, with its offset. A call of the user's own function has that function's."""
    known = {} if known is None else known
    aliases: dict[str, frozenset[str]] = {}  # the names in what was last assigned to each variable, with no call
    for steps in _statements(code):
        last, names = steps[-1], _names_in(steps)
        callee = next(_paths(steps), None) if depth and _has_a_call(steps) else None
        called = _users_functions_at(callee, variables) if callee and callee[0] is steps[0] else []
        effects = [_effect_of_call(steps, function, depth - 1, known) for function in called]
        effects += _standing_effects(steps, variables, depth, known)
        if last.opname.startswith("STORE_"):
            effects.append(_effect_of_store(steps, variables))
        elif last.opname == "POP_TOP" and steps[0].opname in _NAMED and not names.isdisjoint(("clear", "pop")):
            effects.append(Effect(cleared=names))
        elif not (called and steps[0].opname in _GLOBALS) and (_may_alter(steps) or last.opname == "FOR_ITER"):
            quoted = [step.argval for step in steps if step.opname == "LOAD_CONST"] if "setattr" in names else ()
            effects.append(Effect(assigned=frozenset(quoted), altered=names))
        used = [aliases[name] for name in names | _locals_loaded(steps) if name in aliases]
        if used and _may_alter(steps):
            effects.append(Effect(altered=frozenset().union(*used)))
        if last.opname in (*_BINDINGS, "STORE_FAST"):
            aliases[last.argval] = frozenset() if _has_a_call(steps) else _names_in(steps[:-1]).union(*used)
        if any(effect := combined(effects)):
            effect = effect._replace(reset=effect.reset | (effect.names & names)) if _is_fixed(steps) else effect
            yield steps[0].offset if last.opname == "FOR_ITER" else last.offset, effect


def fixed_parameters(code: CodeType) -> list[str]:
    """Name the parameters that the code never assigns to."""
    stored = {steps[-1].argval for steps in _statements(code) if steps[-1].opname.startswith("STORE_")}
    return [name for name in code.co_varnames[: code.co_argcount] if name not in stored]


def mark_of(value: object) -> Hashable:
    """Return a mark that is the same for two values if a loop's variable would look the same with either."""
    return value if type(value) in ATOMIC or type(value) is object else id(value)


def has_repeats(items: object) -> bool:
    """Whether it is a list, tuple or text that has the same item twice."""
    if not isinstance(items, (list, tuple, str)):
        return False
    marks = {tuple(map(mark_of, item)) if type(item) in (list, tuple) else mark_of(item) for item in items}
    return len(marks) < len(items)


def _iterable_of(code: CodeType, offset: int) -> Steps:
    """The steps that make what the `for` loop at this offset runs over."""
    steps = next(steps for steps in _statements(code) if steps[-1].offset == offset)
    return [step for step in steps[:-1] if step.opname != "GET_ITER"]


def _sources_of(steps: Steps) -> tuple[tuple[Path, ...] | None, bool]:
    """Return the last two fields of the `Loop` that runs over this expression."""
    if _has_a_call(steps[-1:]) and steps[0].opname in _GLOBALS and steps[0].argval in ("range", "enumerate"):
        return (), False
    paths = tuple(tuple(step.argval for step in path) for path in _paths(steps))
    others = [
        step for step in steps if not step.opname.startswith(("LOAD_", "PRECALL", "CALL", "KW_NAMES", "LIST_EXTEND"))
    ]
    constants = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    is_listed = len(others) == 1 and others[0].opname in ("BUILD_TUPLE", "BUILD_LIST") and not _has_a_call(steps)
    if is_listed and not (paths and constants):
        return None if any(
            map(has_repeats, (constants, *(each for each in constants if type(each) is tuple)))
        ) else paths, True
    is_chained = sum(map(len, paths)) + len(constants) < sum(step.opname.startswith("LOAD_") for step in steps)
    is_pattern = any(path[-1].endswith(("glob", "listdir")) for path in paths)
    return None if others or is_chained or (any(map(has_repeats, constants)) and not is_pattern) else paths, False


def loops_in(code: CodeType) -> Iterator[Loop]:
    steps = list(_steps_of(code))
    for_loops: set[int] = set()
    for index, step in enumerate(steps):
        if step.opname == "FOR_ITER":
            variables: list[str] = []
            for target in steps[index + 1 :]:
                if not target.opname.startswith(("UNPACK_", "STORE_")):
                    break
                if target.opname.startswith("STORE_"):
                    variables.append(target.argval)
            for_loops.update(range(steps[index - 1].offset, step.offset + 1))
            yield Loop(step.offset, step.argval, tuple(variables), *_sources_of(_iterable_of(code, step.offset)))
        elif "JUMP" in step.opname and "NO_INTERRUPT" not in step.opname and step.argval < step.offset:
            # A handler that ends an `except` or a `with` jumps back too, from the end of the code.
            is_handler = any(each.opname == "POP_EXCEPT" for each in steps[max(index - 8, 0) : index])
            if step.argval not in for_loops and not is_handler:
                yield Loop(step.argval, step.offset, (), None)
