"""Hashes that an object has stored. Text hashes differently in each process, unless PYTHONHASHSEED is set."""

from __future__ import annotations

import dis
import functools
import gc
import pickle
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from slurmkit.pool.wire.functions import functions_within

PROBE = "slurmkit"
SMALLEST_HASH = 1 << 36  # all but one in a hundred million are larger
_NUMBERS = frozenset({int, float, complex, bool})


def _may_keep(code: CodeType) -> bool:
    """Whether it does more than a `__hash__` that only computes."""
    assigns = any(step.opname in ("STORE_ATTR", "STORE_SUBSCR") for step in dis.get_instructions(code))
    return code.co_name != "__hash__" or assigns or "__setattr__" in code.co_names


@functools.lru_cache(maxsize=1024)
def may_store_a_hash(kind: Any) -> bool:
    """Whether the class calls `hash`, has its own `__hash__`, and does nothing to compute that anew when loaded."""
    if not isinstance(kind.__hash__, FunctionType) or kind.__reduce__ is not object.__reduce__:
        return False
    is_restored = not getattr(getattr(kind, "__setstate__", None), "__name__", "_dataclass").startswith("_dataclass")
    parts = (part for base in kind.__mro__ for value in vars(base).values() for part in functions_within(value))
    codes = [part.__code__ for part in parts if isinstance(part, FunctionType)]
    return not is_restored and any("hash" in code.co_names and _may_keep(code) for code in codes)


def _is_numeric(value: object) -> bool:
    return type(value) in _NUMBERS or (type(value) in (tuple, frozenset) and all(map(_is_numeric, value)))  # type: ignore[call-overload]


def _values_in(state: object) -> list[Any]:
    if isinstance(state, dict):
        return list(state.values())
    is_with_slots = type(state) is tuple and all(type(part) in (dict, type(None)) for part in state)
    return [value for part in state for value in _values_in(part)] if is_with_slots else gc.get_referents(state)  # type: ignore[attr-defined]


def _make_if_hashes_agree(probe: int, name: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if hash(PROBE) != probe:
        raise pickle.UnpicklingError(
            f"a {name} has stored its hash, and text has other hashes in each process. Start Python with "
            "PYTHONHASHSEED=0, or have the class's __hash__ compute it each time"
        )
    return make(*arguments)


def reduce_with_its_hash(value: Any) -> Any:
    """Reduce an object so that it refuses to load where the hash that it has stored would be wrong."""
    reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if isinstance(reduced, str) or len(reduced) < 3:
        return NotImplemented
    values = _values_in(reduced[2])
    stored = [each for each in values if type(each) is int and abs(each) > SMALLEST_HASH]
    if not stored or all(map(_is_numeric, (*values, *reduced[1][1:]))) or hash(value) not in stored:
        return NotImplemented
    return _make_if_hashes_agree, (hash(PROBE), type(value).__name__, *reduced[:2]), *reduced[2:]
