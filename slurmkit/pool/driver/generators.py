"""Random generators, of which each task has a copy. Of one that a function carries, only one copy may be drawn from."""

from __future__ import annotations

import functools
import gc
import itertools
import logging
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from slurmkit.pool.errors import TransferError
from slurmkit.pool.wire.pickler import is_installed_file
from slurmkit.pool.wire.values import ATOMIC

_TYPES = {
    "numpy.random": ("Generator", "RandomState", "BitGenerator", "SeedSequence"),
    "scipy.stats.qmc": ("QMCEngine",),
    "torch": ("Generator",),
}
MOST_ARGUMENTS = 64  # generators whose last state is remembered

logger = logging.getLogger("slurmkit")


def _is_generator(kind: type) -> bool:
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    loaded = [(sys.modules[module], names) for module, names in _TYPES.items() if module in sys.modules]
    return any(issubclass(kind, getattr(module, name, ())) for module, names in loaded for name in names)


is_generator: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_generator)


def module_that_uses(generator: object) -> str | None:
    """Return `random` or `numpy.random`, if this is the generator behind that module's functions."""
    for name in ("random", "numpy.random"):
        if name in sys.modules and getattr(sys.modules[name].random, "__self__", None) is generator:
            return name
    return None


def _is_just_seeded(generator: Any) -> bool:
    """Tell whether nothing was drawn since it was seeded.

    Seeding leaves a mark at the start of a Mersenne Twister's state, which its first draw removes.
    """
    legacy = getattr(sys.modules.get("numpy.random"), "RandomState", ())
    if isinstance(generator, random.Random):
        key = random.Random.getstate(generator)[1]
    elif isinstance(generator, legacy) and (state := generator.get_state(legacy=False))["bit_generator"] == "MT19937":
        key = state["state"]["key"][:2].tolist()
    else:
        return False
    return bool(key[0] == 1 << 31 or key[1] == (1812433253 * (key[0] ^ key[0] >> 30) + 1) % (1 << 32))


def _state_of(generator: Any) -> bytes:
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


def _is_searched(kind: type) -> bool:
    """Whether to look for generators in its instances. A library's fitted model keeps one that it has done with."""
    is_a_librarys = is_installed_file(str(getattr(sys.modules.get(kind.__module__), "__file__", "")))
    is_code = issubclass(kind, (type, ModuleType, FunctionType))
    return issubclass(kind, (dict, list, tuple)) or not (kind in ATOMIC or is_code or is_a_librarys)


def _found_within(value: object, wanted: dict[int, Any]) -> Iterator[Any]:
    level, seen = [value], set[int]()
    while level and not wanted.keys() <= seen:
        kinds = {kind for kind in set(map(type, level)) if is_generator(kind) or _is_searched(kind)}
        new = {id(each): each for each in level if type(each) in kinds and id(each) not in seen}
        seen.update(new)
        yield from (new.pop(key) for key in wanted.keys() & new.keys())
        level = gc.get_referents(*new.values())


@dataclass
class _Known:
    generator: Any  # so that no other takes its id
    number: int
    state: bytes


class Generators:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._known: dict[int, _Known] = {}
        self._drawn_from: dict[int, bytes] = {}  # the copy, by the generator's number
        self._most_known = 1024
        self._passed: dict[int, tuple[Any, bytes]] | None = {}  # each with its state; None once the user is warned

    def note_arguments(self, calls: Iterable[object], kept: Iterable[object]) -> None:
        """Warn if a task is given a generator just as an earlier task was. In plain calls it would have moved on.

        `calls` has each task's arguments. `kept` is what their pickle keeps, which includes its generators.
        """
        wanted = {id(each): each for each in kept if is_generator(type(each)) and type(each).__name__ != "SeedSequence"}
        found = (each for call in calls for each in _found_within(call, wanted))
        for generator in found if wanted and self._passed is not None else ():
            if self._passed is None:
                return
            key, state = id(generator), _state_of(generator)
            if self._passed.pop(key, (None, b""))[1] == state:
                self._passed = None
                logger.warning(
                    "two tasks were passed the same random generator, as an argument or inside one. If they draw from "
                    "it, they get the same numbers. Give each task its own, as in pool.map(simulate, rng.spawn(100))"
                )
            else:
                self._passed = dict([*self._passed.items(), (key, (generator, state))][-MOST_ARGUMENTS:])

    def number_of(self, generator: Any) -> int:
        """Number a generator.

        The number lasts while the driver draws from it, and changes when the driver gives it another seed.
        """
        if not (known := self._known.get(id(generator))):
            self._forget_unused()
            known = self._known[id(generator)] = _Known(generator, next(self._numbers), b"")
        if _is_just_seeded(generator):
            state = _state_of(generator)
            if known.state != state:
                known.number, known.state = next(self._numbers), state
        return known.number

    def forget_seeds(self) -> None:
        """The driver has seeded some generator, perhaps as it had before."""
        for known in self._known.values():
            known.state = b""

    def _forget_unused(self) -> None:
        if len(self._known) > self._most_known:
            for key, known in list(self._known.items()):
                if sys.getrefcount(known.generator) <= 2:  # the record's reference, and this call's
                    self._drawn_from.pop(self._known.pop(key).number, None)
            self._most_known = max(1024, 2 * len(self._known))

    def on_draw(self, number: int, copy: bytes) -> TransferError | None:
        """A task has drawn from this copy. Returns its error, if an earlier one has drawn from another."""
        if self._drawn_from.setdefault(number, copy) == copy:
            return None
        return TransferError(
            "this task drew the same random numbers as another, since each has a copy of a generator that their "
            "function holds or uses as a global. Give each task its own as an argument, as in "
            "pool.map(simulate, rng.spawn(100)), or make one inside the task from a seed that you pass"
        )
