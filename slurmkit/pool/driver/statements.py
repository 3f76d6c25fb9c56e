"""Reading the driver's bytecode as statements."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from slurmkit.pool.driver.code import ATTRIBUTE_LOADS, steps_of

GLOBALS = ("LOAD_NAME", "LOAD_GLOBAL")
BINDINGS = ("STORE_NAME", "STORE_GLOBAL")
NAMED = (*GLOBALS, *ATTRIBUTE_LOADS, *BINDINGS, "STORE_ATTR")
_FILLERS = ("NOP", "RESUME", "PUSH_NULL", "NOT_TAKEN", "END_FOR", "COPY", "DUP_TOP")

Steps = list[dis.Instruction]


@functools.lru_cache(maxsize=1024)
def statements_of(code: CodeType) -> list[Steps]:
    """Split the code roughly into statements. Each target of `a = b = None` is one, with that value before it."""
    statements: list[Steps] = []
    steps: Steps = []
    is_chained = False
    for step in steps_of(code):
        # `with` and `a[0] += 1` copy a value too, and then turn the stack.
        is_chained = (is_chained or step.opname in ("COPY", "DUP_TOP")) and not step.opname.startswith(("SWAP", "ROT_"))
        if step.opname not in _FILLERS:
            steps.append(step)
        if step.opname.startswith(("STORE_", "POP_", "JUMP", "FOR_ITER", "DELETE_", "RETURN_")):
            statements.append(steps)
            steps, is_chained = steps[:1] if is_chained and step.opname.startswith("STORE_") else [], False
    return statements


@functools.lru_cache(maxsize=64)
def statements_using(code: CodeType) -> dict[str, list[int]]:
    """Return the indexes of the statements that load each variable."""
    found: dict[str, list[int]] = {}
    for index, steps in enumerate(statements_of(code)):
        for path in paths_in(steps):
            found.setdefault(path[0].argval, []).append(index)
    return found


def names_among(steps: Steps) -> frozenset[str]:
    return frozenset(step.argval for step in steps if step.opname in NAMED)


def locals_in(steps: Steps) -> set[str]:
    return {step.argval for step in steps if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))}


def _flattened(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from _flattened(value) if type(value) is tuple else [value]


def constants_in(steps: Steps, code: CodeType) -> list[object]:
    """List the statement's constants, and the names of its keyword arguments."""
    constants = [code.co_consts[step.arg or 0] for step in steps if step.opname in ("LOAD_CONST", "KW_NAMES")]
    constants += [step.argval for step in steps if step.opname == "LOAD_SMALL_INT"]
    return list(_flattened(constants))


def quoted_in(steps: Steps, code: CodeType) -> frozenset[str]:
    return frozenset(text for text in constants_in(steps, code) if type(text) is str)


def has_a_call(steps: Steps) -> bool:
    return any(step.opname.startswith("CALL") for step in steps)


def enters_a_block(steps: Steps) -> bool:
    """Whether it is the head of a `with` block."""
    return any(step.opname in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL") for step in steps)


def paths_in(steps: Steps) -> Iterator[Steps]:
    """Yield the loads of each variable and of its attributes."""
    for at, step in enumerate(steps):
        if step.opname.startswith((*GLOBALS, "LOAD_FAST", "LOAD_DEREF")):
            yield [step, *itertools.takewhile(lambda step: step.opname in ATTRIBUTE_LOADS, steps[at + 1 :])]


def follow(owner: object, attributes: Iterable[str]) -> Any:
    """Look up attributes in turn, and run no code for that. Returns None if one is missing."""
    return functools.reduce(lambda found, name: inspect.getattr_static(found, name, None), attributes, owner)
