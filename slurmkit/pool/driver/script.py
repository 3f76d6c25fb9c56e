"""Following the globals and classes that tasks reach, so that each task gets them as they are when it is submitted.

A clock ticks whenever one of them is found rebound or changed. A task's version is the latest tick among all that it
reaches, and a worker replaces what it holds of another version.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Container, Hashable
from typing import NamedTuple, cast

from slurmkit.pool.driver import code, registrations
from slurmkit.pool.driver.code import Probe
from slurmkit.pool.driver.compared import Constant
from slurmkit.pool.driver.entries import Entry
from slurmkit.pool.driver.library_writes import LibraryState
from slurmkit.pool.driver.loans import NO_ARGUMENTS, NO_LENDERS, Given, Lenders
from slurmkit.pool.driver.open_files import files_being_written
from slurmkit.pool.driver.per_process import Doubts, refuse_stored_ids
from slurmkit.pool.driver.pickler import Namespace, Pickle, Pickling
from slurmkit.pool.driver.reach import Reach
from slurmkit.pool.driver.resets import Resets
from slurmkit.pool.driver.store import Part, StoredPickle, parts_of, stream_bytes
from slurmkit.pool.wire.blocks import TaskPickle
from slurmkit.pool.wire.messages import CLASS, ENUM, IMPORTED, PackedScript, Surroundings
from slurmkit.pool.wire.values import has_identity, shared_objects
from slurmkit.pool.wire.views import arrays_within, links_among

MOST_SNAPSHOTS = 64


def _has_subclasses(base: type, subclasses: list[type], _absent: object) -> bool:
    return type.__subclasses__(base) == subclasses


def _may_run_code(entries: list[Entry], pickled: Pickle) -> bool:
    """Whether loading it may call a method of one of the script's classes."""
    kinds = {item.kind for item in pickled.reach if isinstance(item, Namespace)}
    has_instances = any(entry.reading and entry.reading.mutable for entry in entries)
    return entries[0].namespace.kind in (CLASS, ENUM) or ENUM in kinds or (CLASS in kinds and has_instances)


def _lenders_among(entries: list[Entry]) -> Lenders:
    lendable = {entry.binding[:2]: entry.lendable for entry in entries if entry.lendable}
    by_name = {
        entry.binding[:2]: entry.reading.values[entry.name]
        for entry in entries
        if entry.name and entry.reading and not entry.is_whole and entry.namespace.kind == IMPORTED
    }
    by_name = {key: value for key, value in by_name.items() if has_identity(type(value))}
    return Lenders(lendable, by_name) if lendable or by_name else NO_LENDERS


class Snapshot:
    """All that some tasks reach by name, at one moment."""

    def __init__(
        self, number: int, bare: PackedScript, bundles: list[tuple[list[Entry], Pickle]], keeps: object
    ) -> None:
        self.number, self._bare = number, bare
        self._bundles = [([entry.binding for entry in entries], pickled.data) for entries, pickled in bundles]
        self._keeps = keeps, [pickled.keeps for _, pickled in bundles]
        self.stream_bytes = sum(stream_bytes(pickled) for _, pickled in self._bundles)
        self.pickled: bytes | None = None  # if it is small
        if all(isinstance(pickled, bytes) for _, pickled in self._bundles):
            self.pickled = pickle.dumps(self.script(lambda data: cast(bytes, data)), pickle.HIGHEST_PROTOCOL)

    @property
    def parts(self) -> list[Part]:
        return [part for _, pickled in self._bundles for part in parts_of(pickled)]

    @property
    def changes(self) -> dict[tuple[int, str], int]:
        """Return when the driver last changed each global, by its namespace and name."""
        return {binding[:2]: binding.changed for bindings, _ in self._bundles for binding in bindings}

    def script(self, for_a_node: Callable[[StoredPickle], TaskPickle]) -> PackedScript:
        return self._bare._replace(bundles=[(bindings, for_a_node(pickled)) for bindings, pickled in self._bundles])


class _Cached(NamedTuple):
    snapshot: Snapshot
    probes: list[Probe]
    mutable: list[Entry]
    found: Reach
    lenders: Lenders  # not in the snapshot, where waiting tasks would keep the driver's objects alive


class ScriptWatcher:
    """One thread at a time may use it."""

    def __init__(self, pickling: Pickling) -> None:
        self._pickling = pickling
        self._entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._cache: dict[frozenset[Hashable], _Cached] = {}
        self._joint: dict[tuple[tuple[Entry, int, int], ...], Pickle | None] = {}
        self._resets, self._names = Resets(), set[str]()  # of the globals that tasks could keep something in
        self._numbers, self._doubts = itertools.count(1), Doubts()
        self._left_to_initializers: set[LibraryState] = set()
        self._clock = self._surroundings_changed = 0
        self._surroundings: Surroundings | None = None
        self._open_files: list[str] = []
        self._imports: object = None  # the modules and their reloads, when those files were listed

    def _tick(self) -> int:
        self._clock += 1
        self._cache.clear()
        return self._clock

    def snapshot(
        self, reach: frozenset[Hashable], surroundings: Surroundings, seen: set[Entry], given: Given = NO_ARGUMENTS
    ) -> Snapshot:
        """Take a snapshot of all that `reach` leads to, from which the arguments `given` can borrow.

        `seen` has what this `submit` or `map` has read already, which is not read again.
        """
        cached = self._current(reach, surroundings, seen)
        if "id" in cached.found.sure_names.globals:
            refuse_stored_ids(given.known, cached.found.sure_names)
        for entry in cached.mutable if given is not NO_ARGUMENTS else ():
            if entry.offer_containers(given, self._pickling):
                entry.restored = self._tick()
        return (cached if reach in self._cache else self._current(reach, surroundings, seen)).snapshot

    def _current(self, reach: frozenset[Hashable], surroundings: Surroundings, seen: set[Entry]) -> _Cached:
        if surroundings is not self._surroundings:
            self._surroundings_changed = self._tick() if self._surroundings else 0
            self._surroundings = surroundings
            self._resets.known.clear()
        if (cached := self._cache.get(reach)) and code.still_hold(cached.probes):
            for entry in cached.mutable:
                self._refresh(seen, entry, entry in cached.found.guesses)
            if reach in self._cache:
                return cached
        read, resets = functools.partial(self._refresh, seen), self._resets
        found = Reach(reach, self._pickling, read, resets.in_queries, resets.in_libraries, resets.written)
        self._entries.update(found.entries)
        if compared := self._pickling.compared.new_among(found.compared()):
            self._keep_identity_of(compared, seen)
            return self._current(reach, surroundings, seen)
        self._resets.note_tasks(uses.names for uses in found.uses)
        self._doubts.look(found, self._resets.has_seeded)
        if new_names := {entry.written_name for entry in found.entries if entry.is_state()} - self._names:
            self._names |= new_names
            self.note_resets(ignored=new_names)  # nothing has been kept in these yet
        cached = self._take(found, surroundings)
        if len(self._cache) >= MOST_SNAPSHOTS:
            self._cache.clear()
        self._cache[reach] = cached
        return cached

    def _keep_identity_of(self, constants: list[Constant], seen: set[Entry]) -> None:
        """Pickle all the globals again. That is no change of the driver's, which would undo an initializer's work."""
        for entry in (entries := list(self._entries)):
            self._refresh(seen, entry, is_a_guess=True)
        self._pickling.compared.add(constants)
        for entry in entries:
            entry.pickle = None
            if entry.refresh(self._pickling, is_a_guess=True):
                entry.restored = self._tick()
        self._cache.clear()
        self._joint.clear()

    def note_initializer(self, function: object) -> None:
        """Leave to an initializer what it sets in libraries. Were that sent as well, a change could be made twice."""
        for state in self._resets.changed_by(function):
            self._doubts.told.add(state)
            if isinstance(state, LibraryState) and not state.is_in_place:
                self._left_to_initializers.add(state)

    def reached(self, reach: frozenset[Hashable], surroundings: Surroundings) -> tuple[Snapshot, Reach]:
        """Take a snapshot, which is the same object for as long as nothing changes, and say what is in it."""
        cached = self._current(reach, surroundings, set())
        return cached.snapshot, cached.found

    def lenders(self, reach: frozenset[Hashable]) -> Lenders:
        """Return the lenders of the snapshot that was just taken."""
        return self._cache[reach].lenders

    def note_resets(self, ignored: Container[str] = ()) -> None:
        """Call this before each `submit` or `map`, in its thread."""
        before = self._resets.count_standing
        effect = self._resets.look(sys._getframe(2), self._names)
        if self._resets.count_standing != before:
            self._cache.clear()
        if not effect:
            return
        if "seed" in effect.altered:
            self._pickling.generators.forget_seeds()
        for entry in [entry for entry in self._entries if entry.written_name not in ignored]:
            if entry.written_name in effect.cleared:
                entry.version = self._tick()
            elif entry.name in effect.assigned or (entry.written_name in effect.altered and entry.can_be_altered()):
                entry.restored = self._tick()

    def forget(self) -> None:
        """Let go of large copies, and of the objects that the driver no longer has under their names."""
        self._cache.clear()
        self._joint.clear()
        for entry in list(self._entries):
            entry.forget()

    def _refresh(self, seen: set[Entry], entry: Entry, is_a_guess: bool) -> None:
        if entry not in seen or not entry.pickle:
            seen.add(entry)
            try:
                if entry.refresh(self._pickling, is_a_guess):
                    entry.changed = entry.version = self._tick()
            except BaseException:  # such as Ctrl-C, after which it is no longer known what a worker has
                entry.reading = entry.pickle = None
                self._cache.clear()
                raise

    def _take(self, found: Reach, surroundings: Surroundings) -> _Cached:
        version = max([self._surroundings_changed, *(entry.version for entry in found.entries)])
        probes = [registrations.probe(), *found.probes]
        constant, mutable = list[Entry](), list[Entry]()
        left = {found.in_libraries[state] for state in self._left_to_initializers & found.in_libraries.keys()}
        left = {entry for entry in left if entry.name not in entry.namespace.in_place}
        for entry in found.entries:
            probes += entry.reading.probes if entry.reading else ()
            if entry.version != version and entry.is_state():
                entry.version = version
                self._cache.clear()
            if entry.pickle and entry.reading and (entry.changed or entry not in left):
                (mutable if entry.reading.mutable else constant).append(entry)
        mutable.sort(key=lambda entry: bool(entry.name))  # classes first
        code.probe_length(sys.modules, probes)  # the code may name a module that the driver imports later
        for base, subclasses in found.subclasses.items():
            probes.append((functools.partial(_has_subclasses, base), subclasses, True))
        for namespace in found.open_namespaces:
            code.probe_length(namespace.variables, probes)
        if "id" in found.sure_names.globals:
            refuse_stored_ids([entry.reading.values for entry in found.entries if entry.reading], found.sure_names)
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
        registered = registrations.between_imported(surroundings.reloads)
        modules = sorted(found.submodules | registrations.modules_among(found.names.imports, registered))
        if (imports := (len(sys.modules), surroundings.reloads)) != self._imports:
            self._imports, self._open_files = imports, files_being_written()
        files, has_own_modules = self._open_files, found.may_import_own_modules()
        bare = PackedScript(surroundings, modules, namespaces, [], len(early), registered, files, has_own_modules)
        snapshot = Snapshot(next(self._numbers), bare, bundles, keeps=found.namespaces)
        return _Cached(snapshot, probes, mutable, found, _lenders_among(mutable))

    def _pickle_together(self, entries: list[Entry]) -> Pickle | None:
        """Make one pickle of all the entries, if they have an object in common."""
        if (key := tuple((entry, entry.changed, entry.lendable_version) for entry in entries)) not in self._joint:
            readings = [entry.reading for entry in entries if entry.reading]
            values = [value for reading in readings for value in reading.mutable.values()]
            do_share = shared_objects(values) or ("numpy" in sys.modules and links_among(arrays_within(values, {})))
            payloads = [(reading.methods, reading.values) for reading in readings]
            lendable = [entry.lendable for entry in entries]
            current = [old for old in self._joint if all(entry.changed == changed for entry, changed, _ in old)]
            self._joint = {old: self._joint[old] for old in current[-MOST_SNAPSHOTS:]}
            self._joint[key] = (
                self._pickling.dump(payloads, carries=True, lends=lambda _: lendable) if do_share else None
            )
        return self._joint[key]
