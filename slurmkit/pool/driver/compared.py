"""The constants that tasks compare with `is`, such as `MISSING = "n/a"`. Each must be one object in a worker too."""

from __future__ import annotations

import datetime
import itertools
import pathlib
import sys
from collections.abc import Iterable
from typing import Any

from slurmkit.pool.wire.values import UNSHARED, is_constant

_OTHER_VALUES = (pathlib.PurePath, datetime.date, datetime.timedelta, range)
_ALWAYS_ONE_OBJECT = (None, True, False, (), *range(-5, 257))
_SINGLETONS = frozenset(map(id, _ALWAYS_ONE_OBJECT))


def items_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return itertools.chain(dict.keys(value), dict.values(value))
    return value if type(value) in (list, tuple, set, frozenset) else ()


def _is_copied(value: object) -> bool:
    is_a_value = isinstance(value, _OTHER_VALUES) and type(value).__module__ != "__main__"
    return (is_a_value or is_constant(value)) and id(value) not in _SINGLETONS


class Compared(dict[int, object]):
    """They are kept by their ids. `version` is a new object whenever there are new ones."""

    version = object()

    def new_among(self, values: Iterable[object]) -> list[object]:
        return [value for value in values if id(value) not in self and _is_copied(value)]

    def add(self, constants: list[object]) -> None:
        """Add some, and let go of those that nothing else holds."""
        for key in list(self):
            value = self.pop(key)
            if sys.getrefcount(value) > UNSHARED:
                self[key] = value
        self.update(zip(map(id, constants), constants))
        self.version = object()
