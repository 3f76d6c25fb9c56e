"""What the statements of the driver's code may do to globals, as far as their bytecode shows."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
import re
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import is_own, is_users
from slurmkit.pool.wire.functions import functions_within
from slurmkit.pool.wire.values import ATOMIC

CALL_DEPTH = 3
_GLOBALS = ("LOAD_NAME", "LOAD_GLOBAL")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_BINDINGS = ("STORE_NAME", "STORE_GLOBAL")
_NAMED = (*_GLOBALS, *_ATTRIBUTES, *_BINDINGS, "STORE_ATTR")
_IN_PLACE = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_FILLERS = ("NOP", "RESUME", "PUSH_NULL", "NOT_TAKEN", "END_FOR", "COPY", "DUP_TOP")
_ONLY_READ = frozenset({"submit", "map", "print", "debug", "info", "warning"})

Steps = list[dis.Instruction]


class Effect(NamedTuple):
    """The names of globals, or of a module's attributes."""

    cleared: frozenset[str] = frozenset()  # as by `model = None` or `cache.clear()`
    assigned: frozenset[str] = frozenset()  # in any other way
    altered: frozenset[str] = frozenset()  # perhaps, as by `grid[:] = 0` or `fill(grid)`

    @property
    def names(self) -> frozenset[str]:
        return self.cleared | self.assigned | self.altered


Known = dict[tuple[FunctionType, int], Effect]  # of whole functions, by how deep their calls are followed


def combined(effects: Iterable[Effect]) -> Effect:
    return Effect(*(frozenset[str]().union(*names) for names in zip(*effects)))


class Loop(NamedTuple):
    start: int
    stop: int
    variables: tuple[str, ...]  # none if they do not tell one turn from the next, as for `while`
    source: str = ""  # the variable over which it runs, if it is simply one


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
    return steps[-1].opname in ("POP_TOP", *_IN_PLACE) and _ONLY_READ.isdisjoint(_names_in(steps))


def _locals_loaded(steps: Steps) -> set[str]:
    return {step.argval for step in steps if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))}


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


def _users_functions_called(steps: Steps, variables: dict[str, Any]) -> list[FunctionType]:
    """List what a statement such as `reset()` or `store.reset()` calls.

    There are several functions if it is decorated.
    """
    if not _has_a_call(steps):
        return []
    path = [step.argval for step in itertools.takewhile(lambda step: step.opname in _ATTRIBUTES, steps[1:])]
    if steps[0].opname in _GLOBALS:
        owners = [variables.get(steps[0].argval)]
    else:  # as in `self.reset()`, where it could be the method of any class that is in sight
        owners, path = [each for each in variables.values() if isinstance(each, type)] if path else [], path[-1:]
    for name in path:
        owners = [inspect.getattr_static(owner, name, None) for owner in owners]
    within = [each for it in owners for each in functions_within(it.__func__ if type(it) is MethodType else it)]
    return [each for each in within if isinstance(each, FunctionType) and is_users(each.__globals__)]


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


def _effect_of_call(steps: Steps, function: FunctionType, depth: int, known: Known) -> Effect:
    if (function, depth) not in known:
        effects = effects_in(function.__code__, function.__globals__, depth, known)
        known[function, depth] = combined(effect for _, effect in effects)
    inner = known[function, depth]
    altered = inner.altered | _names_in(steps) if _alters_an_argument(function.__code__) else inner.altered
    if steps[-1].opname == "POP_TOP":
        return inner._replace(altered=altered)
    return Effect(assigned=inner.cleared | inner.assigned, altered=altered)


def effects_in(
    code: CodeType, variables: dict[str, Any], depth: int = CALL_DEPTH, known: Known | None = None
) -> Iterator[tuple[int, Effect]]:
    """Yield each statement's effects, with its offset. A call of the user's own function has that function's."""
    known = {} if known is None else known
    aliases: dict[str, frozenset[str]] = {}  # the names in what was last assigned to each variable, with no call
    for steps in _statements(code):
        last, names = steps[-1], _names_in(steps)
        called = _users_functions_called(steps, variables) if depth else []
        effects = [_effect_of_call(steps, function, depth - 1, known) for function in called]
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
            yield steps[0].offset if last.opname == "FOR_ITER" else last.offset, effect


def fixed_parameters(code: CodeType) -> list[str]:
    """Name the parameters that the code never assigns to."""
    stored = {steps[-1].argval for steps in _statements(code) if steps[-1].opname.startswith("STORE_")}
    return [name for name in code.co_varnames[: code.co_argcount] if name not in stored]


def mark_of(value: object) -> Hashable:
    """Return a mark that is the same for two values if a loop's variable would look the same with either."""
    return value if type(value) in ATOMIC or type(value) is object else id(value)


def has_repeats(items: object) -> bool:
    """Whether it is a list or tuple that has the same item twice running."""
    if not isinstance(items, (list, tuple)):
        return False
    marks = [tuple(map(mark_of, item)) if type(item) in (list, tuple) else mark_of(item) for item in items]
    return any(map(operator.eq, marks, marks[1:]))


def _iterable_of(code: CodeType, offset: int) -> Steps:
    """The steps that make what the `for` loop at this offset runs over."""
    steps = next(steps for steps in _statements(code) if steps[-1].offset == offset)
    return [step for step in steps[:-1] if step.opname != "GET_ITER"]


def _is_repetition(steps: Steps) -> bool:
    """Tell whether an expression repeats a value, as `(0, 0)`, `[a, a]`, `[None] * 3` and `repeat(None, 3)` do."""
    if _has_a_call(steps):
        return "repeat" in _names_in(steps)
    loaded = [step.argval for step in steps if step.opname.startswith("LOAD_")]
    is_product = bool(steps) and (steps[-1].opname == "BINARY_MULTIPLY" or steps[-1].argrepr == "*")
    return is_product or any(map(has_repeats, (loaded, *loaded)))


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
            source = _iterable_of(code, step.offset)
            name = source[0].argval if len(source) == 1 and isinstance(source[0].argval, str) else ""
            yield Loop(step.offset, step.argval, () if _is_repetition(source) else tuple(variables), name)
        elif "JUMP" in step.opname and "NO_INTERRUPT" not in step.opname and step.argval < step.offset:
            # A handler that ends an `except` or a `with` jumps back too, from the end of the code.
            is_handler = any(each.opname == "POP_EXCEPT" for each in steps[max(index - 8, 0) : index])
            if step.argval not in for_loops and not is_handler:
                yield Loop(step.argval, step.offset, ())
