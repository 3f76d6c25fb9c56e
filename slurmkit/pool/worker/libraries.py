"""Setting the state of a worker's own libraries to the driver's."""

from __future__ import annotations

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


def overwrite(own: Any, copy: Any) -> bool:
    """Give an object the contents of another, past any checks of its class's. Returns whether that could be done."""
    base: Any = next((kind for kind in TABLES if isinstance(own, kind)), None)
    if base:
        base.clear(own)
        contents = base.items(copy) if isinstance(own, dict) else base.__iter__(copy)
        (base.update if isinstance(own, (dict, set)) else base.extend)(own, contents)
    if has_attributes := hasattr(copy, "__dict__") and not isinstance(copy, FunctionType):
        vars(own).clear()
        vars(own).update(vars(copy))
    return bool(base) or has_attributes
