"""Digests of values by their contents, which are the same in every process and on every machine.

A pickle would not do. It has a set's order, line numbers, and which equal strings happen to be one object.
"""

from __future__ import annotations

import enum
import functools
import io
import marshal
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import xxhash

from slurmkit.pool.driver import code
from slurmkit.pool.driver.entries import is_a_handle
from slurmkit.pool.driver.generators import module_that_uses
from slurmkit.pool.driver.inherited import may_be_shared
from slurmkit.pool.driver.pickler import has_one_result, is_a_shared_library
from slurmkit.pool.journal.bytecode import digest_of_code
from slurmkit.pool.journal.tables import parts_of_table
from slurmkit.pool.wire import arrays
from slurmkit.pool.wire.databases import database_in_memory
from slurmkit.pool.wire.file_states import digest_of_file
from slurmkit.pool.wire.functions import CachedFunction, cell_contents, functions_within
from slurmkit.pool.wire.pickler import has_its_name, is_importable, is_mock
from slurmkit.pool.wire.values import ATOMIC, has_identity

MOST_DEPTH = 2_000_000
_NO_REFERENCES = 2  # the last version of marshal that writes equal values alike
_LONG_BYTES = 1 << 16
_BOOKKEEPING = frozenset({"__module__", "__doc__", "__firstlineno__", "__annotate_func__", "__annotate__", "_abc_impl"})
_FIELDS = frozenset({"__dataclass_fields__", "__pydantic_fields__", "__slots__"})
_MUTABLE = (list, dict, set, bytearray, FunctionType)
_has_identity: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(has_identity)
_COMPILERS = ("numba", "jax", "jaxlib")  # whose functions pickle with a random id, or by name


class UnknowableError(Exception):
    """A value's contents cannot be told. The message says what it is, and what to pass instead."""

    def within(self, name: str) -> UnknowableError:
        fix = f"If no result depends on it, give ignore_changes={[name]!r}"
        return UnknowableError(f"{name}, which is or has {self}. {fix}")


class Found:
    """What some values lead to that is not in their digests."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}  # the user's functions and classes that have a name in their module
        self.unnamed: list[tuple[str, int]] = []  # the names and digests of other code, in the order that it was met
        self.functions: dict[tuple[CodeType, int], FunctionType] = {}  # one for each code and its globals
        self.classes: dict[int, type] = {}  # that have no name, by their digests
        self.modules: set[ModuleType] = set()
        self.paths: dict[str, None] = {}
        self.docstrings: set[str] = set()  # and functions' annotations
        self.opaque: list[type] = []  # the classes of the objects that have no pickle

    def add(self, other: Found) -> None:
        self.named |= other.named
        self.unnamed += other.unnamed
        self.functions |= other.functions
        self.classes |= other.classes
        self.modules |= other.modules
        self.paths |= other.paths
        self.docstrings |= other.docstrings
        self.opaque += other.opaque


def digest_of_plain(values: tuple[Any, ...]) -> int | None:
    """Digest numbers and text at once. Returns None if there is anything else among them."""
    if ATOMIC.issuperset(map(type, values)):
        return xxhash.xxh3_128_intdigest(marshal.dumps(values, _NO_REFERENCES))
    return None


def label(module: object, name: str) -> str:
    """Name something of a module's as the user would."""
    return name if module == "__main__" else f"{module}.{name}"


def _is_a_librarys(value: Any) -> bool:
    is_built_in = value.__module__ == "builtins" and isinstance(value, type)
    return is_built_in or (is_importable(value) and not code.is_own(sys.modules.get(value.__module__)))


def name_of_sentinel(value: object) -> tuple[str, str] | None:
    """Return the module and global of the user's that hold a bare `object()`, which has nothing else to be known by."""
    for module in (sys.modules["__main__"], *filter(code.is_own, list(sys.modules.values()))):
        for name, held in list(vars(module).items()):
            if held is value:
                return module.__name__, name
    return None


def variables_of(function: FunctionType) -> dict[str, Any]:
    """Return what a function holds, by the names that its code has for each."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ())))
    cells = dict(zip(function.__code__.co_freevars, map(cell_contents, function.__closure__ or ())))
    if code.is_singledispatch(function):  # its cells have a cache
        return {"registry": dict(vars(function)["registry"])}
    return {**defaults, **(function.__kwdefaults__ or {}), **cells, **vars(function)}


def _attributes_of(kind: type) -> list[tuple[str, Any]]:
    """List a class's attributes, less those in which Python or a library keeps its books."""
    is_enum, attributes = issubclass(kind, enum.Enum), []
    for name, value in vars(kind).items():
        is_special = name.startswith("_" if is_enum else "__") and name.endswith("_")
        matters = not is_special or name in _FIELDS or type(value) in ATOMIC or any(functions_within(value))
        is_a_slot = isinstance(value, (MemberDescriptorType, GetSetDescriptorType))
        if (
            matters
            and name not in _BOOKKEEPING
            and not is_a_slot
            and not (is_enum and is_special and not callable(value))
        ):
            attributes.append((name, value))
    return sorted(attributes, key=lambda item: item[0])


def _refuse_if_unknowable(value: Any) -> None:
    """Raises UnknowableError for what has no contents of its own, or has some that others can change."""
    if arrays.is_array(value):
        if value.base is not None and value.flags.writeable and arrays.shared_mapping_of(value) is not None:
            raise UnknowableError(
                "an array that tasks can write to in a file or in shared memory. Pass the file as a pathlib.Path and "
                "open it in the task, or open it with mode 'r'"
            )
    elif isinstance(value, Future):
        raise UnknowableError("a Future. Pass its result")
    elif is_mock(value):
        raise UnknowableError("a mock. Patch with a plain function or value")
    elif may_be_shared(type(value)):
        raise UnknowableError(
            f"a {type(value).__name__}, which other processes can change. Pass a copy of its data, and have the task "
            "return what it has to tell"
        )


def _reduced(value: Any) -> Any:
    """Take an object apart as its pickle would. A string is the name under which its module has it."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    function, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return [function, arguments, state, items and list(items), pairs and list(pairs)]


class _End(NamedTuple):
    """Marks the end of an object's parts, and until then keeps its id from being used again."""

    value: object


class Digester:
    """It may be used for as long as no class changes. `found` gathers what the values lead to."""

    def __init__(self) -> None:
        self.found = Found()
        self._classes: dict[type, tuple[int, Found]] = {}
        self._inside: dict[int, int] = {}  # how deep each object is whose parts are being digested

    def digest(self, value: object) -> int:
        """Digest a value. The user's code counts by its name alone, and goes to `found`."""
        return self._digest([value])

    def digest_with_code(self, value: object) -> int:
        """Digest a value together with the code in it that has no name."""
        return self._digest_with_code(lambda each: [each], value)

    def digest_definition(self, value: Any) -> int:
        """Digest what a function or class of `found.named` is made of."""
        return self._digest_with_code(self._of_class if isinstance(value, type) else self._of_function, value)

    def _digest_with_code(self, take_apart: Callable[[Any], list[Any]], value: object) -> int:
        outer, self.found.unnamed = self.found.unnamed, []
        try:
            return self._digest([self._digest(take_apart(value)), self.found.unnamed])
        finally:
            self.found.unnamed = outer

    def _digest(self, values: list[Any]) -> int:
        """It loops where it could recurse, since a chain of objects may be long."""
        digest, waiting, inside, depth = xxhash.xxh3_128(), values[::-1], self._inside, len(self._inside)
        met: dict[int, tuple[int, object]] = {}  # holding each object, so that no other gets its id
        try:
            while waiting:
                kind = type(value := waiting.pop())
                if kind is memoryview or (kind is bytes and len(value) > _LONG_BYTES):
                    digest.update(b"B%d:" % memoryview(value).nbytes)
                    digest.update(value if kind is bytes or value.c_contiguous else value.tobytes())
                elif kind in ATOMIC or (kind is tuple and ATOMIC.issuperset(map(type, value))):
                    digest.update(marshal.dumps(value, _NO_REFERENCES))
                elif kind is tuple:
                    digest.update(b"U%d:" % len(value))
                    waiting += value[::-1]
                elif kind is _End:
                    del inside[id(value.value)]
                elif id(value) in met:  # a task could tell that from an equal copy
                    digest.update(b"M%d:" % met[id(value)][0])
                elif id(value) in inside:
                    digest.update(b"C%d:" % (len(inside) - inside[id(value)]))
                elif len(inside) > MOST_DEPTH:  # its class makes a new object each time that it is taken apart
                    raise RecursionError
                else:
                    if kind in _MUTABLE or _has_identity(kind):
                        met[id(value)] = len(met), value
                    inside[id(value)] = len(inside)
                    parts = self._parts_or_class(value)
                    digest.update(b"O%d:" % len(parts))
                    waiting += [_End(value), *reversed(parts)]
        finally:
            while len(inside) > depth:
                inside.popitem()
        return digest.intdigest()

    def _parts_of(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is list:
            return ["list", tuple(value)]
        if kind is dict:
            return ["dict", tuple(value), tuple(value.values())]
        if isinstance(value, (set, frozenset)):
            return [kind, self._sorted(value), getattr(value, "__dict__", None)]
        if kind is FunctionType or isinstance(value, type):
            return self._by_name(value)
        if isinstance(value, ModuleType):
            self.found.modules.add(value)
            return ["module", value.__name__]
        if kind is CodeType:
            return ["code", digest_of_code(value)]
        if isinstance(value, pathlib.PurePath):
            self.found.paths[os.path.expanduser(value)] = None
            return ["path", kind.__name__, str(value)]
        if kind is object:
            return ["object", name_of_sentinel(value)]
        return self._of_instance(value)

    def _parts_or_class(self, value: Any) -> list[Any]:
        try:
            return self._parts_of(value)
        except (UnknowableError, RecursionError, MemoryError):
            raise
        except Exception:  # it has no pickle, or is a proxy that refuses even `isinstance`
            kind = type(value)
            is_for_writing = issubclass(kind, io.IOBase) and "r" not in str(getattr(value, "mode", ""))
            self.found.opaque += [] if is_for_writing else [kind]
            return ["opaque", kind.__name__] if _is_a_librarys(kind) else [kind, getattr(value, "__dict__", None)]

    def _sorted(self, members: Iterable[Any]) -> tuple[Any, ...]:
        members = list(members)
        if set(map(type, members)) in ({str}, {int}, {bytes}):
            return tuple(sorted(members))
        return "digests", *sorted(map(self.digest_with_code, members))

    def _of_instance(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, threading.local):
            return [kind, vars(value)]
        if value is os.environ or module_that_uses(value) or (is_a_handle(value) and not isinstance(value, io.IOBase)):
            return ["handle", kind.__name__]
        if kind is CachedFunction or (
            kind.__module__.partition(".")[0] in _COMPILERS and hasattr(value, "__wrapped__")
        ):
            is_filled = kind is CachedFunction and has_one_result(value)  # the pool sends that result
            return ["wrapper", kind.__name__, value.__wrapped__, value() if is_filled else None]
        if is_a_shared_library(kind):
            return [kind, value._name, digest_of_file(str(value._name))]
        if kind is functools.cached_property:
            return [kind, value.func]
        if kind is ContextVar:
            return [kind, value.get(None)]
        _refuse_if_unknowable(value)
        parts = parts_of_table(value) or database_in_memory(value) or _reduced(value)
        if not isinstance(parts, str):
            return list(parts)
        self.found.modules.update(filter(None, [sys.modules.get(getattr(value, "__module__", None) or "")]))
        is_the_users = not _is_a_librarys(kind)
        held = getattr(value, "__dict__", None) if is_the_users else getattr(value, "__wrapped__", None)
        return ["global", getattr(value, "__module__", None), parts, kind if is_the_users else None, held]

    def _by_name(self, value: Any) -> list[Any]:
        name = label(value.__module__, value.__qualname__)
        if _is_a_librarys(value):
            self.found.modules.add(sys.modules[value.__module__])
        elif has_its_name(value):
            self.found.named[name] = value
        elif isinstance(value, type):
            self._note_unnamed_class(name, value)
        else:
            return [name, *self._of_function(value)]
        return [name]

    def note_code(self, function: FunctionType) -> None:
        """Note a function's code, and leave what it holds to the caller."""
        self.found.functions[function.__code__, id(function.__globals__)] = function
        name = label(function.__module__, function.__qualname__)
        self.found.unnamed.append((name, digest_of_code(function.__code__)))
        self.found.docstrings.add(f"{name}: {function.__doc__}")
        with suppress(NameError):  # from Python 3.14, annotations are evaluated here
            self.found.docstrings.add(f"{name}: {function.__annotations__}")

    def _of_function(self, function: FunctionType) -> list[Any]:
        self.note_code(function)
        return [*variables_of(function).items()]

    def _of_class(self, kind: type) -> list[Any]:
        self.found.docstrings.add(f"{kind.__qualname__}: {kind.__doc__}")
        parts: list[Any] = [type(kind), kind.__bases__, *_attributes_of(kind)]
        if issubclass(kind, enum.Enum):
            for name, member in kind.__members__.items():
                parts += [name, member.value, {key: each for key, each in vars(member).items() if key[0] != "_"}]
        with suppress(NameError):  # from Python 3.14, annotations are evaluated here
            parts += getattr(kind, "__annotations__", {}).items()
        return parts

    def _note_unnamed_class(self, name: str, kind: type) -> None:
        if kind not in self._classes:
            outer, self.found, inside, self._inside = self.found, Found(), self._inside, {}
            self._classes[kind] = 0, Found()  # for its own methods, which may hold it
            try:
                digest = self.digest_definition(kind)
                self.found.classes[digest] = kind
                self._classes[kind] = digest, self.found
            finally:
                self.found, self._inside = outer, inside
        digest, found = self._classes[kind]
        self.found.add(found)
        self.found.unnamed.append((name, digest))
