"""The [values] of the settings: constants, lists and tables for the rules' expressions."""

from __future__ import annotations

import keyword
import math
from collections.abc import Collection, Iterator
from typing import Any

from slurmkit.escaping import quoted
from slurmkit.site import PolicyError

TEXT, NUMBER, TRUTH = "text", "a number", "true or false"
LIST_OF, TABLE_OF = "a list of ", "a table of "
DEEPEST_TABLE = 4
LARGEST_NUMBER = 2**53


def is_container(kind: str) -> bool:
    return kind.startswith((LIST_OF, TABLE_OF))


def type_of(value: object, place: str, depth: int = 0) -> str:
    """Return the type of a value, in words. Raises if a rule cannot use it."""
    if isinstance(value, bool):
        return TRUTH
    if isinstance(value, (int, float)) and (abs(value) <= LARGEST_NUMBER or value == math.inf):
        return NUMBER
    if isinstance(value, str) and "\0" not in value:
        return TEXT
    if isinstance(value, list):
        if all(type_of(item, place, DEEPEST_TABLE) == TEXT for item in value):
            return LIST_OF + TEXT
        if all(type_of(item, place, DEEPEST_TABLE) == NUMBER for item in value):
            return LIST_OF + NUMBER
        raise PolicyError(f"{place} must hold only texts or only numbers")
    if isinstance(value, dict) and value and depth < DEEPEST_TABLE:
        (first, kind), *others = ((key, type_of(item, f"{place}.{key}", depth + 1)) for key, item in value.items())
        for key, other in others:
            if other != kind:
                raise PolicyError(f"{place}.{key} is {other}, but {place}.{first} is {kind}; make two tables")
        return TABLE_OF + kind
    raise PolicyError(f"{place} cannot be {quoted(value)}; it must be a number, text, true, false, a list or a table")


def read_values(table: object, taken: Collection[str]) -> dict[str, Any]:
    """Check [values]. `taken` has the names that expressions have already."""
    if not isinstance(table, dict):
        raise PolicyError(f"values must be a table, not {quoted(table)}")
    for name, value in table.items():
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            raise PolicyError(f"values: {quoted(name)} cannot be a name in a rule; use letters, digits and _")
        if name in taken:
            raise PolicyError(f"values.{name} has the name of a fact or a function; rename it")
        type_of(value, f"values.{name}")
    return table


def for_lua(value: Any) -> Any:
    """Return a value as lua/expressions.lua has it, where a list is a table with `true` for each item."""
    if isinstance(value, dict):
        return {key: for_lua(item) for key, item in value.items()}
    return dict.fromkeys(value, True) if isinstance(value, list) else value


def leaves(value: Any) -> Iterator[Any]:
    """Yield the numbers, texts and truths in a value."""
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value
