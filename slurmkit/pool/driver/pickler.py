"""Pickling a task. Globals and the script's classes are only named, and noted as what the pickle reaches."""

from __future__ import annotations

import concurrent.futures
import copy
import enum
import functools
import inspect
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, TypeVar

from slurmkit.pool.driver import code, generators
from slurmkit.pool.driver.code import Names, Probe
from slurmkit.pool.driver.compared import Compared
from slurmkit.pool.driver.inherited import Inheritance, may_be_shared
from slurmkit.pool.driver.loans import NO_LENDERS
from slurmkit.pool.driver.store import Recorder, Store, StoredPickle
from slurmkit.pool.wire import arrays, stand_ins
from slurmkit.pool.wire.functions import ABSENT, CachedFunction, cell_contents
from slurmkit.pool.wire.messages import CLASS, ENUM, IMPORTED, SCOPE
from slurmkit.pool.wire.originals import new_token
from slurmkit.pool.wire.pickler import NEW_INSTANCE, Call, ValuePickler, is_importable, is_sent_by_value
from slurmkit.pool.wire.values import containers_among, containers_pickled, lendable_among
from slurmkit.pool.wire.views import Links, arrays_within, links_among
from slurmkit.pool.worker import script as worker
from slurmkit.pool.worker.generators import module_generator, watch
from slurmkit.pool.worker.libraries import Attributes

MOST_CLASSES = 1024
CONSTANT_FUNCTION_BYTES = 1 << 16
_NAMESPACES = (ModuleType, type)
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_FUNCTION_ATTRIBUTES = """__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __annotations__
    __dict__""".split()
_Pickler = TypeVar("_Pickler", bound="TaskPickler")


class Namespace:
    """Something whose names a task can reach: the script's globals, a class, or a module or function of the user's."""

    def __init__(self, kind: int, value: Any, made: Pickle, is_a_librarys: bool = False) -> None:
        self.kind, self.value, self.made, self.is_a_librarys = kind, value, made, is_a_librarys
        self.token = new_token(value if kind in (CLASS, ENUM) else self)
        self.entries: dict[str, Any] = {}  # for `ScriptWatcher`
        self.in_place: dict[
            str, bool
        ] = {}  # the names of a library's objects that a worker fills, and does not replace

    @property
    def variables(self) -> Mapping[str, Any]:
        return self.value if self.kind == SCOPE else vars(self.value)  # type: ignore[no-any-return]


class Uses(NamedTuple):
    """Some code, and where it looks for its globals."""

    namespace: Namespace
    names: Names


class Pickle(NamedTuple):
    data: StoredPickle
    reach: frozenset[Hashable]  # of Uses, Namespace and modules
    keeps: Sequence[Any]  # the driver's objects that must last as long as a task that has it


NO_REACH: frozenset[Hashable] = frozenset()
NOTHING = Pickle(b"", NO_REACH, ())


class _CountedClear:
    """A cached function's `cache_clear`. The driver's own cache may be empty, and then nothing else shows a call."""

    def __init__(self, function: Any) -> None:
        self._function, self.count = weakref.ref(function), 0

    def __call__(self) -> None:
        self.count += 1
        if function := self._function():
            CachedFunction.cache_clear(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._function(), "cache_clear")


def _clears_of(function: Any) -> int:
    if not isinstance(clear := vars(function).get("cache_clear"), _CountedClear):
        clear = function.cache_clear = _CountedClear(function)
    return clear.count


def has_one_result(function: Any) -> bool:
    """Whether it is a cached function of no arguments that has been called, which is a global in all but name."""
    if type(inner := function.__wrapped__) is not FunctionType or inner.__closure__:
        return False
    takes_any = inner.__code__.co_argcount or inner.__code__.co_kwonlyargcount or inner.__code__.co_flags & _STARRED
    return not takes_any and function.cache_info().currsize == 1


def is_a_shared_library(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("ctypes"), "CDLL", ()))


class _ConstantFunction(NamedTuple):
    token: int
    parts: list[Any]  # by which to tell whether the driver has assigned to any
    pickle: Pickle | None  # None if it is too large to keep


def uses_name(namespace: Namespace, name: str) -> Uses:
    return Uses(namespace, Names(globals=frozenset([name])))


class Pickling:
    """What one pool's picklers have in common. One thread at a time may use it."""

    def __init__(self, store: Store, inheritance: Inheritance) -> None:
        self.store, self.inheritance, self.generators = store, inheritance, generators.Generators()
        self.compared = Compared()
        self.classes: dict[int, Namespace] = {}  # by their ids
        self.functions: weakref.WeakKeyDictionary[FunctionType, _ConstantFunction] = weakref.WeakKeyDictionary()
        self._namespaces: dict[Hashable, Namespace] = {}
        self._cached_results: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()

    def dump(
        self,
        value: object,
        carries: bool = False,
        links: Links | None = None,
        lends: Callable[[NotingPickler], object] | None = None,
    ) -> Pickle:
        """Pickle a value.

        `lends` is given the pickler, which knows what could be lent. What it returns follows as a second pickle.
        """

        def dump(pickler: NotingPickler) -> None:
            pickler.carries, pickler.links = carries, links or {}
            pickler.dump(value)

        pickler = NotingPickler.run(self, dump, value)
        if not links and (links := pickler.links_within(value)):
            return self.dump(value, carries, links, lends)
        if lends:
            pickler.dump(lends(pickler))
        return pickler.finish()

    def can_send(self, function: Any, result: object) -> bool:
        """Tell whether a cached function's result can travel.

        One such as a connection is left for each worker to make.
        """
        known = self._cached_results.get(function)
        if not known or known[0] != id(result):
            self._cached_results[function] = id(result), False  # while it is tried, as it may hold the function
            with suppress(Exception):
                TaskPickler.run(self, lambda pickler: pickler.dump(result), result)
                self._cached_results[function] = id(result), True
        return self._cached_results[function][1]

    def _dump_whole(self, value: object) -> Pickle:
        """Pickle the value as plain bytes."""
        return TaskPickler.run(self, lambda pickler: pickler.dump(value), value, False).finish(is_whole=True)

    def scope(self, variables: dict[str, Any]) -> Namespace:
        if not (found := self._namespaces.get(id(variables))):
            names = {name: variables.get(name) for name in ("__name__", "__package__", "__file__") if name in variables}
            made = self._dump_whole(Call(worker.ScriptGlobals, {"__name__": "", **names}))
            found = self._namespaces[id(variables)] = Namespace(SCOPE, variables, made)
        return found

    def imported(self, value: Any) -> Namespace:
        """Return the namespace of a user's module, or of its class or function.

        After a reload, the same name has a new object.
        """
        key = (value.__name__, "") if isinstance(value, ModuleType) else (value.__module__, value.__qualname__)
        return self._imported_as(key, value)

    def in_a_library(self, value: Any, module: str, attributes: str) -> Namespace:
        """Return the namespace of a library's module, or of what its `attributes` lead to."""
        return self._imported_as((module, attributes), value, is_a_librarys=True)

    def _imported_as(self, key: tuple[str, str], value: Any, is_a_librarys: bool = False) -> Namespace:
        if not (found := self._namespaces.get(key)):
            found = self._namespaces[key] = Namespace(IMPORTED, value, NOTHING, is_a_librarys)
        if found.value is not value or found.made is NOTHING:
            file = getattr(sys.modules.get(key[0].partition(".")[0]), "__file__", None)
            path = file if file and os.path.isabs(file) else None
            made, is_an_object = Call(worker.imported, *key, path), is_a_librarys and not isinstance(value, _NAMESPACES)
            found.value, found.made = value, self._dump_whole(Call(Attributes, made) if is_an_object else made)
        return found

    def add_class(self, kind: type, make: Callable[..., type], arguments: tuple[Any, ...]) -> Namespace:
        """Add a class that travels by value.

        `make` and its arguments are cloudpickle's, and give the class with no attributes.
        """
        is_enum = issubclass(kind, enum.Enum)
        slots = [name for name, value in vars(kind).items() if type(value) is MemberDescriptorType]
        if slots and not is_enum:  # or the driver's class would not take its instances back
            arguments[3]["__slots__"] = slots
        if issubclass(kind, enum.Enum):  # its aliases too
            arguments[3].update({name: member.value for name, member in kind.__members__.items()})
        made = self._dump_whole(Call(make, *arguments))
        if len(self.classes) >= MOST_CLASSES:
            del self.classes[next(iter(self.classes))]
        self.classes[id(kind)] = Namespace(ENUM if is_enum else CLASS, kind, made)
        return self.classes[id(kind)]

    def constant_function(self, function: FunctionType) -> _ConstantFunction | None:
        """Return the function as a constant, or None if a call could change it."""
        probes: list[Probe] = []
        if not code.cannot_change(function, probes):
            return None
        parts, known = [self.compared.version, *(found for _, _, found in probes)], self.functions.get(function)
        if not known or len(known.parts) != len(parts) or any(old is not new for old, new in zip(known.parts, parts)):

            def dump(pickler: TaskPickler) -> None:
                pickler.inline = function
                pickler.dump(function)

            pickler = TaskPickler.run(self, dump, function, has_buffers=False)
            kept = pickler.finish(is_whole=True) if pickler.recorder.size < CONSTANT_FUNCTION_BYTES else None
            is_alike = known and kept and known.pickle and known.pickle.data == kept.data
            token = known.token if known and is_alike else new_token(function)
            known = self.functions[function] = _ConstantFunction(token, parts, kept)
        return known


class TaskPickler(ValuePickler):
    def __init__(self, pickling: Pickling, has_buffers: bool = True) -> None:
        self.recorder = Recorder()
        super().__init__(self.recorder, self.recorder.is_in_band if has_buffers else None)
        self._pickling = pickling
        self._reach: set[Hashable] = set()
        self._keeps: list[Any] = []
        self.inline: object = None  # the function or generator that is being taken apart
        self.carries = False  # whether a random generator is the function's own, and not an argument
        self.opens_files = False  # whether a read-only `numpy.memmap` travels by its file's name too
        self.lenders = NO_LENDERS
        self._stand_ins = stand_ins.StandIns(pickling.compared, pickling.compared.in_libraries)

    @classmethod
    def run(
        cls: type[_Pickler],
        pickling: Pickling,
        dump: Callable[[_Pickler], None],
        whole: object,
        has_buffers: bool = True,
    ) -> _Pickler:
        """Call `dump` with a new pickler, and again with a slower one if `whole`, which it pickles, needs that."""
        is_deep = has_stand_ins = False
        while True:
            pickler = cls(pickling, has_buffers)
            if is_deep or has_stand_ins:
                pickler.take_care(is_deep, has_stand_ins)
            try:
                dump(pickler)
            except RecursionError:
                if is_deep:
                    raise
                is_deep = True
                continue
            if has_stand_ins or not stand_ins.needs_stand_ins(pickler.recorder.writes, whole, pickling.compared.traces):
                return pickler
            has_stand_ins = True

    def take_care(self, is_deep: bool, has_stand_ins: bool) -> None:
        if is_deep:
            self.flatten()
        if has_stand_ins:
            self.persistent_id = self._stand_ins.persistent_id  # type: ignore[method-assign]

    def dump_function(self, function: object) -> None:
        """Pickle a task's function. One that is a global too is a copy, so that the global's memo outlasts the task."""
        if id(function) not in self.lenders.containers:
            self.borrow_containers()
        self.carries = True
        self.dump(function)
        self.carries = False

    def borrow_containers(self) -> None:
        """From here on, name each container that a lender has by its place."""
        lenders, containers, otherwise = self.lenders, self.lenders.containers, self._stand_ins.persistent_id

        def persistent_id(value: object) -> object:
            return lenders.stand_in_for(value) if id(value) in containers else otherwise(value)

        if containers:
            self.persistent_id = persistent_id  # type: ignore[method-assign]

    def finish(self, is_whole: bool = False) -> Pickle:
        """Return the finished pickle. With `is_whole` it is plain bytes, and must have no buffers."""
        data = b"".join(self.recorder.writes) if is_whole else self._pickling.store.add(self.recorder)
        return Pickle(data, frozenset(self._reach), self._keeps)

    def links_within(self, value: object) -> Links:
        if self.lenders.may_overlap(self.arrays):
            return self.links_for(list(arrays_within(value, {})), {})
        return super().links_within(value)

    def links_for(self, found: list[Any], wholes: dict[int, Any]) -> Links:
        """Link arrays as `links_among` does, and also those that overlap a lender's."""
        return links_among(found, wholes) | self.lenders.links(found)

    def reducer_override(self, value: Any) -> Any:
        if (places := self.lenders.places) and id(value) in places:
            return self.lenders.reduce(value)
        if type(value) is self.expected:  # as in the base class, whose call would cost a tenth of an item's time
            return NEW_INSTANCE, (self.expected,), value.__dict__
        return NotImplemented if type(value) in self.ordinary_types else self.reduce(value)

    def reduce(self, value: Any) -> Any:
        kind = type(value)
        if arrays.is_plain_array(kind) and value.base is None and value.nbytes < arrays.ARRAY_BYTES:
            return self.reduce_if_linked(value) or arrays.reduce_small(value)  # first, as there may be millions
        if kind is FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if arrays.is_array(value):
            return self._reduce_array(value)
        if kind is Pickle:
            return stand_ins.loads, (self._include(value),)
        if kind is Namespace:
            self._reach.add(value)
            return worker.namespace, (value.token,)
        if kind is CodeType:  # cloudpickle drops the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if kind is CellType:
            contents = cell_contents(value)
            return worker.make_cell, (), None if contents is ABSENT else (contents,), None, None, worker.fill_cell
        if kind is CachedFunction:
            return self._reduce_cached(value)
        if kind is functools.cached_property:
            return worker.make_cached_property, (value.func, value.attrname)
        if issubclass(kind, ModuleType):
            return self._reduce_module(value)
        if generators.is_generator(kind):
            return self._reduce_generator(value)
        if may_be_shared(kind):
            self._keeps.append(value)
            return self._pickling.inheritance.reduce(value)
        if issubclass(kind, getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())):
            raise pickle.PicklingError("it is a mock. Patch with a plain function or value, or inside the task")
        if is_a_shared_library(kind):
            raise pickle.PicklingError("it is a library that ctypes has loaded. Load it in the task, or in a module")
        if issubclass(kind, concurrent.futures.Future):
            raise pickle.PicklingError(
                "it holds a Future, and this pool's tasks cannot wait for each other. "
                "Pass future.result(), or use slurmkit.dask_client(), whose futures can be arguments"
            )
        return super().reduce(value)

    def _include(self, inner: Pickle) -> StoredPickle:
        self._reach |= inner.reach
        self._keeps += inner.keeps
        return inner.data

    def _note_import(self, value: Any) -> None:
        if code.is_own(sys.modules.get(value.__module__)):
            self._reach.add(self._pickling.imported(value))

    def _reduce_module(self, module: ModuleType) -> Any:
        self._reach.add(module)
        name = module.__name__
        if name == "__main__" or (name in sys.modules and not is_sent_by_value(name)):
            return worker.imported, (name,)
        import cloudpickle

        return cloudpickle.Pickler.dispatch_table[ModuleType](module)

    def _reduce_function(self, function: FunctionType) -> Any:
        if is_importable(function):
            self._note_import(function)
            return NotImplemented
        if function is not self.inline and (known := self._pickling.constant_function(function)) and known.pickle:
            self._keeps.append(function)
            if function.__globals__.get(function.__name__) is function:  # where a task's own pickles will look for it
                self._reach.add(uses_name(self._pickling.scope(function.__globals__), function.__name__))
            return worker.constant_function, (known.token, self._include(known.pickle))
        if code.is_singledispatch(function):
            wrapped, registry = vars(function)["__wrapped__"], dict(vars(function)["registry"])
            return functools.singledispatch, (wrapped,), registry, None, None, worker.register_all
        owner: Any = code.module_of(function)
        if owner is None or code.is_own(owner) or not getattr(owner, "__spec__", None):
            owner = self._pickling.scope(function.__globals__)
            self._reach.add(Uses(owner, code.names_in(function.__code__)))
        attributes = {}
        for name in _FUNCTION_ATTRIBUTES:
            with suppress(NameError):  # from Python 3.14, annotations are evaluated here
                attributes[name] = getattr(function, name)
        arguments = function.__code__, owner, function.__closure__
        return worker.make_function, arguments, attributes, None, None, worker.fill_function

    def _reduce_cached(self, function: Any) -> Any:
        reduced: tuple[Any, ...]
        if not is_importable(function):
            reduced = worker.make_cached, (function.__wrapped__, function.cache_parameters(), _clears_of(function))
        elif code.is_own(sys.modules.get(function.__module__)):
            self._note_import(function)
            reduced = worker.imported_cached, (function.__module__, function.__qualname__, _clears_of(function))
        else:
            return NotImplemented
        if has_one_result(function) and self._pickling.can_send(function, result := function()):
            return *reduced, (result,), None, None, worker.fill_cache
        return reduced

    def _reduce_class(self, kind: type) -> Any:
        if not (known := self._pickling.classes.get(id(kind))):
            if is_importable(kind):
                self._note_import(kind)
                return NotImplemented
            reduced = self.reduce_by_value(kind)
            if reduced is NotImplemented or len(reduced) == 2:  # one of Python's own that has no name
                return reduced
            known = self._pickling.add_class(kind, *reduced[:2])
        self._reach.add(known)
        return worker.namespace, (known.token,)

    def _reduce_array(self, array: Any) -> Any:
        if array.base is not None and array.size and arrays.shared_mapping_of(array) is not None:
            whole = arrays.mapping_of(array)
            if whole is not None and (whole.mode != "r" or self.opens_files):
                return arrays.reduce_to_file(array, whole)
            if array.flags.writeable:
                return arrays.reduce_to_read_only(array)
        if reduced := self.reduce_if_linked(array) or arrays.reduce_exactly(array):
            return reduced
        if array.nbytes < arrays.ARRAY_BYTES:
            return arrays.reduce_small(array) if arrays.is_plain_array(type(array)) else NotImplemented
        if arrays.is_scattered(array):
            self.recorder.scattered[id(packed := array.copy())] = array
            self.recorder.packed.append(packed)
            return packed.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return arrays.reduce_to_buffers(array) or NotImplemented

    def _reduce_generator(self, generator: Any) -> Any:
        if module := generators.module_that_uses(generator):
            return module_generator, (module,)
        self._keeps.append(generator)
        if not self.carries or generator is self.inline:
            return NotImplemented
        if is_importable(type(generator)):
            return watch, (self._pickling.generators.number_of(generator), Call(pickle.loads, pickle.dumps(generator)))
        self.inline = copy.copy(generator)
        return watch, (self._pickling.generators.number_of(generator), self.inline)


class NotingPickler(TaskPickler):
    """It lists what it pickles, apart from numbers, text and Python's own containers."""

    def __init__(self, pickling: Pickling, has_buffers: bool = True) -> None:
        super().__init__(pickling, has_buffers)
        self.met: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        self.met.append(value)
        return TaskPickler.reducer_override(self, value)

    def ids_saved(self) -> Collection[int]:
        saved = self.memo.copy()
        return saved.keys() | map(id, sets) if (sets := self._stand_ins.sets) else saved

    def lendable(self, with_containers: bool) -> list[Any]:
        """List what it has pickled that could be lent, also if that was made only to be pickled."""
        found = lendable_among(self.met)
        if with_containers:
            found += containers_pickled(self, self.met) + containers_among(self._stand_ins.sets)
        return found
