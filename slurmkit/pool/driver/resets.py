"""Noticing that the driver has run a statement such as `model = None`, `cache.clear()` or `grid[:] = 0`.

They are meant for what tasks have kept. The driver's own global has that value already, so it shows nothing.
What shows is that the code which submits has got past such a statement, or has begun a loop around one again.
In a notebook or at the prompt each statement is code of its own, which is gone once it has run.
"""

from __future__ import annotations

import ast
import operator
import sys
import threading
from collections.abc import Hashable, Iterator, Set
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from slurmkit.pool.driver.code import is_users
from slurmkit.pool.driver.statements import (
    Effect,
    combined,
    effects_in,
    fixed_parameters,
    has_repeats,
    loops_in,
    mark_of,
)

MOST_CODE_OBJECTS = 4096
_HISTORY = "_ih"  # where IPython keeps the text of each cell
_RUN_TEXT = frozenset({"exec", "get_ipython"})  # the second is what a magic becomes


def _value_of(name: str, frame: FrameType) -> object:
    return frame.f_locals.get(name, frame.f_globals.get(name))


class _Outline:
    """The statements of one function or script that matter, and where the driver was for each at the last look."""

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code  # so that no other takes its id
        self.is_users = is_users(frame.f_globals)
        self.is_top_level = frame.f_globals.get("__name__") == "__main__" and code.co_name[:5] in ("<modu", "<cell")
        self._loops = list(loops_in(code)) if self.is_users else []
        self._parameters = fixed_parameters(code) if self.is_users else []
        self._read_for: object = None
        self._effects: list[tuple[int, Effect]] = []
        self._in_loops: list[tuple[int, Effect]] = []  # around the last place
        self._last_place: object = None
        self._places: dict[int, object] = {}
        self._repeats: dict[
            str, tuple[object, bool]
        ] = {}  # of the lists that loops run over, with their ids and lengths

    def concerns(self, frame: FrameType, wanted: Set[str]) -> bool:
        if (sizes := (len(frame.f_globals), len(wanted))) != self._read_for:  # a new global may be what it calls
            self._read_for, self._last_place = sizes, None
            effects = effects_in(self.code, frame.f_globals)
            self._effects = [(offset, effect) for offset, effect in effects if not wanted.isdisjoint(effect.names)]
        return bool(self._effects)

    def _has_repeats(self, name: str, frame: FrameType) -> bool:
        if not isinstance(items := _value_of(name, frame), (list, tuple)):
            return False
        if name not in self._repeats or self._repeats[name][0] != (id(items), len(items)):
            self._repeats[name] = (id(items), len(items)), has_repeats(items)
        return self._repeats[name][1]

    def turn(self, frame: FrameType, offset: int) -> list[Hashable]:
        """Return a mark that differs for each turn of the loops around both `offset` and the frame's present place."""
        found: list[Hashable] = []
        for start, stop, variables, source in self._loops:
            if start <= offset <= stop and start <= frame.f_lasti <= stop:
                is_told = variables and not (source and self._has_repeats(source, frame))
                found += [mark_of(_value_of(name, frame)) for name in variables] if is_told else [object()]
        return found

    def loop_variables(self, frame: FrameType) -> Iterator[str]:
        """Name the variables of the loops around the frame's present place."""
        return (name for loop in self._loops if loop.start <= frame.f_lasti <= loop.stop for name in loop.variables)

    def arguments(self, frame: FrameType) -> list[Hashable]:
        """Mark the frame's arguments, which tell one call from the next where the loop is in C, as `map`'s is."""
        return [mark_of(frame.f_locals.get(name)) for name in self._parameters]

    def passed(self, frame: FrameType, callers: list[object]) -> Iterator[Effect]:
        """Yield the effects of the statements that may have run since the last call."""
        effects = self._in_loops
        if (frame.f_lasti, callers) != self._last_place:
            effects, self._last_place = self._effects, (frame.f_lasti, callers)
            self._in_loops = [(offset, effect) for offset, effect in effects if self.turn(frame, offset)]
        for offset, effect in effects:
            place = offset < frame.f_lasti, self.turn(frame, offset), callers
            if self._places.get(offset, (False, [], callers)) != place:
                yield effect
            self._places[offset] = place


class _Statement(NamedTuple):
    """The one that the top level of the script is running, and where it is in IPython's history."""

    codes: list[CodeType]  # more than one if it calls `exec`; the outermost last
    cell: int  # 0 outside IPython
    line: int


def _effects_between(old: _Statement, new: _Statement, variables: dict[str, Any]) -> list[Effect] | None:
    """Return the effects of the statements from `old` to `new`, or None if those are not known."""
    first, last, effects = (old.cell, old.line), (new.cell, new.line), list[Effect]()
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
                    effects += (effect for _, effect in effects_in(code, variables))
    return effects


class Resets:
    def __init__(self) -> None:
        self._outlines: dict[int, _Outline] = {}
        self._statement: _Statement | None = None
        self.rebound_by_tasks: set[str] = set()  # the globals that their code assigns to

    def _outline_of(self, frame: FrameType) -> _Outline:
        if len(self._outlines) > MOST_CODE_OBJECTS:
            self._outlines.clear()
        return self._outlines.get(id(frame.f_code)) or self._outlines.setdefault(id(frame.f_code), _Outline(frame))

    def look(self, frame: FrameType | None, wanted: Set[str]) -> Effect | None:
        """What this thread and the main one may have done since the last look. `wanted` only ever grows."""
        effects = self._passed_in(frame, wanted)
        if (main := threading.main_thread().ident) != threading.get_ident():  # it may reset for those that submit
            effects += self._passed_in(sys._current_frames().get(main or 0), wanted)
        return combined(effects) if effects else None

    def _passed_in(self, frame: FrameType | None, wanted: Set[str]) -> list[Effect]:
        effects: list[Effect] = []
        codes: list[CodeType] = []
        outermost: FrameType | None = None
        while frame:
            outline = self._outlines.get(id(frame.f_code)) or self._outline_of(frame)
            # IPython's own start-up script is further out, with other globals.
            if outline.is_top_level and (not outermost or outermost.f_globals is frame.f_globals):
                codes.append(frame.f_code)
                outermost = frame
            if outline.is_users and wanted and outline.concerns(frame, wanted):
                effects += outline.passed(frame, list(self._callers_places(frame)))
                # Any iterator may give the same value again, and nothing shows that turn.
                if self.rebound_by_tasks and (
                    names := self.rebound_by_tasks.intersection(outline.loop_variables(frame))
                ):
                    effects.append(Effect(assigned=frozenset(names)))
            frame = frame.f_back
        if outermost:
            effects += self._since_last_statement(codes, outermost, wanted)
        return effects

    def _since_last_statement(self, codes: list[CodeType], frame: FrameType, wanted: Set[str]) -> list[Effect]:
        """List the effects since the last top-level statement. `frame` is the outermost."""
        old, variables = self._statement, frame.f_globals
        if old and len(old.codes) == len(codes) and all(map(operator.is_, old.codes, codes)):
            return []
        self._statement = new = _Statement(codes, len(variables.get(_HISTORY, ())), frame.f_lineno)
        effects = _effects_between(old, new, variables) if old else []
        return [Effect(cleared=frozenset(wanted))] if effects is None else effects

    def _callers_places(self, frame: FrameType) -> Iterator[object]:
        """Yield the callers' places, which tell one call of a function from the next."""
        while caller := frame.f_back:
            yield caller.f_lasti, self._outline_of(caller).turn(caller, caller.f_lasti)
            yield self._outline_of(frame).arguments(frame)
            frame = caller
