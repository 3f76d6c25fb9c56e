"""Setting the state of a worker's own libraries to the driver's."""

from __future__ import annotations

from contextlib import suppress
from types import FunctionType
from typing import Any

from slurmkit.pool.wire.functions import ABSENT
from slurmkit.pool.wire.values import TABLES, is_constant


class Attributes:
    """Those of a library's object, which may itself allow no weak reference."""

    __slots__ = ("__weakref__", "_owner")

    def __init__(self, owner: object) -> None:
        if owner is None:
            raise AttributeError("the library has not made the object in this process")
        object.__setattr__(self, "_owner", owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setattr__(self, name: str, value: object) -> None:
        own = getattr(self._owner, name, ABSENT)
        if own is not value and not (type(own) is type(value) and is_constant(own) and own == value):
            setattr(self._owner, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._owner, name)


def _tell_its_class(own: dict[Any, Any], items: dict[Any, Any]) -> None:
    """Set the items that differ in the usual way, so that the class can drop what it has worked out from them."""
    for key, value in items.items():
        with suppress(Exception):
            if dict.get(own, key, ABSENT) != value:
                own[key] = value


def overwrite(own: Any, copy: Any) -> bool:
    """Give an object the contents of another, past any checks of its class's. Returns whether that could be done."""
    base: Any = next((kind for kind in TABLES if isinstance(own, kind)), None)
    if not isinstance(copy, base or type(own)):
        return False
    if type(copy) is dict and type(own) is not dict:
        _tell_its_class(own, copy)
    if base:
        base.clear(own)
        contents = base.items(copy) if isinstance(own, dict) else base.__iter__(copy)
        (base.update if isinstance(own, (dict, set)) else base.extend)(own, contents)
    if has_attributes := type(own) is type(copy) and hasattr(own, "__dict__") and type(own) is not FunctionType:
        vars(own).clear()
        vars(own).update(vars(copy))
    return bool(base) or has_attributes
