"""Undoing in place what a task does to its argument. It covers the usual objects, so the caller must verify it."""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from slurmkit.pool.wire.arrays import is_plain_array, shared_mapping_of
from slurmkit.pool.wire.functions import ABSENT
from slurmkit.pool.wire.values import ATOMIC, is_pickled_by_name

_LEFT_ALONE = ("multiprocessing", "pandas", "slurmkit.pool.worker")  # their objects keep books that no digest shows
_Step = tuple[Callable[[Any, Any], None], Any, Any]  # how to restore an object, the object, and what it held


def _differ(now: Any, before: Any) -> bool:
    return len(now) != len(before) or any(map(operator.is_not, now, before))


def _restore_dict(value: Any, before: dict[Any, Any]) -> None:
    if _differ(value, before) or _differ(value.values(), before.values()):
        value.clear()
        value.update(before)


def _restore_members(value: Any, before: list[Any]) -> None:
    if _differ(value, before):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(before)


def _restore_array(array: Any, before: Any) -> None:
    array[...] = before


def _restore_slot(slot: Any, value: object, before: object) -> None:
    if before is ABSENT:
        slot.__delete__(value)
    else:
        slot.__set__(value, before)


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[Any]:
    bases = (base for base in kind.__mro__ if vars(base).get("__slots__"))
    return [each for base in bases for each in vars(base).values() if type(each) is MemberDescriptorType]


def _save(value: Any, steps: list[_Step]) -> list[Any]:
    """Add the steps that restore one object. Returns the objects that it holds."""
    kind: Any = type(value)
    parts: list[Any] = []
    if is_plain_array(kind):
        if value.flags.writeable and shared_mapping_of(value) is None:  # a write to a file is meant to last
            steps.append((_restore_array, value, value.copy()))
        return parts
    if str(kind.__module__).startswith("pandas") and hasattr(kind, "iloc"):  # the task works on a copy of its insides
        steps.append((_restore_dict, vars(value), dict(vars(value))))
        vars(value).update((name, part) for name, part in vars(value.copy()).items() if name != "_flags")
        return parts
    if is_pickled_by_name(kind) or str(kind.__module__).startswith(_LEFT_ALONE):
        return parts
    if isinstance(value, dict):
        steps.append((_restore_dict, value, dict(value)))
        parts += value.values()
    elif isinstance(value, (list, set, deque)):
        steps.append((_restore_members, value, list(value)))
        parts += value
        return parts
    elif isinstance(value, tuple):
        parts += value
    for slot in _slots_of(kind):
        try:
            parts.append(slot.__get__(value))
        except AttributeError:
            parts.append(ABSENT)
        steps.append((functools.partial(_restore_slot, slot), value, parts[-1]))
    if kind.__dictoffset__ and kind.__module__ != "builtins":
        parts.append(vars(value))
    return parts


def _steps_for(item: object) -> list[_Step]:
    steps, waiting, seen = list[_Step](), [item], set[int]()
    with suppress(Exception):  # as from a container's own methods
        while waiting:
            if type(value := waiting.pop()) not in ATOMIC and id(value) not in seen:
                seen.add(id(value))
                waiting += _save(value, steps)
    return steps


def each_undone(items: Iterable[Any]) -> Generator[Any]:
    """Yield each item, and put it back as it was when the next is asked for or the iterator is closed."""
    for item in items:
        steps = _steps_for(item)
        try:
            yield item
        finally:
            for restore, value, before in steps:
                with suppress(Exception):
                    restore(value, before)
