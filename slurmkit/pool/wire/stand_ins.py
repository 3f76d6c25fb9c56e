"""Keeping what pickle loses: the order of a set, and the identity of a NaN or of a constant that `is` compares.

pickle offers these only to `persistent_id`, which is called for every object and so is slow. A value is therefore
pickled without it first, and again with stand-ins only if the bytes show a set, a NaN or such a
constant.
"""

from __future__ import annotations

import importlib
import io
import pickle
import re
import struct
import sys
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any, cast

from slurmkit.pool.wire.sets import reduce_set
from slurmkit.pool.wire.values import ATOMIC, drop_unheld
from slurmkit.pool.wire.views import arrays_within

FRAME_BYTES = 1 << 18  # a longer write of a pickler's is the contents of one string or array
FEWEST_COPIES = 1024  # before those that nothing holds are forgotten
WRITES_IN_A_RUN = 64
LONGEST_TRACE = 1024
_NAMED_BY_PICKLE = ("datetime", "pathlib")
# Not one that is a constructor's second and last argument, as pandas has in the type of each frame's column names.
_NAN = re.compile(
    re.escape(pickle.BINFLOAT + struct.pack(">d", float("nan")))
    + b"(?!%s)" % (pickle.TUPLE2 + pickle.MEMOIZE + pickle.REDUCE)
)
_SET, _FROZENSET = pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK, pickle.FROZENSET + pickle.MEMOIZE
_STAND_IN = ord(pickle.BINPERSID)
_SET_TYPES = frozenset({set, frozenset})
_ID = struct.Struct("<Q")


def _opcodes(writes: list[Any]) -> Iterator[bytes]:
    """Yield a pickler's writes in runs that are worth a search, less the contents of large strings and arrays."""
    for start in range(0, len(writes), WRITES_IN_A_RUN):
        run = writes[start : start + WRITES_IN_A_RUN]
        yield b"".join([data for data in run if type(data) is bytes and len(data) < FRAME_BYTES])


def has_nan(writes: list[Any]) -> bool:
    if len(writes) == 1:  # as for most results
        return _NAN.search(writes[0]) is not None
    return any(map(_NAN.search, _opcodes(writes)))


def trace_of(constant: object) -> bytes:
    """Return bytes that are in every pickle that has the constant. They are empty if none are known."""
    if type(constant) in (tuple, frozenset):
        return max(map(trace_of, cast(Any, constant)), key=len, default=b"")
    if type(constant) not in ATOMIC:
        return type(constant).__name__.encode() if type(constant).__module__ in _NAMED_BY_PICKLE else b""
    data = pickle.dumps(constant, pickle.HIGHEST_PROTOCOL)[2:-1]  # less the protocol and the stop
    data = data[9:] if data.startswith(pickle.FRAME) else data
    return data if len(data) < LONGEST_TRACE and type(constant) is not complex else b""


def needs_stand_ins(writes: list[Any], value: object, traces: Collection[bytes]) -> bool:
    """Whether `value`, for which a pickler made these writes, has a NaN or a set with several members.

    It may also have a constant with one of these `traces`.
    """
    may_have_sets = False
    for data in writes if len(writes) == 1 else _opcodes(writes):
        if _NAN.search(data) or (traces and any(data.rfind(trace) >= 0 for trace in traces)):
            return True
        may_have_sets = may_have_sets or data.rfind(_SET) >= 0 or data.rfind(_FROZENSET) >= 0  # `in` is slower
    if not may_have_sets:
        return False
    seen: dict[int, Any] = {}  # numbers can have those bytes too
    list(arrays_within(value, seen))
    return any(type(each) in _SET_TYPES and len(each) > 1 for each in seen.values())


def name_of_nan(value: object) -> str | None:
    """Its name, if it is a module's `nan`. It serves as a `persistent_id`."""
    if type(value) is float and value != value:
        for name in ("math", "numpy"):
            if value is getattr(sys.modules.get(name), "nan", None):
                return f"{name}.nan"
    return None


class _SetStandIn:
    def __init__(self, original: object) -> None:
        self.original = original

    def __reduce__(self) -> Any:
        return reduce_set(self.original)


class StandIns:
    """Its `persistent_id` is for one pickler.

    `compared` has the ids of the constants that keep their identity. `in_libraries` names those that a worker has too.
    """

    def __init__(self, compared: Container[int], in_libraries: Mapping[int, str]) -> None:
        self._compared, self._in_libraries = compared, in_libraries
        self._sets: dict[int, _SetStandIn] = {}

    @property
    def sets(self) -> list[Any]:
        return [stand_in.original for stand_in in self._sets.values()]

    def persistent_id(self, value: Any) -> object:
        if ((kind := type(value)) is float and value != value) or id(value) in self._compared:
            return self._in_libraries.get(id(value)) or name_of_nan(value) or _ID.pack(id(value)) + pickle.dumps(value)
        if (kind is set or kind is frozenset) and len(value) > 1:
            return self._sets.setdefault(id(value), _SetStandIn(value))
        return None


class _Constants:
    """This process's one copy of each constant of the driver's whose identity matters."""

    def __init__(self) -> None:
        self._copies: dict[bytes, Any] = {}
        self._most = FEWEST_COPIES

    def find(self, key: bytes) -> Any:
        if len(self._copies) > self._most:
            drop_unheld(self._copies)
            self._most = 2 * len(self._copies) + FEWEST_COPIES
        if key not in self._copies:
            copy = pickle.loads(key[_ID.size :])
            self._copies[key] = sys.intern(copy) if type(copy) is str else copy  # a module here may have its own
        return self._copies[key]


_constants = _Constants()


class Unpickler(pickle.Unpickler):
    def persistent_load(self, stand_in: Any) -> Any:
        if type(stand_in) is str:
            module, _, name = stand_in.rpartition(".")
            return getattr(importlib.import_module(module), name)
        return _constants.find(stand_in) if type(stand_in) is bytes else stand_in


def open_bytes(data: bytes) -> pickle.Unpickler:
    return Unpickler(io.BufferedReader(io.BytesIO(data), len(data)))


def loads(data: bytes) -> Any:
    """Load a pickle that may have stand-ins."""
    return open_bytes(data).load() if _STAND_IN in data else pickle.loads(data)
