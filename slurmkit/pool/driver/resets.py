"""Noticing `model = None` and `cache.clear()` in the driver's code.

They are meant for what tasks have kept. The driver's own global has that value already, so it shows nothing.
What shows is that the code which submits has got past such a statement, or has begun a loop around one again.
In a notebook or at the prompt each statement is code of its own, which is gone once it has run.
"""

from __future__ import annotations

import ast
import dis
import operator
import sys
from collections.abc import Hashable, Iterator, Set
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import is_own
from slurmkit.pool.wire.values import ATOMIC

MOST_CODE_OBJECTS = 4096
_NAMED = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "STORE_NAME", "STORE_GLOBAL", "STORE_ATTR")
_HISTORY = "_ih"  # where IPython keeps the text of each cell
_RUN_TEXT = frozenset({"exec", "get_ipython"})  # the second is what a magic becomes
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
    is_top_level: bool = False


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
    is_top_level = module == "__main__" and frame.f_code.co_name.startswith(("<module>", "<cell"))
    resets = list(_resets_in(frame.f_code, frame.f_globals))
    names = frozenset[str]().union(*(names for _, names in resets))
    return _Outline(frame.f_code, resets, names, list(_loops_in(frame.f_code)), is_top_level)


def _turn(frame: FrameType, loops: list[_Loop], offset: int) -> list[Hashable]:
    """It differs for each turn of the loops that are around both `offset` and the frame's present place."""
    found: list[Hashable] = []
    for start, stop, variables in loops:
        if start <= offset <= stop and start <= frame.f_lasti <= stop:
            values = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in variables] or [object()]
            found += [value if type(value) in ATOMIC or type(value) is object else id(value) for value in values]
    return found


class _Statement(NamedTuple):
    """The one that the top level of the script is running, and where it is in IPython's history."""

    codes: list[CodeType]  # more than one if it calls `exec`; the outermost last
    cell: int  # 0 outside IPython
    line: int


def _resets_between(old: _Statement, new: _Statement, variables: dict[str, Any]) -> set[str] | None:
    """The names that the statements from `old` to `new` reset. None if that cannot be told."""
    first, last, names = (old.cell, old.line), (new.cell, new.line), set[str]()
    is_unrecorded = old.cell == new.cell and old.codes[-1].co_filename != new.codes[-1].co_filename
    if not old.cell or first > last or is_unrecorded:
        return None
    for cell in range(old.cell, new.cell + 1):
        with suppress(SyntaxError, ValueError):  # then the cell has not run
            for node in ast.parse(variables[_HISTORY][cell - 1]).body:
                if first <= (cell, node.end_lineno or 0) and (cell, node.lineno) <= last:
                    code = compile(ast.Module([node], []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                    if not _RUN_TEXT.isdisjoint(code.co_names):
                        return None
                    names.update(*(names for _, names in _resets_in(code, variables)))
    return names


class Resets:
    def __init__(self) -> None:
        self._outlines: dict[int, _Outline] = {}
        self._places: dict[tuple[int, int], object] = {}  # where the driver was for each statement, at the last look
        self._statement: _Statement | None = None

    def _outline_of(self, frame: FrameType) -> _Outline:
        if len(self._outlines) > MOST_CODE_OBJECTS:
            self._outlines.clear()
            self._places.clear()
        return self._outlines.get(id(frame.f_code)) or self._outlines.setdefault(id(frame.f_code), _outline(frame))

    def look(self, frame: FrameType | None, wanted: Set[str]) -> set[str]:
        """Those of the `wanted` names that `frame` or its callers may have reset since the last look."""
        found: set[str] = set()
        codes: list[CodeType] = []
        outermost: FrameType | None = None
        while frame:
            outline = self._outlines.get(id(frame.f_code)) or self._outline_of(frame)
            # IPython's own start-up script is further out, with other globals.
            if outline.is_top_level and (not outermost or outermost.f_globals is frame.f_globals):
                codes.append(frame.f_code)
                outermost = frame
            if outline.names and not wanted.isdisjoint(outline.names):
                callers = list(self._callers_places(frame))
                for offset, names in outline.resets:
                    if not wanted.isdisjoint(names):
                        place = offset < frame.f_lasti, _turn(frame, outline.loops, offset), callers
                        if self._places.get((id(frame.f_code), offset), (False, [], callers)) != place:
                            found |= names & wanted
                        self._places[id(frame.f_code), offset] = place
            frame = frame.f_back
        if outermost:
            found |= self._since_last_statement(codes, outermost, wanted)
        return found

    def _since_last_statement(self, codes: list[CodeType], frame: FrameType, wanted: Set[str]) -> Set[str]:
        """Those of the `wanted` names that earlier statements may have reset. `frame` is the outermost."""
        old, variables = self._statement, frame.f_globals
        if old and len(old.codes) == len(codes) and all(map(operator.is_, old.codes, codes)):
            return frozenset()
        self._statement = new = _Statement(codes, len(variables.get(_HISTORY, ())), frame.f_lineno)
        names = _resets_between(old, new, variables) if old else set()
        return wanted if names is None else wanted & names

    def _callers_places(self, frame: FrameType) -> Iterator[object]:
        """They tell one call of a function from the next."""
        while caller := frame.f_back:
            yield caller.f_lasti, _turn(caller, self._outline_of(caller).loops, caller.f_lasti)
            frame = caller
