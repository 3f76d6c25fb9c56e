"""Reading one global, class or function of the driver's, and telling whether it has changed since the last time."""

from __future__ import annotations

import abc
import builtins
import enum
import functools
import logging
import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from slurmkit.pool.driver import code, registrations
from slurmkit.pool.driver.code import Probe
from slurmkit.pool.driver.loans import Given, containers_within, lendable_within
from slurmkit.pool.driver.pickler import (
    NO_REACH,
    Namespace,
    NotingPickler,
    Pickle,
    Pickling,
    TaskPickler,
    Uses,
    uses_name,
)
from slurmkit.pool.driver.store import digest_of, stream_bytes
from slurmkit.pool.wire.databases import database_in_memory
from slurmkit.pool.wire.functions import ABSENT, CachedFunction, functions_within
from slurmkit.pool.wire.messages import IMPORTED, Binding
from slurmkit.pool.wire.pickler import Call, is_importable, is_mock
from slurmkit.pool.wire.values import ATOMIC, containers_among
from slurmkit.pool.worker.script import bind_class, fill_in_place, follow_driver, register_all, update_own
from slurmkit.pool.worker.unsent import Unsent

TABLE_BYTES = 1 << 16
_MODULES_OF_HANDLES = ("_thread", "threading", "_io", "_socket", "multiprocessing.synchronize")


class UnpicklableGlobalError(Exception):
    """Its message says which, and its cause why."""


def _is_special(name: str) -> bool:
    """Whether Python itself keeps this attribute of a class or module."""
    return name.startswith("_abc_") or (name.startswith("_") and name.endswith("_"))


class _Reading(NamedTuple):
    """What a global holds, or a class's attributes."""

    values: dict[str, Any]
    methods: object  # loaded before the values
    mutable: dict[str, Any]  # that must be pickled again to tell whether they have changed
    probes: list[Probe]
    reach: frozenset[Hashable] = NO_REACH  # besides that of its pickle


def _mutable(values: dict[str, Any], probes: list[Probe]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not code.cannot_change(value, probes)}


def _assigned_attribute(owner: object, name: str, absent: object) -> Any:
    """Return what assigning to an attribute of a library's object has set. It may be a property, but is no method."""
    if name in (own := getattr(owner, "__dict__", {})):
        return own[name]
    is_inherited = isinstance(owner, type) or isinstance(getattr(type(owner), name, None), FunctionType)
    return absent if is_inherited or type(owner) is ModuleType else getattr(owner, name, absent)


class _Items:
    """It is pickled as a plain dictionary. A library's own kind may be slow to read, or fail to load."""

    def __init__(self, table: dict[Any, Any]) -> None:
        self._table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(dict.items(self._table))


def _read_global(namespace: Namespace, name: str) -> _Reading:
    owner = namespace.value
    get: Any = functools.partial(_assigned_attribute, owner) if namespace.is_a_librarys else namespace.variables.get
    value, is_in_place = get(name, ABSENT), namespace.in_place.get(name, ABSENT)
    values = {} if value is ABSENT else {name: value}
    probes: list[Probe] = [(get, name, value), (vars(namespace).get, "value", owner)]
    probes += [(namespace.in_place.get, name, is_in_place)] if namespace.is_a_librarys else []
    methods = Call(fill_in_place, namespace.token, name) if is_in_place is True else None
    if methods and isinstance(value, dict) and type(value) is not dict and not isinstance(value, OrderedDict):
        values = {name: _Items(value)}
    return _Reading(values, methods, _mutable(values, probes), probes)


def _read_class(namespace: Namespace, pickling: Pickling) -> _Reading:
    probes = [registrations.probe()]
    code.probe_items(vars(namespace.value), probes)
    attributes = TaskPickler(pickling).reduce_by_value(namespace.value)[2][0]
    attributes.pop("__slotnames__", None)  # pickle adds it
    attributes = {name: each for name, each in attributes.items() if type(each) is not MemberDescriptorType}
    if isinstance(namespace.value, enum.EnumMeta):
        members: Mapping[str, Any] = namespace.value.__members__
        attributes = {name: value for name, value in attributes.items() if name not in members}
        attributes["_members_"] = {
            name: {key: value for key, value in vars(member).items() if not _is_special(key)}
            for name, member in members.items()
        }
    mutable = {name: value for name, value in _mutable(attributes, probes).items() if not _is_special(name)}
    values = {name: each for name, each in mutable.items() if not any(functions_within(each))}
    methods = {name: value for name, value in attributes.items() if name not in values}
    methods["__qualname__"] = namespace.value.__qualname__
    if bases := registrations.bases_of(namespace.value):
        methods["_abc_bases"] = bases
    main = vars(sys.modules["__main__"])
    is_named = main.get(name := namespace.value.__name__) is namespace.value  # where a task's own pickles look for it
    reach = frozenset([uses_name(pickling.scope(main), name)] if is_named else [])
    return _Reading(values, Call(bind_class, namespace.token, methods, True), mutable, probes, reach)


def _is_from_the_script(method: object) -> bool:
    functions = (function for function in functions_within(method) if isinstance(function, FunctionType))
    return is_mock(method) or any(not code.module_of(each) and code.is_users(each.__globals__) for each in functions)


def is_the_users(function: object) -> bool:
    """Whether it is a mock, or a function of the user's. One that a library's function only wraps does not count."""
    return is_mock(function) or (isinstance(function, FunctionType) and code.is_users(function.__globals__))


def _is_patch(owner: type, name: str, value: object) -> bool:
    """Whether this attribute of a class is a method that the class's own body does not define."""
    functions = [function for function in functions_within(value) if isinstance(function, FunctionType)]
    if _is_from_the_script(value):
        return True
    are_foreign = all(not function.__qualname__.startswith(f"{owner.__qualname__}.") for function in functions)
    return bool(functions) and are_foreign and (not _is_special(name) or _is_own(functions[0]))


def _own_codes(part: object) -> list[CodeType | None]:
    """Return the code of the functions that `part` consists of, with None for a library's."""
    functions = [function for function in functions_within(part) if isinstance(function, FunctionType)]
    return [function.__code__ if code.is_own(code.module_of(function)) else None for function in functions]


def _attributes_of_class(owner: type, probes: list[Probe]) -> dict[str, Any]:
    code.probe_items(vars(owner), probes)
    if type(owner) not in (type, abc.ABCMeta):  # it may keep its own books, as an enum does
        return {name: value for name, value in vars(owner).items() if _is_from_the_script(value)}
    return {
        name: value
        for name, value in vars(owner).items()
        if _is_patch(owner, name, value) or not (_is_special(name) or hasattr(type(value), "__get__"))
    }


def _attributes_of_function(owner: FunctionType, probes: list[Probe]) -> dict[str, Any]:
    values = {name: getattr(owner, name) for name in ("__defaults__", "__kwdefaults__") if getattr(owner, name)}
    probes += [(functools.partial(getattr, owner), name, getattr(owner, name)) for name in (*values, "__code__")]
    code.probe_items(vars(owner), probes)
    return values | {name: value for name, value in vars(owner).items() if not (_is_special(name) or callable(value))}


def _read_imported(namespace: Namespace, pickling: Pickling) -> _Reading:
    """A class or function that a worker imports. It gets the driver's code, as the file may have been edited since."""
    owner, values, reach = namespace.value, {}, set[Hashable]()
    probes: list[Probe] = [(vars(namespace).get, "value", owner)]
    parts = dict(vars(owner)) if isinstance(owner, type) else {"": owner}
    functions = [function for part in parts.values() for function in functions_within(part)]
    if isinstance(owner, type):
        reach.update(pickling.imported(base) for base in owner.__bases__ if _is_own(base))
        values = _attributes_of_class(owner, probes)
    elif isinstance(owner, FunctionType) and code.is_singledispatch(owner):
        code.probe_items(registry := vars(owner)["registry"], probes)
        return _Reading({}, Call(register_all, owner, dict(registry)), {}, probes)
    elif isinstance(owner, FunctionType):
        values = _attributes_of_function(owner, probes)
    for function in functions:
        if function is not owner and _is_own(function):
            reach.add(pickling.imported(function))
        elif isinstance(function, FunctionType) and code.is_own(module := code.module_of(function)):
            reach.add(Uses(pickling.imported(module), code.names_in(function.__code__)))
    codes = {name: found for name, part in parts.items() if name not in values and any(found := _own_codes(part))}
    caches = [function for function in functions if isinstance(function, CachedFunction) and _is_own(function)]
    mutable = _mutable(values, probes) | ({"": caches} if caches else {})
    follow = Call(follow_driver, namespace.token, list(values), codes, _enum_values(owner))
    return _Reading(values, [follow, caches], mutable, probes, frozenset(reach))


def _enum_values(owner: object) -> dict[str, Any]:
    members: Mapping[str, Any] = owner.__members__ if isinstance(owner, enum.EnumMeta) else {}
    return {name: member.value for name, member in members.items() if type(member.value) in (int, str)}


def _is_own(value: Any) -> bool:
    return is_importable(value) and code.is_own(sys.modules.get(value.__module__))


def _value_of(variable: ContextVar[Any]) -> dict[str, Any]:
    with suppress(LookupError):
        return {"": variable.get()}
    return {}


def is_a_handle(value: object) -> bool:
    """Whether it is such as a lock, a pool or an open file, which holds no data of its own."""
    modules = {base.__module__ for base in type(value).__mro__}
    return isinstance(value, (Executor, logging.Handler, logging.Logger)) or not modules.isdisjoint(_MODULES_OF_HANDLES)


def _class_with_state(value: object) -> str:
    is_stateless = value is None or is_a_handle(value) or type(value).__module__ == "sqlite3"  # its data is in a file
    return "" if is_stateless else type(value).__name__


def _are_rebound(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return old.keys() != new.keys() or any(old[name] is not new[name] for name in old)


class Entry:
    """A global, or with no name all the attributes of a class or function, as last seen."""

    def __init__(self, namespace: Namespace, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.changed = self.version = self.restored = 0
        self.reading: _Reading | None = None  # None once the driver has let go of what it held
        self.pickle: Pickle | None = None
        self.lendable: list[Any] = []  # in it. An argument that is one of these must be that very object in a worker.
        self._candidates: int | None = None  # how many those were chosen from; None if they are not known
        self.lendable_version = 0  # of that list, as an argument names an object by its index
        self._lends_all = False  # the containers inside it too
        self._nesting: tuple[Hashable, bool] = None, False  # a digest, and whether it then had any
        self._digest: Hashable = None
        self._quick_digest: Hashable = None  # where there is a quicker way to tell a change than its own pickle
        self.is_whole = True  # False if it is in a module of the user's, and cannot all be pickled
        self.unsent_state = ""  # then the class of a part that stays behind, and that the driver may have changed

    def is_state(self) -> bool:
        """Whether a task could keep something in it."""
        values = self.reading.values if self.reading else {}
        return not isinstance(values[self.name], ModuleType) if self.name in values else self.name not in vars(builtins)

    def named_values(self) -> Mapping[str, Any]:
        """Return the global by its name, or a class's attributes."""
        if not self.name:
            return self.namespace.variables
        return self.reading.values if self.reading and not self.namespace.is_a_librarys else {}

    def can_be_altered(self) -> bool:
        return not self.name or not self.reading or bool(self.reading.mutable)

    @property
    def written_name(self) -> str:
        """Return the name as the driver's code has it."""
        return self.name or self.namespace.value.__name__

    @property
    def binding(self) -> Binding:
        return Binding(self.namespace.token, self.name, self.changed, self.version, self.restored)

    def forget(self) -> None:
        """Let go of a large copy, or of an object that the driver no longer has under this name."""
        if self.name and self.reading and not code.still_hold(self.reading.probes):
            self.reading = self.pickle = None
        elif self.pickle and not isinstance(self.pickle.data, bytes):
            self.pickle = None
        if not self.pickle:
            self.lendable, self._candidates = [], None

    def refresh(self, pickling: Pickling, is_a_guess: bool = False) -> bool:
        """Pickle it again if it may have changed. Returns whether it has.

        Raises UnpicklableGlobalError, unless it is only a guess that the tasks use it. Then they fail if they do.
        So it is for a pool, which a class's other methods may name.
        """
        old, lent = self.reading, None if self._candidates is None else self.lendable
        is_bound_alike = old is not None and code.still_hold(old.probes)
        if old and is_bound_alike and self._is_known_unchanged(old, pickling):
            return False
        try:
            new = self.reading = old if old and is_bound_alike else self._read(pickling)
            self._pickle_whole(new, pickling)
        except Exception as why:
            is_patched = self.reading and any(map(_is_from_the_script, self.reading.values.values()))
            what = f"the global {self.name!r}" if self.name else f"the class {self.namespace.value.__name__}"
            if self.namespace.kind == IMPORTED and not is_patched:
                # It is or holds something like a connection, of which the worker's module has its own.
                self.pickle = self._pickle_parts(pickling)
            elif is_a_guess or (self.reading and issubclass(type(self.reading.values.get(self.name)), Executor)):
                self.pickle = self._pickle_refusal(f"{what}, which the task uses, cannot be pickled: {why}", pickling)
            else:
                raise UnpicklableGlobalError(what) from why
            self.is_whole, self._quick_digest = False, None
        before, self._digest = self._digest, digest_of(self.pickle.data) if self.pickle else ()
        is_rebound = not old or not self.reading or _are_rebound(old.values, self.reading.values)
        is_rebound &= not self.namespace.is_a_librarys  # a property may give a new object each time
        is_rebound |= lent is not None and lent is not self.lendable
        return before is not None and (is_rebound or before != self._digest)

    def offer_containers(self, given: Given, pickling: Pickling) -> bool:
        """Lend the containers inside it from now on, if an argument is among them. Returns whether it lends more."""
        if self._lends_all or not self.reading or not given.has_containers():
            return False
        values, outermost = list(self.reading.mutable.values()), set(map(id, self._outermost()))
        if self._nesting[0] != self._digest:
            self._nesting = self._digest, bool(containers_within(*values) - outermost)
        if not self._nesting[1] or not (given.known is None or given.has_any(Given(values).containers - outermost)):
            return False
        before, self._lends_all, self.pickle, self._candidates = self.lendable_version, True, None, None
        self.refresh(pickling, is_a_guess=True)  # a fault would have been found just now
        return self.lendable_version != before

    def _outermost(self) -> list[Any]:
        """List the containers that it has by name."""
        values, mutable = (self.reading.values, self.reading.mutable) if self.reading else ({}, {})
        return containers_among(value for name, value in values.items() if name in mutable)

    def _read(self, pickling: Pickling) -> _Reading:
        if self.name:
            return _read_global(self.namespace, self.name)
        return (_read_imported if self.namespace.kind == IMPORTED else _read_class)(self.namespace, pickling)

    def _is_known_unchanged(self, reading: _Reading, pickling: Pickling) -> bool:
        if not self.pickle:
            return not self.is_whole and not self._parts()
        if not reading.mutable or self._quick_digest is None:
            return not reading.mutable
        with suppress(Exception):  # its pickle will say why
            return self._take_quick_digest(reading, self.pickle, pickling) == self._quick_digest
        return False

    def _lend(self, outermost: list[Any], pickler: NotingPickler) -> list[list[Any]]:
        """List what can be lent, for `Pickling.dump`.

        The search is made again only if the pickle has other objects than before.
        """
        saved = pickler.ids_saved() if self._lends_all else {*map(id, (*pickler.lendable(False), *outermost))}
        if len(saved) != self._candidates or not all(map(saved.__contains__, map(id, self.lendable))):
            inner = lendable_within(self.reading and self.reading.mutable, pickler.lendable(self._lends_all))
            found = list({id(each): each for each in (*outermost, *inner)}.values())
            if list(map(id, found)) != list(map(id, self.lendable)):
                self.lendable, self.lendable_version = found, self.lendable_version + 1
            self._candidates = len(saved)
        return [self.lendable]

    def _pickle_whole(self, reading: _Reading, pickling: Pickling) -> None:
        lend = functools.partial(self._lend, outermost := self._outermost())
        self.pickle = pickling.dump([(reading.methods, reading.values)], carries=True, lends=lend)
        self.is_whole = True
        # A global gets a quick digest once it has been found as it was, and so is likely to be again.
        is_worth_it = reading.mutable and (not self.name or digest_of(self.pickle.data) == self._digest)
        is_enough = len(self.lendable) <= len(outermost)  # no digest shows that another was replaced by its like
        self._quick_digest = (
            self._take_quick_digest(reading, self.pickle, pickling) if is_worth_it and is_enough else None
        )

    def _take_quick_digest(self, reading: _Reading, whole: Pickle, pickling: Pickling) -> Hashable:
        """Digest a class's attributes that can change, or a large table of plain data.

        Returns None for anything else.
        """
        if not self.name:
            return digest_of(pickling.dump(reading.mutable, carries=True).data)
        size = stream_bytes(whole.data)
        return pickling.store.digest_of_plain(reading.values, 4 * size) if size > TABLE_BYTES else None

    def _parts(self) -> Mapping[Any, Any]:
        """Return its items or attributes.

        That is None for a library's object, whose parts may make sense only together.
        """
        values = self.reading.values if self.reading else {}
        value = values.get(self.name) if self.name else values
        if type(value) is dict:
            return value
        if type(value) is ContextVar:
            return _value_of(value)
        is_plain = type(value) is SimpleNamespace or isinstance(value, threading.local) or _is_own(type(value))
        return getattr(value, "__dict__", {}) if is_plain else {}

    def _pickle_refusal(self, message: str, pickling: Pickling) -> Pickle:
        """Pickle an `Unsent` in place of each value that has no pickle."""
        values = dict(self.reading.values) if self.reading else {}
        for name, value in values.items():
            try:
                pickling.dump(value)
            except Exception:
                values[name] = Call(Unsent, message)
        self.lendable, self._candidates = [], None
        return pickling.dump([(self.reading and self.reading.methods, values)], carries=True, lends=lambda _: [[]])

    def _pickle_parts(self, pickling: Pickling) -> Pickle | None:
        """Pickle those of its parts that have a pickle, to be set in the worker's own object."""
        whole = self.reading.values.get(self.name) if self.reading else None
        sent: dict[Any, Any] = {}
        left, parts = {}, self._parts()
        if database := database_in_memory(whole):
            sent[""] = database
        self.unsent_state = "" if database or parts else _class_with_state(whole)
        for name, value in list(parts.items()):
            try:
                sent[name] = database_in_memory(value) or value
                pickling.dump((name, sent[name]))
            except Exception:
                sent.pop(name, None)
                left[name if type(name) in ATOMIC else None] = type(value).__name__
                self.unsent_state = self.unsent_state or _class_with_state(value)
        if not sent:
            return None
        update = Call(update_own, self.namespace.token, self.name, sent, left)
        payload = (None, {self.name: update}) if self.name else (update, {})
        return pickling.dump([payload], carries=True, lends=functools.partial(self._lend, []))
