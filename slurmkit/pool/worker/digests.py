"""Telling whether a task has changed an object."""

from __future__ import annotations

import io
import pickle
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from slurmkit.pool.wire.arrays import is_array, mapping_of, reduce_exactly, reduce_to_buffers
from slurmkit.pool.wire.functions import CachedFunction
from slurmkit.pool.wire.pickler import ValuePickler, is_importable
from slurmkit.pool.wire.values import containers_pickled, lendable_among


class _Hash:
    def __init__(self) -> None:
        import xxhash

        self.state = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.state.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _ContentsPickler(ValuePickler):
    """Its pickles are only compared, so it does not follow code, globals or files."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and not is_importable(value):
            return (
                str,
                (),
                (id(value.__code__), value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)),
            )
        if kind is object:
            return NotImplemented
        if kind is CellType:
            return str, (), _contents(value)
        if kind is CachedFunction:
            return str, (), (value.__wrapped__,)
        if value is not str and isinstance(value, (type, ModuleType, CodeType)):
            return str, (id(value),)
        if is_array(value):
            if mapping_of(value) is not None:
                return str, (id(value),)
            return reduce_exactly(value) or reduce_to_buffers(value) or NotImplemented
        if kind.__module__.startswith(("multiprocessing", "slurmkit.pool.worker")):  # it is meant to be shared
            return str, (id(value),)
        return super().reducer_override(value)


def _contents(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def digest_of(value: object) -> int | None:
    """Digest all that the value holds. Returns None if that cannot be told."""
    try:
        try:
            _ContentsPickler(file := _Hash()).dump(value)
        except RecursionError:
            pickler = _ContentsPickler(file := _Hash())
            pickler.flatten()
            pickler.dump(value)
    except Exception:
        return None
    return file.state.intdigest()


def _round_trip(value: object) -> Any:
    """Copy a value through a pickle.

    Classes stay as they are, since making one again would run its base's `__init_subclass__`.
    """
    classes: list[type] = []

    class Pickler(ValuePickler):
        def persistent_id(self, part: object) -> int | None:
            if not isinstance(part, type):
                return None
            classes.append(part)
            return len(classes) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return classes[number]

    Pickler(file := io.BytesIO()).dump(value)
    return Unpickler(io.BytesIO(file.getvalue())).load()


def _lendable_in(value: object) -> list[Any]:
    met = []

    class Pickler(_ContentsPickler):
        def reducer_override(self, part: Any) -> Any:
            met.append(part)
            return super().reducer_override(part)

    (pickler := Pickler(_Hash())).dump(value)
    return lendable_among(met) + containers_pickled(pickler, met)


def counterparts(own: object, copy: object) -> dict[int, Any]:
    """Map the ids of what `copy` could lend to the same in `own`, which pickles alike.

    It is empty if that is not sure.
    """
    owns, copies = _lendable_in(own), _lendable_in(copy)
    return dict(zip(map(id, copies), owns)) if pickles_alike((own, owns), (copy, copies)) else {}


def pickles_alike(own: object, copy: object) -> bool:
    """Tell whether two values pickle alike.

    `copy` has been through a pickle, which changes the strings that it shares, so `own` goes through one too.
    """
    try:
        return type(own) is type(copy) and digest_of(_round_trip(own)) == digest_of(copy)
    except Exception:
        return False
