"""What a worker sends back for each task: its value as it was returned, or its failure."""

from __future__ import annotations

import pickle
from types import SimpleNamespace
from typing import Any

from slurmkit.pool.wire import originals, payload
from slurmkit.pool.wire.arrays import read_only_copies
from slurmkit.pool.wire.messages import TaskFailure, class_name
from slurmkit.pool.wire.payload import Pickled
from slurmkit.pool.wire.pickler import HASHED_TOO_SOON, TOO_DEEP, ValuePickler, is_from_hashing
from slurmkit.pool.wire.stand_ins import has_nan, name_of_nan
from slurmkit.pool.wire.values import ATOMIC
from slurmkit.pool.wire.views import arrays_within, links_among
from slurmkit.pool.worker import script
from slurmkit.pool.worker.open_files import OpenFileError

_LOAD_ANYWHERE = ATOMIC | {tuple, list, dict, set, frozenset}  # of values that are flat
_COPY_OF_SHARED_MEMORY = (
    "The task has a read-only copy of an array whose memory is shared. If it lies in shared memory or in a file that "
    "lost its name, pass the SharedMemory itself and make the array in the task, or use a numpy.memmap of a named "
    "file. If it overlaps a global or another argument, pass a copy, or pass the whole array and slice it in the task"
)


class ResultPickler(ValuePickler):
    """It names the driver's own classes and functions, where cloudpickle would send copies back."""

    def reduce(self, value: Any) -> Any:
        if token := script.token_of(value):
            return originals.original, (token,)
        return super().reduce(value)


class Single:
    """A value that was pickled as it was returned, since it could change later."""

    __slots__ = ("pickled",)

    def __init__(self, pickled: Pickled) -> None:
        self.pickled = pickled


def traceback_of(error: BaseException) -> str:
    import traceback

    below_us = error.__traceback__
    while below_us and below_us.tb_frame.f_globals.get("__package__") == __package__:
        below_us = below_us.tb_next
    return "".join(traceback.format_exception(type(error), error, below_us))


def raised(error: BaseException) -> TaskFailure:
    text = traceback_of(error)
    if isinstance(error, OpenFileError):
        return TaskFailure(str(error), text)
    if type(error) is ValueError and "read-only" in str(error) and read_only_copies:
        return TaskFailure(f"{error}. {_COPY_OF_SHARED_MEMORY}", text)
    classes = tuple(map(class_name, type(error).__mro__))
    try:
        return TaskFailure(payload.dump(error, ResultPickler), text, classes)
    except Exception as why:
        return TaskFailure(f"the task raised {type(error).__name__}, which cannot be pickled: {why}", text, classes)


def unreadable(why: BaseException) -> TaskFailure:
    if isinstance(why, MemoryError):
        fix = ". Give the worker more memory"
    elif is_from_hashing(why):
        fix = f". {HASHED_TOO_SOON}"
    elif isinstance(why, (ImportError, AttributeError)):
        fix = ". Its modules must be importable there"
    else:
        fix = ". The worker's node must see the same files as the driver" if isinstance(why, OSError) else ""
    return TaskFailure(f"the worker cannot load the task: {_describe(why)}{fix}", traceback_of(why))


def _describe(why: BaseException) -> str:
    return str(why) if isinstance(why, (OSError, pickle.UnpicklingError, script.EditedError)) else repr(why)


def _unpicklable(why: BaseException) -> TaskFailure:
    cause = str(why).rstrip(".") or repr(why)
    cause = TOO_DEEP if isinstance(why, RecursionError) else f"{cause}. Return plain data, or a file's name"
    return TaskFailure(f"the task's result cannot be pickled: {cause}", traceback_of(why))


class Freezer:
    """Pickles values as they are returned. One thread at a time may use it."""

    def __init__(self, pickler: type[ValuePickler] = ResultPickler) -> None:
        self._writes: list[Any] = []
        self._pickler = pickler(SimpleNamespace(write=self._writes.append))

    def __call__(self, value: object) -> Single | TaskFailure:
        """Pickle a result. If its pickle is in `Pieces`, those must be sent before another task runs."""
        writes = self._writes
        try:
            try:
                self._pickler.dump(value)
            except RecursionError:
                self._dump_with_care(value, is_deep=True)
            else:
                if (self._pickler.arrays and self._pickler.links_within(value)) or has_nan(writes):
                    self._dump_with_care(value, is_deep=False)
            if len(writes) == 1:
                return Single(writes.pop())
            return Single(payload.from_writes(writes))
        except Exception as why:
            return _unpicklable(why)
        finally:
            writes.clear()
            self._pickler.forget()

    def list_of(self, values: list[Any]) -> Single | TaskFailure:
        if len(values) > 1:
            self._pickler.expect_many(type(values[0]))
        return self(values)

    def _dump_with_care(self, value: object, is_deep: bool) -> None:
        """Pickle it again, with its arrays overlapping as they do and with `numpy.nan` as itself."""
        pickler = type(self._pickler)(SimpleNamespace(write=self._writes.append))
        if is_deep:
            pickler.flatten()
        if is_deep or has_nan(self._writes):
            pickler.persistent_id = name_of_nan  # type: ignore[method-assign]
        pickler.links = links_among(arrays_within(value, {})) if is_deep else self._pickler.links_within(value)
        self._writes.clear()
        pickler.dump(value)


def pack(
    values: list[Any], are_atomic: bool, freeze: Freezer
) -> tuple[list[tuple[list[int] | None, Pickled]], dict[int, Pickled], dict[int, TaskFailure]]:
    """The first fields of `Results`. Values are grouped by class, since a class may fail to load in the driver."""
    kinds = set() if are_atomic else set(map(type, values))
    singles: dict[int, Pickled] = {}
    failures: dict[int, TaskFailure] = {}
    positions: dict[type | None, list[int] | None] = {}
    if kinds <= _LOAD_ANYWHERE or (len(kinds) == 1 and kinds.isdisjoint((Single, TaskFailure))):
        positions[None] = None
    else:
        for position, value in enumerate(values):
            if (kind := type(value)) is Single:
                singles[position] = value.pickled
            elif kind is TaskFailure:
                failures[position] = value
            else:
                positions.setdefault(None if kind in _LOAD_ANYWHERE else kind, []).append(position)  # type: ignore[union-attr]
    groups = []
    for some in positions.values():
        group = freeze.list_of(values if some is None else [values[position] for position in some])
        if isinstance(group, Single):
            groups.append((some, group.pickled))
        else:
            failures |= dict.fromkeys(range(len(values)) if some is None else some, group)
    return groups, singles, failures
