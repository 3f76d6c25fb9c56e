"""Noticing `model = None` and `cache.clear()` in the driver's code.

They are meant for what tasks have kept. The driver's own global has that value already, so it shows nothing.
What shows is that the code which submits has got past such a statement, or has begun a loop around one again.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Hashable, Iterator, Set
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import is_own
from slurmkit.pool.wire.values import ATOMIC

MOST_CODE_OBJECTS = 4096
_NAMED = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "STORE_NAME", "STORE_GLOBAL", "STORE_ATTR")
_FILLERS = ("NOP", "RESUME", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN", "END_FOR", "COPY", "DUP_TOP")


class _Loop(NamedTuple):
    start: int
    stop: int
    variables: tuple[str, ...]  # none for `while`


class _Outline(NamedTuple):
    code: CodeType  # so that no other takes its id
    resets: list[tuple[int, frozenset[str]]]  # the offset of each such statement, and the names in it
    names: frozenset[str]  # in any of them
    loops: list[_Loop]


def _statements(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Roughly. Each target of `a = b = None` is one, with that value before it."""
    steps: list[dis.Instruction] = []
    is_chained = False
    for step in dis.get_instructions(code):
        is_chained |= step.opname in ("COPY", "DUP_TOP")
        if step.opname not in _FILLERS:
            steps.append(step)
        if step.opname.startswith(("STORE_", "POP_", "JUMP", "FOR_ITER", "DELETE_", "RETURN_")):
            yield steps
            steps, is_chained = steps[:1] if is_chained and step.opname.startswith("STORE_") else [], False


def _resets_in(code: CodeType, variables: dict[str, Any], depth: int = 2) -> Iterator[tuple[int, frozenset[str]]]:
    """A call of a function that has such a statement counts as one too."""
    for steps in _statements(code):
        first, last = steps[0], steps[-1]
        names = frozenset(step.argval for step in steps if step.opname in _NAMED)
        is_call = last.opname == "POP_TOP" and first.opname in _NAMED
        if last.opname.startswith("STORE_") and steps[1:] and all(each.opname[:5] == "LOAD_" for each in steps[:-1]):
            target = steps[-1:] if last.opname in ("STORE_NAME", "STORE_GLOBAL") else steps[1:]
            yield last.offset, frozenset(step.argval for step in target if step.opname in _NAMED)
        elif is_call and not names.isdisjoint(("clear", "pop")):
            yield last.offset, names
        elif is_call and depth and isinstance(called := variables.get(first.argval), FunctionType):
            yield from ((last.offset, each) for _, each in _resets_in(called.__code__, variables, depth - 1))


def _loops_in(code: CodeType) -> Iterator[_Loop]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for_loops: set[int] = set()
    for index, step in enumerate(steps):
        if step.opname == "FOR_ITER":
            variables: list[str] = []
            for target in steps[index + 1 :]:
                if not target.opname.startswith(("UNPACK_", "STORE_")):
                    break
                if target.opname.startswith("STORE_"):
                    variables += target.argval if isinstance(target.argval, tuple) else [target.argval]
            for_loops.update(range(steps[index - 1].offset, step.offset + 1))
            yield _Loop(step.offset, step.argval, tuple(variables))
        elif "JUMP" in step.opname and "NO_INTERRUPT" not in step.opname and step.argval < step.offset:
            # A handler that ends an `except` or a `with` jumps back too, from the end of the code.
            is_handler = any(each.opname == "POP_EXCEPT" for each in steps[max(index - 8, 0) : index])
            if step.argval not in for_loops and not is_handler:
                yield _Loop(step.argval, step.offset, ())


def _outline(frame: FrameType) -> _Outline:
    module = frame.f_globals.get("__name__")
    if module != "__main__" and not (isinstance(module, str) and is_own(sys.modules.get(module))):
        return _Outline(frame.f_code, [], frozenset(), [])
    resets = list(_resets_in(frame.f_code, frame.f_globals))
    names = frozenset[str]().union(*(names for _, names in resets))
    return _Outline(frame.f_code, resets, names, list(_loops_in(frame.f_code)))


def _turn(frame: FrameType, loops: list[_Loop], offset: int) -> list[Hashable]:
    """It differs for each turn of the loops that are around both `offset` and the frame's present place."""
    found: list[Hashable] = []
    for start, stop, variables in loops:
        if start <= offset <= stop and start <= frame.f_lasti <= stop:
            values = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in variables] or [object()]
            found += [value if type(value) in ATOMIC or type(value) is object else id(value) for value in values]
    return found


class Resets:
    def __init__(self) -> None:
        self._outlines: dict[int, _Outline] = {}
        self._places: dict[tuple[int, int], object] = {}  # where the driver was for each statement, at the last look

    def _outline_of(self, frame: FrameType) -> _Outline:
        if len(self._outlines) > MOST_CODE_OBJECTS:
            self._outlines.clear()
            self._places.clear()
        return self._outlines.get(id(frame.f_code)) or self._outlines.setdefault(id(frame.f_code), _outline(frame))

    def look(self, frame: FrameType | None, wanted: Set[str]) -> set[str]:
        """Those of the `wanted` names that `frame` or its callers may have reset since the last look."""
        found: set[str] = set()
        while frame:
            outline = self._outlines.get(id(frame.f_code)) or self._outline_of(frame)
            if outline.names and not wanted.isdisjoint(outline.names):
                callers = list(self._callers_places(frame))
                for offset, names in outline.resets:
                    if not wanted.isdisjoint(names):
                        place = offset < frame.f_lasti, _turn(frame, outline.loops, offset), callers
                        if self._places.get((id(frame.f_code), offset), (False, [], callers)) != place:
                            found |= names & wanted
                        self._places[id(frame.f_code), offset] = place
            frame = frame.f_back
        return found

    def _callers_places(self, frame: FrameType) -> Iterator[object]:
        """They tell one call of a function from the next."""
        while caller := frame.f_back:
            yield caller.f_lasti, _turn(caller, self._outline_of(caller).loops, caller.f_lasti)
            frame = caller
