"""Results as pickles that a later run can load. They name the user's classes, so they are that run's own."""

from __future__ import annotations

import importlib
import pickle
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from slurmkit.pool.journal.contents import name_of_sentinel
from slurmkit.pool.wire.messages import TaskFailure
from slurmkit.pool.wire.pickler import ValuePickler, has_its_name
from slurmkit.pool.wire.values import ATOMIC
from slurmkit.pool.worker.results import Freezer

# Stored pickles name this module's `named_global` and `unnamed_class`, so neither may move.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_digests: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def note_classes(classes: dict[int, type]) -> None:
    """Note by their digests the classes that tasks reach and no module has by name, as those made in a function."""
    for digest, kind in classes.items():
        _classes[digest], _digests[kind] = kind, digest


def unnamed_class(digest: int, name: str) -> type:
    if (kind := _classes.get(digest)) is None:
        raise pickle.UnpicklingError(f"the class {name} has changed")
    return kind


def named_global(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


class _Pickler(ValuePickler):
    def reduce(self, value: Any) -> Any:
        if type(value) is FunctionType or isinstance(value, type):
            if has_its_name(value):
                return NotImplemented
            if isinstance(value, type) and value in _digests:
                return unnamed_class, (_digests[value], value.__qualname__)
        elif type(value) is object:
            return (named_global, place) if (place := name_of_sentinel(value)) else NotImplemented
        return super().reduce(value)


class ResultDumper:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._freeze = Freezer(_Pickler)

    def __call__(self, value: object) -> Sequence[Any]:
        """Return the pieces of a pickle, which may be views of the value. Raises PicklingError."""
        if type(value) in ATOMIC and value == value and not isinstance(value, (str, bytes)):
            return [pickle.dumps(value, pickle.HIGHEST_PROTOCOL)]
        if isinstance(frozen := self._freeze(value), TaskFailure):
            raise pickle.PicklingError(frozen.exception)
        return [frozen.pickled] if isinstance(frozen.pickled, bytes) else frozen.pickled.pieces
