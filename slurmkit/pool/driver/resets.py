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
from collections.abc import Hashable, Iterable, Iterator, Set
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from slurmkit.pool.driver.code import Names, is_own, is_users, names_in
from slurmkit.pool.driver.effects import MODULE_SEED, Effect, Known, combined, effects_in, users_functions_in
from slurmkit.pool.driver.library_writes import LibraryChange
from slurmkit.pool.driver.loops import Loop, Path, fixed_parameters, has_repeats, loops_in, mark_of
from slurmkit.pool.driver.patches import changed_in_libraries
from slurmkit.pool.driver.statements import follow

MOST_CODE_OBJECTS = 4096
_HISTORY = "_ih"  # where IPython keeps the text of each cell
_RUN_TEXT = frozenset({"exec", "get_ipython"})  # the second is what a magic becomes
# A loop over any of these gives no value twice, unless its arguments have repeats.
_DISTINCT = frozenset(
    """range enumerate zip sorted reversed list tuple set len items keys product combinations permutations
    arange linspace logspace tqdm trange""".split()
)
_WITHOUT_REPEATS = (range, dict, set, frozenset, int, float)
_of_modules: WeakKeyDictionary[ModuleType, tuple[object, int, frozenset[LibraryChange]]] = WeakKeyDictionary()


def _value_at(path: Path, frame: FrameType) -> object:
    return follow(frame.f_locals.get(path[0], frame.f_globals.get(path[0])), path[1:])


class _Turn(NamedTuple):
    """Where some loops are."""

    marks: list[Any]
    is_telling: bool  # whether the marks are sure to differ in another turn


class _Outline:
    """The statements of one function or script that matter, and where the driver was for each at the last look."""

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code  # so that no other takes its id
        self.is_users = is_users(frame.f_globals)
        self.is_top_level = frame.f_globals.get("__name__") == "__main__" and code.co_name[:5] in ("<modu", "<cell")
        self._loops = list(loops_in(code)) if self.is_users else []
        self._parameters = fixed_parameters(code) if self.is_users else []
        self._read_for: object = None
        self.effects: list[tuple[int, Effect]] = []
        self._in_loops: list[tuple[int, Effect]] = []  # around the last place
        self._last_place: object = None
        self._places: dict[int, object] = {}
        self._repeats: dict[Path, tuple[object, bool]] = {}  # of what loops run over, with its id and length

    def read_anew(self, frame: FrameType, wanted: Set[str], known: Known) -> Effect | None:
        """Read the statements again if need be, and then return the effect of them all."""
        if (sizes := (len(frame.f_globals), len(wanted))) == self._read_for:  # a new global may be what it calls
            return None
        self._read_for, self._last_place = sizes, None
        effects = list(effects_in(self.code, frame.f_globals, known))
        self.effects = [
            (offset, effect) for offset, effect in effects if effect.handed_on or not wanted.isdisjoint(effect.names)
        ]
        return combined(effect for _, effect in effects)

    def _may_repeat(self, path: Path, frame: FrameType) -> bool:
        if path[-1] in _DISTINCT:
            return False
        if not isinstance(value := _value_at(path, frame), (list, tuple, str)):
            return not isinstance(value, _WITHOUT_REPEATS)
        if path not in self._repeats or self._repeats[path][0] != (id(value), len(value)):
            self._repeats[path] = (id(value), len(value)), has_repeats(value)
        return self._repeats[path][1]

    def _shows_its_turns(self, loop: Loop, frame: FrameType) -> bool:
        """Whether its variables have other values in each turn."""
        if loop.sources is None or not loop.variables:
            return False
        if loop.is_listed:
            return not has_repeats([_value_at(path, frame) for path in loop.sources])
        return not any(self._may_repeat(path, frame) for path in loop.sources)

    def turn(self, frame: FrameType, offset: int) -> _Turn:
        """Mark the turn of the loops around both `offset` and the frame's present place."""
        loops = [
            loop
            for loop in self._loops
            if loop.start <= min(offset, frame.f_lasti) and max(offset, frame.f_lasti) <= loop.stop
        ]
        marks = [[mark_of(_value_at((name,), frame)) for name in loop.variables] for loop in loops]
        return _Turn(marks, all(self._shows_its_turns(loop, frame) for loop in loops))

    def arguments(self, frame: FrameType) -> list[Hashable]:
        """Mark the frame's arguments, which tell one call from the next where the loop is in C, as `map`'s is."""
        return [mark_of(frame.f_locals.get(name)) for name in self._parameters]

    def passed(self, frame: FrameType, callers: _Turn) -> Iterator[Effect]:
        """Yield the effects of the statements that may have run since the last call."""
        effects = self._in_loops
        if (frame.f_lasti, callers.marks) != self._last_place or not callers.is_telling:
            effects, self._last_place = self.effects, (frame.f_lasti, callers.marks)
            self._in_loops = [(offset, effect) for offset, effect in effects if self.turn(frame, offset).marks]
        for offset, effect in effects:
            turn = self.turn(frame, offset)
            place = offset < frame.f_lasti, turn.marks, callers.marks
            if self._places.get(offset, (False, [], callers.marks)) != place:
                yield effect
            elif not (turn.is_telling and callers.is_telling):
                # Wrongly taking a generator for seeded again would let two tasks draw the same numbers.
                yield effect._replace(altered=effect.altered - {"seed"})
            self._places[offset] = place


class _Statement(NamedTuple):
    """The one that the top level of the script is running, and where it is in IPython's history."""

    codes: list[CodeType]  # more than one if it calls `exec`; the outermost last
    cell: int  # 0 outside IPython
    line: int


def _cells(variables: dict[str, Any], first: tuple[int, int], last: tuple[int, int]) -> Iterator[CodeType]:
    """Yield the statements in IPython's history from one cell and line to another."""
    for cell in range(first[0], last[0] + 1):
        with suppress(SyntaxError, ValueError):  # then the cell has not run
            for node in ast.parse(variables[_HISTORY][cell - 1]).body:
                if first <= (cell, node.end_lineno or 0) and (cell, node.lineno) <= last:
                    yield compile(ast.Module([node], []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def _is_in_the_history(old: _Statement, new: _Statement) -> bool:
    """Whether IPython has all the statements from `old` to `new`."""
    is_unrecorded = old.cell == new.cell and old.codes[-1].co_filename != new.codes[-1].co_filename
    return bool(old.cell) and (old.cell, old.line) <= (new.cell, new.line) and not is_unrecorded


def _changed_by_import(module: ModuleType) -> frozenset[LibraryChange]:
    """Read a module's top-level code, once for all pools. A reload gives it a new spec."""
    spec, size, changes = _of_modules.get(module, (None, 0, frozenset()))
    if spec is not module.__spec__ or size != len(vars(module)):
        with suppress(Exception):  # its file may have been edited or removed
            name, variables = module.__name__, vars(module)
            code = SourceFileLoader(name, str(module.__file__)).get_code(name)  # pytest's loader gives none
            changes = frozenset(change for _, change in changed_in_libraries(code, variables)) if code else changes
        _of_modules[module] = module.__spec__, len(vars(module)), changes
    return changes


class Resets:
    def __init__(self) -> None:
        self._outlines: dict[int, _Outline] = {}
        self._statement: _Statement | None = None
        self.known: Known = {}  # clear it when a module is reloaded
        self._of_tasks: set[Names] = set()  # by which the tasks' code is known
        self._handed_on: set[tuple[CodeType, frozenset[str]]] = set()  # with what each resets
        self.in_libraries: frozenset[LibraryChange] = frozenset()
        self.in_queries: frozenset[str] = frozenset()
        self.written: frozenset[str] = frozenset()
        self._modules = {"__main__"}  # that have been looked at
        self._module_count = 0
        self.has_seeded = False  # whether the driver's code seeds the generator of `random` or `numpy.random`

    @property
    def count_standing(self) -> int:
        """It grows whenever more is known of what the driver does."""
        return len(self.in_libraries) + len(self.in_queries) + len(self.written)

    def note_tasks(self, code: Iterable[Names]) -> None:
        self._of_tasks.update(code)

    def changed_by(self, function: object) -> set[LibraryChange]:
        """Return what a function of the user's may change in libraries."""
        functions = users_functions_in([getattr(function, "func", function)])
        effects = (
            effect for each in functions for _, effect in effects_in(each.__code__, each.__globals__, self.known)
        )
        return set(combined(effects).in_libraries)

    def _note_standing(self, effect: Effect) -> None:
        """Note what some statements do that lasts, wherever the driver is among them."""
        self.in_libraries |= effect.in_libraries
        self.in_queries |= effect.in_queries
        self.written |= effect.names
        self.has_seeded |= MODULE_SEED in effect.altered

    def _read_new_modules(self) -> None:
        """Note what the user's modules have changed in libraries as they were imported. No worker may import them."""
        modules, self._module_count = sys.modules.copy(), len(sys.modules)
        for name in modules.keys() - self._modules:
            if is_own(module := modules[name]):
                self.in_libraries |= _changed_by_import(module)
        self._modules.update(modules)

    def _unseen(self, wanted: Set[str]) -> Iterator[Effect]:
        """Yield the effects of the functions that a thread or a library may have called."""
        for code, names in self._handed_on:
            is_a_tasks = bool(code.co_names) and names_in(code) in self._of_tasks
            if not wanted.isdisjoint(names) and id(code) not in self._outlines and not is_a_tasks:
                yield Effect(cleared=names)

    def _outline_of(self, frame: FrameType) -> _Outline:
        if len(self._outlines) > MOST_CODE_OBJECTS:
            self._outlines.clear()
            self.known.clear()
        return self._outlines.get(id(frame.f_code)) or self._outlines.setdefault(id(frame.f_code), _Outline(frame))

    def look(self, frame: FrameType | None, wanted: Set[str]) -> Effect | None:
        """What this thread and the main one may have done since the last look. `wanted` only ever grows."""
        if len(sys.modules) != self._module_count:
            self._read_new_modules()
        effects = self._passed_in(frame, wanted)
        if (main := threading.main_thread().ident) != threading.get_ident():  # it may reset for those that submit
            effects += self._passed_in(sys._current_frames().get(main or 0), wanted)
        for effect in effects:
            self._handed_on.update(effect.handed_on)
        if self._handed_on:
            effects += self._unseen(wanted)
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
            if outline.is_users and (whole := outline.read_anew(frame, wanted, self.known)):
                self._note_standing(whole)
            if outline.effects:
                effects += outline.passed(frame, self._callers_places(frame))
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
        first = (old.cell, old.line) if old and old.cell else (1, 0)
        statements = list(_cells(variables, first, (new.cell, new.line)))
        effects = [effect for code in statements for _, effect in effects_in(code, variables, self.known)]
        self._note_standing(whole := combined(effects))
        self._handed_on.update(whole.handed_on)
        if not old:
            return []
        is_known = _is_in_the_history(old, new) and all(_RUN_TEXT.isdisjoint(code.co_names) for code in statements)
        return effects if is_known else [Effect(cleared=frozenset(wanted))]

    def _callers_places(self, frame: FrameType) -> _Turn:
        """Mark the callers' places, which tell one call of a function from the next."""
        marks, is_telling = list[object](), True
        while caller := frame.f_back:
            turn = self._outline_of(caller).turn(caller, caller.f_lasti)
            marks += caller.f_lasti, turn.marks, self._outline_of(frame).arguments(frame)
            frame, is_telling = caller, is_telling and turn.is_telling
        return _Turn(marks, is_telling)
