"""Functions of the driver's `__main__`. They travel by value, yet share one set of globals in a worker.

cloudpickle gives each copy of such a function fresh globals, so a model that one task stores would be gone by the next.
Here a global that a task has changed stays, until the driver changes it too.
"""

from __future__ import annotations

import atexit
import builtins
import dis
import functools
import marshal
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from slurmkit.pool.wire.arrays import OpensMappedFiles, is_array, reduce_to_buffers, reduce_to_file
from slurmkit.pool.wire.blocks import BLOCK_BYTES

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = """__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __annotations__
    __dict__""".split()
_CachedFunction = type(functools.cache(abs))


class _Checksum:
    """A file that keeps only the length and the CRC of what is written to it."""

    def __init__(self, most_bytes: int, crc_of_array: Callable[[memoryview], int]) -> None:
        self.most_bytes, self.size, self.crc = most_bytes, 0, 0
        self._crc_of_array = crc_of_array

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < BLOCK_BYTES:
            return True
        self._count(len(view))
        self.crc = zlib.crc32(b"%d" % self._crc_of_array(view), self.crc)
        return False

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else data
        self._count(len(view))
        self.crc = zlib.crc32(view, self.crc)

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > self.most_bytes:
            raise OverflowError


class _DataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Only names the code that it meets, so that a value's fingerprint does not depend on other globals."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return str, (id(value.__code__),)
        if isinstance(value, _CachedFunction):
            return str, (value.__wrapped__, value.cache_info().currsize)
        if isinstance(value, type) and value is not str:
            return str, (id(value),)
        if is_array(value) and (reduced := reduce_to_buffers(value)):
            return reduced
        return super().reducer_override(value)


def _fingerprint(
    value: object, most_bytes: int = sys.maxsize, crc_of_array: Callable[[memoryview], int] = zlib.crc32
) -> tuple[int, int]:
    """The size and CRC of a value's pickle, which are both 0 if it has none within `most_bytes`."""
    checksum = _Checksum(most_bytes, crc_of_array)
    try:
        _DataPickler(checksum, buffer_callback=checksum.is_in_band).dump(value)
    except Exception:
        return 0, 0
    return checksum.size, checksum.crc


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code uses, and all its names, with those of the functions inside it."""
    used = {step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_OPERATIONS}
    every = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_used, inner_every = _names_in(inner)
            used |= inner_used
            every |= inner_every
    return frozenset(used), frozenset(every)


def _submodules(package: str, names: frozenset[str]) -> Iterator[ModuleType]:
    """A function that says `os.path` needs more imported than the `os` among its globals."""
    for name in names:
        if module := sys.modules.get(f"{package}.{name}"):
            yield module
            yield from _submodules(f"{package}.{name}", names)


class TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For what goes from the driver to a worker."""

    def __init__(
        self,
        file: Any,
        buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
        crc_of_array: Callable[[memoryview], int] = zlib.crc32,
    ) -> None:
        super().__init__(file, buffer_callback=buffer_callback)
        self._crc_of_array = crc_of_array
        self._opens_files = False
        self._fingerprints: dict[int, tuple[int, int]] = {}  # by id

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") == "__main__":
            scope = value.__globals__
            arguments = value.__code__, id(scope), scope.get("__package__")
            return _make_function, arguments, self._state_of(value), None, None, _fill_function
        if isinstance(value, _CachedFunction) and value.__module__ == "__main__":
            return _make_cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        self._opens_files |= isinstance(value, OpensMappedFiles)
        if is_array(value) and (reduced := (self._opens_files and reduce_to_file(value)) or reduce_to_buffers(value)):
            return reduced
        return super().reducer_override(value)

    def _state_of(self, function: FunctionType) -> tuple[Any, ...]:
        used, every = _names_in(function.__code__)
        scope = function.__globals__
        variables = {name: scope[name] for name in used if name in scope}
        for value in variables.values():
            if id(value) not in self._fingerprints:
                self._fingerprints[id(value)] = _fingerprint(value, crc_of_array=self._crc_of_array)
        fingerprints = {name: self._fingerprints[id(value)] for name, value in variables.items()}
        cells, attributes = {}, {}
        for index, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # it is empty
                cells[index] = cell.cell_contents
        for name in _ATTRIBUTES:
            with suppress(NameError):  # from Python 3.14, annotations are evaluated here
                attributes[name] = getattr(function, name)
        packages = [value for value in (*variables.values(), *cells.values()) if isinstance(value, ModuleType)]
        modules = [module for package in packages for module in _submodules(package.__name__, every)]
        return variables, fingerprints, cells, attributes, modules


@dataclass
class _Received:
    """A global as it last came from the driver."""

    value: object
    in_driver: tuple[int, int]
    on_arrival: tuple[int, int]  # a copy need not pickle to the same bytes as its original
    is_changed: bool = False


# In a worker, by the id that they have in the driver. IPython's %run makes several.
_scopes: dict[int, dict[str, Any]] = {}
_received: dict[tuple[int, str], _Received] = {}
_unused_scopes: list[dict[str, Any]] = []


def offer_main_module() -> None:
    """In a worker: its `__main__` is to hold the script's globals, where pickle looks for the script's classes."""
    sys.modules["__main__"] = ModuleType("__main__")
    _unused_scopes.append(vars(sys.modules["__main__"]))
    atexit.register(_forget_globals)  # before any task's, so it runs last


def _forget_globals() -> None:
    """The cycle collector could close a file that a task left open before it had flushed the file's buffer."""
    for scope in _scopes.values():
        while scope:
            scope.popitem()


def _make_function(code: CodeType, scope_id: int, package: str | None) -> FunctionType:
    if scope_id not in _scopes:
        _scopes[scope_id] = _unused_scopes.pop() if _unused_scopes else {}
    scope = _scopes[scope_id]
    scope.update(__name__="__main__", __builtins__=builtins, __package__=package)
    return FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    variables, fingerprints, cells, attributes, _ = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, cell in enumerate(function.__closure__ or ()):
        if index in cells:
            cell.cell_contents = cells[index]
    for name, value in variables.items():
        _receive(function.__globals__, name, value, fingerprints[name])


def _receive(scope: dict[str, Any], name: str, value: object, in_driver: tuple[int, int]) -> None:
    """A global that no task has changed is replaced, so that it shares its parts with the others that came with it.

    A large one stays, as reading it all for each batch would cost too much.
    """
    last, is_large = _received.get((id(scope), name)), in_driver[0] >= BLOCK_BYTES
    if last and last.in_driver == in_driver and name in scope:
        if is_large or last.value is value:
            return
        if not last.is_changed:
            now = scope[name]
            last.is_changed = now is not last.value or _fingerprint(now, last.on_arrival[0]) != last.on_arrival
        if last.is_changed:
            return
    scope[name] = value
    _received[id(scope), name] = _Received(value, in_driver, in_driver if is_large else _fingerprint(value))
