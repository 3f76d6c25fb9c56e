"""What the picklers of tasks and of results have in common."""

from __future__ import annotations

import copyreg
import functools
import io
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any

from slurmkit.pool.wire.arrays import is_array, is_plain_array, reduce_exactly, reduce_small
from slurmkit.pool.wire.hashes import may_store_a_hash, reduce_with_its_hash
from slurmkit.pool.wire.sentinels import reduce_sentinel
from slurmkit.pool.wire.values import is_only_its_attributes
from slurmkit.pool.wire.views import Links, arrays_within, links_among, may_overlap

MOST_TYPES = 4096
NEW_INSTANCE = copyreg.__newobj__  # type: ignore[attr-defined]
_REDUCED_BY_CLOUDPICKLE = {"builtins", "_io", "logging", "_weakrefset", "typing", "abc", "dataclasses"}
_STANDARD_LIBRARY = os.path.join(os.path.dirname(functools.__file__), "")
_NATIVE = (BuiltinFunctionType, range, complex, slice)
TOO_DEEP = (
    "its objects are nested or linked too deeply. Keep them in a list and link them by index, "
    "or make the links attributes of a class with no __slots__, __hash__ or __setstate__"
)
HASHED_TOO_SOON = (
    "An object with its own __hash__ is in a set or among a dictionary's keys that it also leads to, so it is hashed "
    "before it has its attributes. Keep such links in lists, or remove the class's __hash__ and __eq__"
)


def is_from_hashing(why: BaseException) -> bool:
    """Whether loading a pickle failed because an instance was hashed or compared while it was still empty."""
    frames = why.__traceback__ if isinstance(why, AttributeError) else None
    while frames and frames.tb_frame.f_code.co_name not in ("__hash__", "__eq__"):
        frames = frames.tb_next
    return frames is not None


class Call:
    """It is pickled as a call of `function`, which is made when it is loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def is_sent_by_value(module: str) -> bool:
    """Whether it is the script, or the user has given it or its package to `cloudpickle.register_pickle_by_value`."""
    if module == "__main__":
        return True
    registered = sys.modules["cloudpickle"].list_registry_pickle_by_value() if "cloudpickle" in sys.modules else ()
    return any(f"{module}.".startswith(f"{name}.") for name in registered)


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Name the files and folders that `pip install --target` has put there."""
    names: set[str] = set()
    with suppress(OSError):
        for record in [f"{folder}/{name}/RECORD" for name in os.listdir(folder) if name.endswith(".dist-info")]:
            with open(record, errors="replace") as rows:
                names.update(row.partition(",")[0].partition("/")[0] for row in rows)
    return frozenset(names)


@functools.lru_cache(maxsize=1 << 14)
def is_installed_file(path: str) -> bool:
    """Whether it is a file of an installed package, and not of the user's project or of Python itself."""
    if "site-packages" in path or "dist-packages" in path:
        return True
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry))
    above = (folder for folder in folders if path.startswith(f"{folder}/"))
    return any(path[len(folder) + 1 :].partition("/")[0] in _installed_in(folder) for folder in above)


@functools.cache
def is_own_file(path: str) -> bool:
    """Whether it is a file of the user's project, and not of an installed library."""
    return path.endswith(".py") and not path.startswith(_STANDARD_LIBRARY) and not is_installed_file(path)


def _is_from_a_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(file, str) and not is_own_file(file) and not is_sent_by_value(kind.__module__)


def _may_be_a_sentinel(value: object) -> bool:
    kind: Any = type(value)
    is_empty = kind.__eq__ is object.__eq__ and _is_from_a_library(kind) and is_only_its_attributes(kind)
    return kind is object or (is_empty and not vars(value))


def is_mock(value: object) -> bool:
    """Tell whether it is a mock, or the function that `autospec` puts around one."""
    mock = vars(value).get("mock") if type(value) is FunctionType else value
    return type(mock).__module__ == "unittest.mock"


def has_its_name(value: Any) -> bool:
    """Whether this process finds the class or function under its name."""
    found = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def is_importable(value: Any) -> bool:
    """Whether another process finds this class or function under its name."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or is_sent_by_value(module):
        return False
    if type(value) is FunctionType and (value.__globals__.get("__name__") == "__main__" or is_mock(value)):
        return False  # a wrapper or a mock, under the name of the function that it has replaced
    return has_its_name(value)


def _is_rebuilt_by_its_init(kind: type[BaseException]) -> bool:
    """Tell whether pickle would call the class with the arguments that it gave its base, and not its own."""
    is_default = kind.__reduce__ is BaseException.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = isinstance(kind.__init__, FunctionType) and not isinstance(kind.__new__, FunctionType)
    return is_default and is_plain and not has_slots and kind not in copyreg.dispatch_table


def _make_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    next(base for base in kind.__mro__ if base.__module__ == "builtins").__init__(error, *args)  # type: ignore[misc]
    return error


def _fill_instance(instance: object, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)  # not by assignment, which a frozen dataclass would refuse


def _first(value: object, _fillings: object) -> object:
    return value


class _Fillings:
    """It is pickled as the calls that fill some empty instances, and those that are met on the way."""

    def __init__(self, unfilled: deque[Any]) -> None:
        self._unfilled = unfilled

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self._calls()

    def _calls(self) -> Iterator[Call | None]:
        while self._unfilled:
            instance = self._unfilled.popleft()
            yield Call(_fill_instance, instance, vars(instance))
            if not self._unfilled:
                yield None  # pickle takes an item before it saves the one before, which may lead to more


class ValuePickler(pickle.Pickler):
    """It leaves to cloudpickle only what pickle cannot do, as cloudpickle doubles the time that an instance takes."""

    ordinary_types: set[type] = set()  # noqa: RUF012 (each class's own; their instances need no help)
    expected: type | None = None
    _cloudpickler: Any = None
    _unfilled: deque[Any] | None = None

    def __init_subclass__(cls) -> None:
        cls.ordinary_types = set()

    def __init__(self, file: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffer_callback)
        self.arrays: list[Any] = []  # that it has met; if any overlap, it takes another pickle with `links` for them
        self.links: Links = {}

    def forget(self) -> None:
        """Make the next pickle stand alone."""
        self.memo = {}  # `clear_memo` would keep a table that has grown, and wipe all of it each time
        self._cloudpickler = self.expected = None
        if self.arrays:
            self.arrays, self.links = [], {}

    def flatten(self) -> None:
        """Pickle plain instances empty and fill them afterwards, so that a long chain of them needs no recursion."""
        unfilled = self._unfilled = deque[Any]()
        self.ordinary_types, dump = set(), super().dump
        self.dump = lambda value: dump(Call(_first, value, _Fillings(unfilled)))  # type: ignore[method-assign]

    def expect_many(self, kind: type) -> None:
        """Pickle plain instances of `kind` in half the time until `forget`, by letting pickle look for no hooks."""
        if kind in self.ordinary_types and is_only_its_attributes(kind):
            self.expected = kind

    def reducer_override(self, value: Any) -> Any:
        if type(value) is self.expected:
            return NEW_INSTANCE, (self.expected,), value.__dict__
        return NotImplemented if type(value) in self.ordinary_types else self.reduce(value)

    def reduce(self, value: Any) -> Any:
        """Do the work of `reducer_override`, for an object of a type that is not known to be ordinary."""
        kind: Any = type(value)
        if is_plain_array(kind):
            return self.reduce_if_linked(value) or reduce_small(value)
        if is_array(value):
            return self.reduce_if_linked(value) or reduce_exactly(value) or NotImplemented
        if kind is FunctionType or issubclass(kind, type):
            return NotImplemented if is_importable(value) else self.reduce_by_value(value)
        if _may_be_a_sentinel(value):
            return reduce_sentinel(value)
        if issubclass(kind, BaseException) and _is_rebuilt_by_its_init(kind):
            return _make_exception, (kind, value.args), vars(value), None, None, _fill_instance
        # cloudpickle has reducers only for Python's own types, and is slow to import.
        if "cloudpickle" in sys.modules or (kind.__module__ in _REDUCED_BY_CLOUDPICKLE and kind not in _NATIVE):
            import cloudpickle

            if reducer := cloudpickle.Pickler.dispatch_table.get(kind):
                return reducer(value)
        if may_store_a_hash(kind):
            return reduce_with_its_hash(value)
        if self._unfilled is not None:
            if is_only_its_attributes(kind) and not isinstance(kind.__hash__, FunctionType):
                self._unfilled.append(value)
                return NEW_INSTANCE, (kind,)
            if type(getattr(kind, "__setstate__", None)) is FunctionType and not kind.__module__.startswith("pandas"):
                raise RecursionError  # it could be given instances that are still empty
        if len(self.ordinary_types) > MOST_TYPES:
            self.ordinary_types.clear()
        self.ordinary_types.add(kind)
        return NotImplemented

    def reduce_if_linked(self, array: Any) -> Any:
        self.arrays.append(array)
        return self.links.get(id(array))

    def links_within(self, value: object) -> Links:
        """Link the overlapping arrays in the value that was just pickled."""
        return links_among(arrays_within(value, {})) if may_overlap(self.arrays) else {}

    def reduce_by_value(self, value: Any) -> Any:
        """A class or function, as cloudpickle would send it."""
        import cloudpickle

        if self._cloudpickler is None:  # one for all, so that functions go on sharing their globals
            self._cloudpickler = cloudpickle.Pickler(io.BytesIO())
        return self._cloudpickler.reducer_override(value)
