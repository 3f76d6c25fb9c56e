"""The loops of the driver's code, and what tells one turn of a loop from the next."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from types import CodeType
from typing import NamedTuple

from slurmkit.pool.driver.code import steps_of
from slurmkit.pool.driver.statements import (
    GLOBALS,
    Steps,
    has_a_call,
    paths_in,
    statements_of,
)
from slurmkit.pool.wire.values import ATOMIC

_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
Path = tuple[str, ...]  # a variable and its attributes, as in `args.models`


class Loop(NamedTuple):
    start: int
    stop: int
    variables: tuple[str, ...]
    sources: tuple[Path, ...] | None  # of its values; None if those may repeat whatever these are, as in `[None] * 3`
    is_listed: bool = False  # whether they are its values, as in `for step in (train, test)`


def fixed_parameters(code: CodeType) -> list[str]:
    """Name the parameters that the code never assigns to."""
    stored = {steps[-1].argval for steps in statements_of(code) if steps[-1].opname.startswith("STORE_")}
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
    steps = next(steps for steps in statements_of(code) if steps[-1].offset == offset)
    return [step for step in steps[:-1] if step.opname != "GET_ITER"]


def _sources_of(steps: Steps) -> tuple[tuple[Path, ...] | None, bool]:
    """Return the last two fields of the `Loop` that runs over this expression."""
    if has_a_call(steps[-1:]) and steps[0].opname in GLOBALS and steps[0].argval in ("range", "enumerate"):
        return (), False
    paths = tuple(tuple(step.argval for step in path) for path in paths_in(steps))
    others = [
        step for step in steps if not step.opname.startswith(("LOAD_", "PRECALL", "CALL", "KW_NAMES", "LIST_EXTEND"))
    ]
    constants = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    is_listed = len(others) == 1 and others[0].opname in ("BUILD_TUPLE", "BUILD_LIST") and not has_a_call(steps)
    if is_listed and not (paths and constants):
        may_repeat = any(map(has_repeats, (constants, *(each for each in constants if type(each) is tuple))))
        return None if may_repeat else paths, True
    is_chained = sum(map(len, paths)) + len(constants) < sum(step.opname.startswith("LOAD_") for step in steps)
    callees = [path[-1] for path in paths if path not in (("sorted",), ("list",), ("tqdm",))][:1]
    if callees and callees[0] in ("glob", "rglob", "listdir", "iterdir") and has_a_call(steps[-1:]):
        return (), False
    may_repeat = bool(others) or is_chained or any(map(has_repeats, constants))
    return None if may_repeat else paths, False


def loops_in(code: CodeType) -> Iterator[Loop]:
    steps = list(steps_of(code))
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
            stored = [each.argval for each in steps[index:] if each.offset < step.argval and each.opname in _STORES]
            sources, is_listed = _sources_of(_iterable_of(code, step.offset))
            is_overwritten = any(stored.count(name) > variables.count(name) for name in variables)
            yield Loop(step.offset, step.argval, tuple(variables), None if is_overwritten else sources, is_listed)
        elif "JUMP" in step.opname and "NO_INTERRUPT" not in step.opname and step.argval < step.offset:
            # A handler that ends an `except` or a `with` jumps back too, from the end of the code.
            is_handler = any(each.opname == "POP_EXCEPT" for each in steps[max(index - 8, 0) : index])
            if step.argval not in for_loops and not is_handler:
                yield Loop(step.argval, step.offset, (), None)
