"""Following the globals and classes that tasks reach, so that each task gets them as they are when it is submitted.

A clock ticks whenever one of them is found rebound or changed. A task's version is the latest tick among all that it
reaches, and a worker replaces what it holds of another version.
"""

from __future__ import annotations

import abc
import builtins
import enum
import functools
import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast

from slurmkit.pool.driver import code
from slurmkit.pool.driver.code import ABSENT, Probe
from slurmkit.pool.driver.pickler import NO_REACH, Namespace, Pickle, Pickling, TaskPickler, Uses, uses_name
from slurmkit.pool.driver.resets import Resets
from slurmkit.pool.driver.store import Part, StoredPickle, digest_of, parts_of, stream_bytes
from slurmkit.pool.wire.arrays import viewed_among
from slurmkit.pool.wire.blocks import TaskPickle
from slurmkit.pool.wire.messages import CLASS, ENUM, IMPORTED, SCOPE, Binding, Script, Surroundings
from slurmkit.pool.wire.pickler import CachedFunction, Call, is_importable
from slurmkit.pool.wire.values import is_constant, shared_objects
from slurmkit.pool.worker.script import bind_class, register_all, update_own

MOST_SNAPSHOTS = 64
TABLE_BYTES = 1 << 16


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


def _read_global(namespace: Namespace, name: str) -> _Reading:
    value = namespace.variables.get(name, ABSENT)
    values = {} if value is ABSENT else {name: value}
    probes: list[Probe] = [(namespace.variables.get, name, value), (vars(namespace).get, "value", namespace.value)]
    return _Reading(values, None, _mutable(values, probes), probes)


def _read_class(namespace: Namespace, pickling: Pickling) -> _Reading:
    probes: list[Probe] = []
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
    values = {name: each for name, each in mutable.items() if not any(code.functions_within(each))}
    methods = {name: value for name, value in attributes.items() if name not in values}
    methods["__qualname__"] = namespace.value.__qualname__
    main = vars(sys.modules["__main__"])
    is_named = main.get(name := namespace.value.__name__) is namespace.value  # where a task's own pickles look for it
    reach = frozenset([uses_name(pickling.scope(main), name)] if is_named else [])
    return _Reading(values, Call(bind_class, namespace.token, methods, True), mutable, probes, reach)


def _read_imported(namespace: Namespace, pickling: Pickling) -> _Reading:
    """A class or function that a worker imports. It gets the driver's code, as the file may have been edited since."""
    owner, values, reach = namespace.value, {}, set[Hashable]()
    probes: list[Probe] = [(vars(namespace).get, "value", owner)]
    parts = list(vars(owner).values()) if isinstance(owner, type) else [owner]
    functions = [function for part in parts for function in code.functions_within(part)]
    if isinstance(owner, type):
        code.probe_items(vars(owner), probes)
        reach.update(pickling.imported(base) for base in owner.__bases__ if _is_own(base))
        for name, value in vars(owner).items() if type(owner) in (type, abc.ABCMeta) else ():
            is_patch = isinstance(value, FunctionType) and not code.module_of(value)
            if not _is_special(name) and (is_patch or not hasattr(type(value), "__get__")):
                values[name] = value
    elif isinstance(owner, FunctionType) and code.is_singledispatch(owner):
        code.probe_items(registry := vars(owner)["registry"], probes)
        return _Reading({}, Call(register_all, owner, dict(registry)), {}, probes)
    elif isinstance(owner, FunctionType):
        values = {name: getattr(owner, name) for name in ("__defaults__", "__kwdefaults__") if getattr(owner, name)}
        values |= {"__code__": owner.__code__} if set(owner.__code__.co_freevars) <= {"__class__"} else {}
        probes += [(functools.partial(getattr, owner), name, value) for name, value in values.items()]
        code.probe_items(vars(owner), probes)
        values |= {name: value for name, value in vars(owner).items() if not (_is_special(name) or callable(value))}
    for function in functions:
        if function is not owner and _is_own(function):
            reach.add(pickling.imported(function))
        elif isinstance(function, FunctionType) and code.is_own(module := code.module_of(function)):
            reach.add(Uses(pickling.imported(module), code.names_in(function.__code__)))
    caches = [function for function in functions if isinstance(function, CachedFunction) and _is_own(function)]
    mutable = _mutable(values, probes) | ({"": caches} if caches else {})
    return _Reading(values, caches, mutable, probes, frozenset(reach))


def _is_own(value: Any) -> bool:
    return is_importable(value) and code.is_own(sys.modules.get(value.__module__))


def _own_imports(uses: Uses) -> Iterator[ModuleType]:
    """The user's modules that some code imports inside a function."""
    package = uses.namespace.variables.get("__package__")
    for name in uses.names.imports:
        for candidate in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
            if code.is_own(sys.modules.get(candidate)):
                yield sys.modules[candidate]


def _has_subclasses(base: type, subclasses: list[type], _absent: object) -> bool:
    return type.__subclasses__(base) == subclasses


def _are_rebound(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return old.keys() != new.keys() or any(old[name] is not new[name] for name in old)


def _is_known_by_identity(value: object) -> bool:
    is_function = isinstance(value, (FunctionType, MethodType, CachedFunction, functools.partial))
    return type(value).__eq__ is object.__eq__ and not is_function


class Entry:
    """A global, or with no name all the attributes of a class or function, as last seen."""

    def __init__(self, namespace: Namespace, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.changed = self.version = 0
        self.reading: _Reading | None = None  # None once the driver has let go of what it held
        self.pickle: Pickle | None = None
        self.digest: Hashable = None
        self.quick_digest: Hashable = None  # where there is a quicker way to tell a change than its own pickle
        self.is_whole = True  # False if it is in a module of the user's, and cannot all be pickled

    def is_state(self) -> bool:
        """Whether a task could keep something in it."""
        values = self.reading.values if self.reading else {}
        return not isinstance(values[self.name], ModuleType) if self.name in values else self.name not in vars(builtins)

    @property
    def binding(self) -> Binding:
        return Binding(self.namespace.token, self.name, self.changed, self.version)


def _parts_of(entry: Entry, reading: _Reading) -> Mapping[Any, Any]:
    """Nothing for an object of a library's class, whose attributes may make sense only together."""
    if not entry.name:
        return reading.values
    value = reading.values.get(entry.name)
    if type(value) is dict:
        return value
    return getattr(value, "__dict__", {}) if type(value) is SimpleNamespace or _is_own(type(value)) else {}


def _may_run_code(entries: list[Entry], pickled: Pickle) -> bool:
    """Whether loading it may call a method of one of the script's classes."""
    kinds = {item.kind for item in pickled.reach if isinstance(item, Namespace)}
    has_instances = any(entry.reading and entry.reading.mutable for entry in entries)
    return entries[0].namespace.kind in (CLASS, ENUM) or ENUM in kinds or (CLASS in kinds and has_instances)


@dataclass
class _Found:
    entries: dict[Entry, None] = field(default_factory=dict)  # in the order in which they were reached
    namespaces: set[Namespace] = field(default_factory=set)
    modules: set[ModuleType] = field(default_factory=set)
    submodules: set[str] = field(default_factory=set)
    subclasses: dict[type, list[type]] = field(default_factory=dict)  # if the code asks for any


class Snapshot:
    """All that some tasks reach by name, at one moment."""

    def __init__(self, number: int, bare: Script, bundles: list[tuple[list[Entry], Pickle]], keeps: object) -> None:
        self.number, self._bare = number, bare
        self._bundles = [([entry.binding for entry in entries], pickled.data) for entries, pickled in bundles]
        self._keeps = keeps, [pickled.keeps for _, pickled in bundles]
        self.globals_by_id: dict[int, tuple[int, str]] = {}  # of the objects that are equal only to themselves
        self.pickled: bytes | None = None  # if it is small
        if all(isinstance(pickled, bytes) for _, pickled in self._bundles):
            self.pickled = pickle.dumps(self.script(lambda data: cast(bytes, data)), pickle.HIGHEST_PROTOCOL)

    @property
    def parts(self) -> list[Part]:
        return [part for _, pickled in self._bundles for part in parts_of(pickled)]

    def script(self, for_a_node: Callable[[StoredPickle], TaskPickle]) -> Script:
        return self._bare._replace(bundles=[(bindings, for_a_node(pickled)) for bindings, pickled in self._bundles])


class _Cached(NamedTuple):
    snapshot: Snapshot
    probes: list[Probe]
    mutable: list[Entry]


class ScriptWatcher:
    """One thread at a time may use it."""

    def __init__(self, pickling: Pickling) -> None:
        self._pickling = pickling
        self._entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._cache: dict[frozenset[Hashable], _Cached] = {}
        self._joint: dict[tuple[tuple[Entry, int], ...], Pickle | None] = {}
        self._resets, self._names = Resets(), set[str]()  # of the globals that tasks could keep something in
        self._numbers = itertools.count(1)
        self._clock = self._surroundings_changed = 0
        self._surroundings: Surroundings | None = None

    def _tick(self) -> int:
        self._clock += 1
        self._cache.clear()
        return self._clock

    def snapshot(self, reach: frozenset[Hashable], surroundings: Surroundings, seen: set[Entry]) -> Snapshot:
        """`seen` has what this `submit` or `map` has read already, which is not read again."""
        if surroundings is not self._surroundings:
            self._surroundings_changed = self._tick() if self._surroundings else 0
            self._surroundings = surroundings
        if (cached := self._cache.get(reach)) and code.still_hold(cached.probes):
            for entry in cached.mutable:
                self._refresh(entry, seen)
            if reach in self._cache:
                return cached.snapshot
        found = self._follow(reach, seen)
        if new_names := {entry.name for entry in found.entries if entry.is_state()} - self._names:
            self._names |= new_names
            self._resets.look(sys._getframe(), new_names)  # nothing has been kept in these yet
        cached = self._take(found, surroundings)
        if len(self._cache) >= MOST_SNAPSHOTS:
            self._cache.clear()
        self._cache[reach] = cached
        return cached.snapshot

    def note_resets(self) -> None:
        """Call this before each `submit` or `map`, in its thread."""
        if not (names := self._resets.look(sys._getframe(3), self._names)):
            return
        version = self._tick()
        for entry in list(self._entries):
            if entry.name in names:
                entry.version = version

    def forget(self) -> None:
        """Let go of large copies, and of the objects that the driver no longer has under their names."""
        self._cache.clear()
        self._joint.clear()
        for entry in list(self._entries):
            if entry.name and entry.reading and not code.still_hold(entry.reading.probes):
                entry.reading = entry.pickle = None
            elif entry.pickle and not isinstance(entry.pickle.data, bytes):
                entry.pickle = None

    def _read(self, entry: Entry) -> _Reading:
        if entry.name:
            return _read_global(entry.namespace, entry.name)
        return (_read_imported if entry.namespace.kind == IMPORTED else _read_class)(entry.namespace, self._pickling)

    def _refresh(self, entry: Entry, seen: set[Entry]) -> None:
        """Pickle it again if it may have changed, and note it if it has."""
        if entry in seen and entry.pickle:
            return
        seen.add(entry)
        old = entry.reading
        same = old if old and code.still_hold(old.probes) else None
        if same and (not same.mutable if entry.pickle else not (entry.is_whole or _parts_of(entry, same))):
            return
        try:
            if same and entry.pickle and entry.quick_digest and self._quick_digest(entry) == entry.quick_digest:
                return
            new = entry.reading = same or self._read(entry)
            entry.pickle, entry.is_whole = self._pickling.dump([(new.methods, new.values)], carries=True), True
            # A global gets one once it has been found as it was, and so is likely to be again.
            is_steady = not entry.name or digest_of(entry.pickle.data) == entry.digest
            entry.quick_digest = self._quick_digest(entry) if is_steady and new.mutable else None
        except Exception as why:
            entry.pickle = entry.quick_digest = None
            if entry.namespace.kind != IMPORTED:
                entry.reading = None
                what = f"the global {entry.name!r}" if entry.name else f"the class {entry.namespace.value.__name__}"
                raise UnpicklableGlobalError(what) from why
            # It is or holds something like a connection, of which the worker's module has its own.
            entry.pickle, entry.is_whole = self._pickle_parts(entry), False
        digest = digest_of(entry.pickle.data) if entry.pickle else ()
        is_rebound = not old or not entry.reading or _are_rebound(old.values, entry.reading.values)
        if entry.digest is not None and (is_rebound or digest != entry.digest):
            entry.changed = entry.version = self._tick()
        entry.digest = digest

    def _pickle_parts(self, entry: Entry) -> Pickle | None:
        """Those of its items or attributes that have a pickle, to be set in the worker's own object."""
        if not entry.reading or not (parts := _parts_of(entry, entry.reading)):
            return None
        sent, left = {}, {}
        for name, value in list(parts.items()):
            try:
                self._pickling.dump(value)
                sent[name] = value
            except Exception:
                left[name] = type(value).__name__
        update = Call(update_own, entry.namespace.token, entry.name, sent, left)
        payload = (None, {entry.name: update}) if entry.name else (update, {})
        return self._pickling.dump([payload], carries=True)

    def _quick_digest(self, entry: Entry) -> Hashable:
        """Of a class's attributes that can change, or of a large table of plain data. None for anything else."""
        assert entry.reading and entry.pickle
        if not entry.name:
            return digest_of(self._pickling.dump(entry.reading.mutable, carries=True).data)
        size = stream_bytes(entry.pickle.data)
        return self._pickling.store.digest_of_plain(entry.reading.values, 4 * size) if size > TABLE_BYTES else None

    def _follow(self, reach: Iterable[Hashable], seen: set[Entry]) -> _Found:
        """All that `reach` leads to, read as it is now."""
        found, waiting = _Found(), list(reach)
        visited: set[Hashable] = set()
        names: set[str] = set()

        def add(namespace: Namespace, name: str) -> None:
            if not (entry := namespace.entries.get(name)):
                self._entries.add(entry := namespace.entries.setdefault(name, Entry(namespace, name)))
            if entry not in found.entries:
                found.entries[entry] = None
                self._refresh(entry, seen)
                waiting.extend(item for each in (entry.pickle, entry.reading) if each for item in each.reach)

        def visit(item: Hashable) -> None:
            visited.add(item)
            if isinstance(item, Uses):
                names.update(item.names.every)
                waiting.extend((item.namespace, *_own_imports(item)))
                for name in item.names.globals:
                    if item.namespace.kind == SCOPE or not name.startswith("__"):
                        add(item.namespace, name)
            elif isinstance(item, Namespace):
                found.namespaces.add(item)
                waiting.extend(item.made.reach)
                if item.kind != SCOPE and not isinstance(item.value, ModuleType):
                    add(item, "")
            elif isinstance(item, ModuleType):
                found.modules.add(item)
                waiting.extend([self._pickling.imported(item)] if code.is_own(item) else ())

        while waiting:
            while waiting:
                if (item := waiting.pop()) not in visited:
                    visit(item)
            # Code that has a module and names one of its attributes may use that attribute.
            for module in found.modules:
                is_own = code.is_own(module)
                reads_any = is_own and not names.isdisjoint(("getattr", "vars", "__dict__"))
                settings = [name for name, value in vars(module).items() if is_constant(value)] if reads_any else []
                for name in (*(names & vars(module).keys()), *settings):
                    if inner := sys.modules.get(f"{module.__name__}.{name}"):
                        found.submodules.add(f"{module.__name__}.{name}")
                        waiting += [] if inner in visited else [inner]
                    if is_own and not name.startswith("__"):
                        add(self._pickling.imported(module), name)
            for namespace in list(found.namespaces) if "__subclasses__" in names else ():
                if isinstance(namespace.value, type):
                    found.subclasses[namespace.value] = type.__subclasses__(namespace.value)
                    waiting += self._pickling.dump(found.subclasses[namespace.value]).reach - visited
        return found

    def _take(self, found: _Found, surroundings: Surroundings) -> _Cached:
        version = max([self._surroundings_changed, *(entry.version for entry in found.entries)])
        probes: list[Probe] = []
        constant, mutable = list[Entry](), list[Entry]()
        for entry in found.entries:
            probes += entry.reading.probes if entry.reading else ()
            if entry.version != version and entry.is_state():
                entry.version = version
                self._cache.clear()
            if entry.pickle and entry.reading:
                (mutable if entry.reading.mutable else constant).append(entry)
        mutable.sort(key=lambda entry: bool(entry.name))  # classes first
        code.probe_length(sys.modules, probes)  # the code may name a module that the driver imports later
        for base, subclasses in found.subclasses.items():
            probes.append((functools.partial(_has_subclasses, base), subclasses, True))
        for module in filter(code.is_own, found.modules):
            code.probe_length(vars(module), probes)
        whole = [entry for entry in mutable if entry.is_whole]
        joint = self._pickle_together(whole) if len(whole) > 1 else None
        apart = constant + [entry for entry in mutable if not (joint and entry.is_whole)]
        bundles = [([entry], entry.pickle) for entry in apart if entry.pickle] + ([(whole, joint)] if joint else [])
        # Loading an instance may call code that uses other globals, so those come first.
        early = [bundle for bundle in bundles if not _may_run_code(*bundle)]
        bundles = early + [bundle for bundle in bundles if _may_run_code(*bundle)]
        namespaces = {
            each.token: (each.kind, cast(bytes, each.made.data))
            for each in sorted(found.namespaces, key=lambda each: each.token)
        }
        bare = Script(surroundings, sorted(found.submodules), namespaces, [], len(early))
        snapshot = Snapshot(next(self._numbers), bare, bundles, keeps=found.namespaces)
        for entry in mutable:
            if entry.name and entry.reading and _is_known_by_identity(value := entry.reading.values[entry.name]):
                snapshot.globals_by_id[id(value)] = entry.binding[:2]
        return _Cached(snapshot, probes, mutable)

    def _pickle_together(self, entries: list[Entry]) -> Pickle | None:
        """One pickle of them all, if they have an object in common."""
        if (key := tuple((entry, entry.changed) for entry in entries)) not in self._joint:
            readings = [entry.reading for entry in entries if entry.reading]
            values = [value for reading in readings for value in reading.mutable.values()]
            viewed = viewed_among(values)
            payloads = [(reading.methods, reading.values) for reading in readings]
            current = [old for old in self._joint if all(entry.changed == changed for entry, changed in old)]
            self._joint = {old: self._joint[old] for old in current[-MOST_SNAPSHOTS:]}
            self._joint[key] = self._pickling.dump(payloads, True, viewed) if viewed or shared_objects(values) else None
        return self._joint[key]
