"""Taking apart methods and decorated functions."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

ABSENT = object()
CachedFunction: Any = type(functools.cache(abs))


def cell_contents(cell: CellType, _: object = None, absent: object = ABSENT) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return absent


def wrapped_by(value: object) -> list[Any] | None:
    if isinstance(value, (classmethod, staticmethod)):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset, value.fdel]
    return [value.func] if isinstance(value, functools.cached_property) else None


def functions_within(value: object, depth: int = 8) -> Iterator[Any]:
    """The functions, cached ones among them, that a method or a decorated function consists of."""
    inner = wrapped_by(value) or []
    if isinstance(value, CachedFunction):
        yield value
        inner = [value.__wrapped__]
    elif isinstance(value, FunctionType):
        yield value
        inner = [cell_contents(cell) for cell in value.__closure__ or ()]
    for each in inner if depth else ():
        yield from functions_within(each, depth - 1)
