"""What can be told about users' objects without pickling them: whether they can change, and what they share."""

from __future__ import annotations

import copyreg
import functools
import gc
import itertools
import operator
import pickle
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from slurmkit.pool.wire.functions import CachedFunction

ATOMIC = frozenset({int, float, complex, bool, str, bytes, type(None)})
TABLES = (OrderedDict, dict, list, set, deque)  # each before its bases
LONGEST_FLAT = 64  # a longer container is pickled sooner than it is looked through
SMALL_ARRAY_BYTES = 4096

_CONTAINERS = frozenset({tuple, list, set, frozenset})
_LENT_CONTAINERS = frozenset({list, dict, set, bytearray, functools.partial})
_MODULES_OF_VALUES = ("fractions", "pathlib", "uuid")  # whose instances have attributes that never change
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_SCALAR, _ARRAY, _TUPLE, _INSTANCE, _OTHER = range(1, 6)
_shapes: dict[type, int] = {}


def _count_references_of_a_local() -> int:
    value = object()
    return sys.getrefcount(value)


# What `sys.getrefcount(value)` gives when only that local variable holds the object. It differs between Pythons.
UNSHARED = _count_references_of_a_local()


def drop_unheld(table: dict[Any, Any]) -> None:
    """Take out the values that nothing but the table holds."""
    for key in list(table):
        value = table.pop(key)
        if sys.getrefcount(value) > UNSHARED:
            table[key] = value


def _count_references_in_a_search() -> int:
    owner = [object()]
    level = list(owner)
    return max(map(sys.getrefcount, level))


_HAS_ONE_OWNER = _count_references_in_a_search()


def _shape_of(kind: type) -> int:
    numpy = sys.modules.get("numpy")
    if kind.__module__ == "numpy" and numpy and issubclass(kind, (numpy.number, numpy.bool_)):
        return _SCALAR
    if numpy and kind is numpy.ndarray:
        return _ARRAY
    if any(getattr(kind, hook, None) is not getattr(object, hook, None) for hook in _PICKLING_HOOKS):
        return _OTHER
    if issubclass(kind, tuple):
        return _TUPLE
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = kind.__new__ is object.__new__ and kind.__dictoffset__ and not has_slots
    return _INSTANCE if is_plain else _OTHER


def is_only_its_attributes(kind: type) -> bool:
    """Whether pickle makes an instance empty and then fills its `__dict__`, with no say of the class's."""
    hooks = ("__getnewargs__", "__getnewargs_ex__", "__getattr__")
    is_hooked = any(hasattr(kind, hook) for hook in hooks) or kind in copyreg.dispatch_table
    return (
        _shape_of(kind) == _INSTANCE and not is_hooked and not any("__class__" in vars(it) for it in kind.__mro__[:-1])
    )


def _are_its_own(parts: Iterable[Any]) -> bool:
    """Whether each is a number or text, or is flat and has no other owner than its container."""
    for part in parts:
        if type(part) not in ATOMIC and (sys.getrefcount(part) > UNSHARED + 1 or not is_flat(part, is_part=True)):
            return False
    return True


def is_flat(value: Any, is_part: bool = False) -> bool:
    """Whether it cannot change unless somebody holds the object itself. It looks two levels deep."""
    kind = type(value)
    if kind is dict or kind in _CONTAINERS:
        if len(value) > LONGEST_FLAT or (kind is dict and not ATOMIC.issuperset(map(type, value))):
            return False
        parts = value.values() if kind is dict else value
        return ATOMIC.issuperset(map(type, parts)) or (not is_part and _are_its_own(parts))
    if not (shape := _shapes.get(kind)):
        if len(_shapes) > 1024:
            _shapes.clear()
        shape = _shapes[kind] = _shape_of(kind)
    if shape == _INSTANCE:
        attributes = value.__dict__
        return sys.getrefcount(attributes) <= UNSHARED + 1 and ATOMIC.issuperset(map(type, attributes.values()))
    if shape == _ARRAY:
        return bool(
            value.base is None
            and value.flags.owndata
            and value.nbytes <= SMALL_ARRAY_BYTES
            and not value.dtype.hasobject
        )
    if shape == _TUPLE:
        return ATOMIC.issuperset(map(type, value)) and not getattr(value, "__dict__", None)
    return shape == _SCALAR


def is_pickled_by_name(kind: type) -> bool:
    logger = getattr(sys.modules.get("logging"), "Logger", type)
    enum = getattr(sys.modules.get("enum"), "Enum", type)
    return issubclass(kind, (type, ModuleType, BuiltinFunctionType, CodeType, logger, enum))


def has_identity(kind: Any) -> bool:
    """Whether a copy cannot stand for one of its instances, which can change or is equal only to itself."""
    if issubclass(kind, (FunctionType, MethodType, CachedFunction, functools.partial)) or is_pickled_by_name(kind):
        return False
    if kind.__eq__ is object.__eq__:
        return True
    if kind.__hash__ is None or kind in _CONTAINERS:
        return kind.__module__ != "builtins" and kind not in _CONTAINERS
    has_attributes = kind.__dictoffset__ or any(vars(base).get("__slots__") for base in kind.__mro__)
    return bool(has_attributes) and not str(kind.__module__).startswith(_MODULES_OF_VALUES)


def lendable_among(values: list[Any]) -> list[Any]:
    """Return the values that a copy cannot stand for: arrays, and instances that have an identity."""
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    kinds = {kind for kind in set(map(type, values)) if has_identity(kind) or issubclass(kind, array)}
    return [value for value in values if type(value) in kinds] if kinds else []


def containers_among(values: Iterable[Any]) -> list[Any]:
    """Return those whose identity pickle gives no say about: lists, dictionaries, sets, tuples and closures."""
    return [
        value
        for value in values
        if (kind := type(value)) in _LENT_CONTAINERS
        or (value.__closure__ if kind is FunctionType else issubclass(kind, tuple) and tuple.__len__(value))
    ]


def containers_pickled(pickler: pickle.Pickler, met: list[Any]) -> list[Any]:
    """List the containers that a pickler has saved, in order, less the `__dict__`s of the objects that it has `met`."""
    attributes = {id(vars(each)) for each in met if type(each).__dictoffset__ and not isinstance(each, type)}
    saved = sorted(pickler.memo.copy().values(), key=operator.itemgetter(0))
    return containers_among(value for _, value in saved if id(value) not in attributes)


def _memory_viewed(values: list[Any]) -> list[Any]:
    """The garbage collector does not know what an array is a view of."""
    kind = sys.modules["numpy"].ndarray
    return [value.base for value in values if type(value) is kind and type(value.base) is kind]


def shared_objects(values: Sequence[Any], seen: dict[int, Any] | None = None) -> list[Any]:
    """The objects that can change and are found more than once among `values` and all that those hold.

    `seen` gets at least those that have any other owner. Each level of the search is a few loops in C, since a map may
    have a million items.
    """
    level, seen, shared = list(values), {} if seen is None else seen, dict[int, Any]()
    while True:
        every = set(map(type, level))
        if not (kinds := {kind for kind in every - ATOMIC if not is_pickled_by_name(kind)}):
            break
        if kinds != every:
            level = list(itertools.compress(level, map(kinds.__contains__, map(type, level))))
        if max(map(sys.getrefcount, level)) > _HAS_ONE_OWNER:
            new: dict[int, Any] = {}
            for value in level:
                (shared if id(value) in seen or id(value) in new else new)[id(value)] = value
            seen.update(new)
            level = list(new.values())
            del new, value  # they would count as owners
        if FunctionType in kinds:  # its globals are not its own
            level = [
                (value.__closure__, value.__defaults__, value.__kwdefaults__) if type(value) is FunctionType else value
                for value in level
            ]
        has_arrays = getattr(sys.modules.get("numpy"), "ndarray", None) in kinds
        level = gc.get_referents(*level) + (_memory_viewed(level) if has_arrays else [])
    return [value for value in shared.values() if not is_constant(value)]


def is_constant(value: Any) -> bool:
    """Whether it is a number, text, or a tuple of such."""
    if type(value) in (tuple, frozenset):
        return ATOMIC.issuperset(map(type, value)) or all(map(is_constant, value))
    return type(value) in ATOMIC
