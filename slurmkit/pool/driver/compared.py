"""The constants that tasks compare with `is`, such as `MISSING = "n/a"`. Each must be one object in a worker too."""

from __future__ import annotations

import datetime
import itertools
import pathlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from slurmkit.pool.wire.stand_ins import trace_of
from slurmkit.pool.wire.values import drop_unheld, is_constant

MOST_TRACES = 32  # a search for more takes longer than pickling with stand-ins
_OTHER_VALUES = (pathlib.PurePath, datetime.date, datetime.timedelta, range)
_ALWAYS_ONE_OBJECT = (None, True, False, (), *range(-5, 257))
_SINGLETONS = frozenset(map(id, _ALWAYS_ONE_OBJECT))


class Constant(NamedTuple):
    value: object
    name: str = ""  # if it is a library's


def items_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return itertools.chain(dict.keys(value), dict.values(value))
    return value if type(value) in (list, tuple, set, frozenset) else ()


def _is_copied(value: object) -> bool:
    is_a_value = isinstance(value, _OTHER_VALUES) and type(value).__module__ != "__main__"
    return (is_a_value or is_constant(value)) and id(value) not in _SINGLETONS and value == value


class Compared(dict[int, object]):
    """They are kept by their ids. `version` is a new object whenever there are new ones."""

    def __init__(self) -> None:
        self.version = object()
        self.traces: set[bytes] = set()  # a pickle with none of these has none of the constants
        self.in_libraries: dict[int, str] = {}  # the names of those such as `math.inf`

    def new_among(self, found: Iterable[Constant]) -> list[Constant]:
        new = (each for each in found if id(each.value) not in (self.in_libraries if each.name else self))
        return [each for each in new if _is_copied(each.value)]

    def add(self, constants: list[Constant]) -> None:
        """Add some, and let go of those that nothing else holds."""
        drop_unheld(self)
        self.update((id(each.value), each.value) for each in constants)
        self.in_libraries = {key: name for key, name in self.in_libraries.items() if key in self}
        self.in_libraries.update((id(each.value), each.name) for each in constants if each.name)
        self.traces = set(map(trace_of, self.values())) if len(self) <= MOST_TRACES else {b""}
        self.version = object()
