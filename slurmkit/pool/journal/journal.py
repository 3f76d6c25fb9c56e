"""Finding a call's stored result, and storing a new one."""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from slurmkit.context import here
from slurmkit.escaping import printable
from slurmkit.pool.errors import JournalError
from slurmkit.pool.journal import files, reruns
from slurmkit.pool.journal.calls import Call
from slurmkit.pool.journal.reruns import Cause, Reruns
from slurmkit.pool.journal.results import ResultDumper
from slurmkit.pool.journal.segments import Record
from slurmkit.pool.journal.store import Store
from slurmkit.pool.journal.versions import Parts, Version, number_of
from slurmkit.pool.placements.ranks import rank_of
from slurmkit.pool.run.array_task import array_task
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.file_states import FileUse

SYNC_SECONDS = 2.0
LOADED_BYTES = 32 << 20  # of one map's results; the rest are loaded as they are taken
MOST_SUSPECTS = 8  # of the older versions that are searched to explain a rerun
_KEYS = 1 << 128
_in_use_by_this_process: defaultdict[Path, set[int]] = defaultdict(set)  # the versions in each journal

logger = logging.getLogger("slurmkit")


class Slot(NamedTuple):
    """Where the result of a call that must run is to go."""

    key: bytes
    version: Version
    serial: int = 0  # of this call among those that run, if no other was unfinished as it was made


class Unloaded(NamedTuple):
    """A stored result that has been checked, and left on disk."""

    place: int


class _History(NamedTuple):
    """What the journal has for one version."""

    version: Version  # with its turn
    counts: dict[bytes, int]  # of the equal calls that this run has made
    usable: list[tuple[int, tuple[str, ...]]]  # stored versions, each with its changes that are to be ignored
    suspects: list[tuple[int, tuple[str, ...]]]  # and with those that are not


def _subfolder() -> str:
    """Keep apart the tasks of an array and the ranks of a step, whose equal calls are different tasks."""
    task, rank = array_task(os.environ), rank_of(here())
    names = [f"task{task}" if task is not None else "", f"rank{rank.number}" if rank and rank.total > 1 else ""]
    return "-".join(filter(None, names))


def _changes(old: Parts, new: Parts) -> tuple[str, ...]:
    """Name the parts that differ. One that is new or gone goes with the edit that brought or dropped it."""
    return tuple(sorted({name for name, _ in old.items() ^ new.items()}))


class Journal:
    """Any thread may use it. `ignored` names the parts of a version, and the paths, whose changes do not count."""

    def __init__(self, path: Path, ignored: Collection[str]) -> None:
        self._store, self.ignored = Store(path, _subfolder()), frozenset(ignored)
        self.folder, self.reused, self._stored = self._store.folder, 0, 0
        self._started = self.ended = 0  # of the calls that run; whoever gets their outcomes counts the second
        self._lock, self._reruns, self._dump = threading.RLock(), Reruns(), ResultDumper()
        self._histories: dict[int, _History] = {}
        self._turns: Counter[str] = Counter()  # how many versions of each function it has met
        self._in_use: set[int] = set()  # the stored versions whose results it has wanted
        self._consumed: dict[int, list[tuple[str, Slot]]] = {}  # by the place of the task that deleted them
        self._timer: threading.Timer | None = None
        self._timer_lock = threading.RLock()
        self._index()
        weakref.finalize(self, _close_quietly, self._store, self._reruns)
        if any(segment.is_damaged for segment in self._store.segments):
            logger.warning(f"a part of the journal {printable(str(path))} is damaged, so the tasks there run again")

    def _index(self) -> None:
        self._stored_functions = {version.function for version in self._store.versions.values()}
        self._files = files.FileChecker(self._store, self.ignored, self._reruns.warn_once)
        self._unused: defaultdict[str, dict[int, Version]] = defaultdict(dict)  # by function, the latest last
        self._alike: defaultdict[int, list[Version]] = defaultdict(list)  # apart from what is ignored
        for version in self._store.versions.values():
            self._unused[version.function][version.number] = version
            if self.ignored:
                self._alike[self._without_ignored(version)].append(version)

    def _without_ignored(self, version: Version) -> int:
        return number_of(version.function, {name: it for name, it in version.parts.items() if name not in self.ignored})

    @property
    def done(self) -> int:
        """How many results this run has reused or stored."""
        return self.reused + self._stored

    def _start_history(self, version: Version) -> _History:
        if version.number in self._in_use:
            raise JournalError(
                f"ignore_changes={sorted(self.ignored)} gave the results of one {version.function} to another, as it "
                "covers all that tells them apart. Leave it out, or give each function a name of its own"
            )
        version = version._replace(turn=self._turns[version.function])
        self._turns[version.function] += 1
        alike = self._alike.get(self._without_ignored(version), []) if self.ignored else []
        others = [old for old in reversed(alike) if old.turn == version.turn and old.number not in self._histories]
        usable: list[tuple[int, tuple[str, ...]]] = [(version.number, ())]
        usable += [(old.number, _changes(old.parts, version.parts)) for old in others if old.number != version.number]
        for in_use in (self._in_use, _in_use_by_this_process[self.folder]):
            in_use.update(number for number, _ in usable)
        unused = self._unused[version.function]
        for number, _ in usable:
            unused.pop(number, None)
        # If it has results itself, it is one of several that a run makes, as in a loop that changes a global.
        latest = (
            () if self._store.places.get(version.number) else itertools.islice(reversed(unused.values()), MOST_SUSPECTS)
        )
        suspects = sorted(
            ((old.number, _changes(old.parts, version.parts)) for old in latest), key=lambda it: len(it[1])
        )
        history = self._histories[version.number] = _History(version, {}, usable, suspects)
        return history

    def find(self, call: Call, room_bytes: int = payload.LIMIT_BYTES) -> tuple[Any, int]:
        """Return the stored result and its size, or a `Slot`. One that takes more than `room_bytes` is `Unloaded`."""
        places = self._store.places
        with self._lock:
            version, counts, usable, suspects = self._histories.get(call.version.number) or self._start_history(
                call.version
            )
            key = (call.digest % _KEYS).to_bytes(16, "little")
            counts[key] = (earlier := counts.get(key, 0)) + 1
            if earlier:
                key = ((call.digest + earlier) % _KEYS).to_bytes(16, "little")
            for number, ignored in usable:
                if (place := places[number].pop(key, None)) is not None:
                    found = self._load(call, number, place, room_bytes)
                    if self._consumed or self._files.consumed:
                        self._note_consumed(Slot(key, version._replace(number=number)), place, bool(found))
                    if found and (ignored := (*ignored, *self._files.take_ignored())):
                        self._note(Cause(reruns.IGNORED, version.function), *ignored)
                    return found or (self._new_slot(key, version), 0)
            self._explain(key, version, suspects)
            return self._new_slot(key, version), 0

    def _new_slot(self, key: bytes, version: Version) -> Slot:
        self._started += 1
        return Slot(key, version, self._started if self._started == self.ended + 1 else 0)

    def _note_consumed(self, slot: Slot, place: int, is_reused: bool) -> None:
        """Note reused tasks whose outputs are gone, which is right only if the task that deleted each is reused."""
        while self._files.consumed:
            path, deleter = self._files.consumed.pop()
            if is_reused:
                self._consumed.setdefault(deleter, []).append((path, slot))
        if is_reused:
            self._consumed.pop(place, None)

    def _forget_consumed(self) -> None:
        with self._lock:
            consumed, self._consumed = [each for several in self._consumed.values() for each in several], {}
        if consumed and not self._store.error:
            self._store.append([Record(key, version.number, b"", []) for _, (key, version, _) in consumed], {})
            logger.warning(
                f"{printable(consumed[0][0])} is missing, though the task that wrote it was reused, and the task that "
                f"deleted it was not. Run the script again, which will write such files anew: {len(consumed)}"
            )

    def _load(self, call: Call, number: int, place: int, room_bytes: int) -> tuple[Any, int] | None:
        function = call.version.function
        if not (record := self._store.read(place)):
            self._note(Cause(reruns.DAMAGED, function))
            return None
        if not record[1]:  # `_forget_consumed` stored it
            return None
        if self._store.with_files:
            given = files.given_to(call.paths, call.version.paths)
            if (path := self._files.first_change(number, place, record[0], given)) is not None:
                self._note(Cause(reruns.FILES, function), path)
                return None
        try:
            value = payload.load(record[1]) if len(record[1]) <= room_bytes else Unloaded(place)
        except Exception as why:
            self._note(Cause(reruns.UNLOADABLE, function, (repr(why),)))
            return None
        if call.version.may_draw and self._store.is_from_this_process(place):
            self._reruns.warn_once(
                "draws",
                f"{function} gets the results of an earlier pool in this process, with the same random numbers. If "
                "each pool is to draw its own, give each a journal of its own, or give the tasks the pool's number",
            )
        self.reused += 1
        return value, len(record[1])

    def load(self, result: Unloaded) -> Any:
        try:
            if record := self._store.read(result.place):
                return payload.load(record[1])
            why: object = "it has changed on disk"
        except Exception as error:
            why = repr(error)
        raise JournalError(f"a result in {printable(str(self.folder))} cannot be loaded: {why}. Name another journal")

    def _explain(self, key: bytes, version: Version, suspects: list[tuple[int, tuple[str, ...]]]) -> None:
        places = self._store.places
        for number, changes in suspects:
            if key in places[number] and number not in self._in_use:
                self._note(Cause(reruns.CHANGED, version.function, changes))
                return
        if version.function not in self._stored_functions:
            self._explain_new_function(key, version.function)
        elif places[version.number]:
            self._reruns.note_new(version.function, places[version.number].__len__)
            self._wind_timer()

    def _explain_new_function(self, key: bytes, function: str) -> None:
        for old in itertools.islice(reversed(self._store.versions.values()), MOST_SUSPECTS):
            if old.function not in self._turns and key in self._store.places[old.number]:
                self._note(Cause(reruns.RENAMED, function, (old.function,)))
                return

    def _note(self, cause: Cause, *names: str) -> None:
        self._reruns.note(cause, names)
        self._wind_timer()

    def store(self, results: Iterable[tuple[Slot, Any, Collection[FileUse]]]) -> None:
        """Store results before the user can change them. One thread at a time may call this. Raises JournalError."""
        records, versions = [], {}
        for (key, version, serial), value, uses in results:
            used = self._files.encode(uses, version, serial == self._started) if uses else b""
            try:
                records.append(Record(key, version.number, used, self._dump(value)))
            except pickle.PicklingError as why:
                self._reruns.warn_once("pickle", f"the journal cannot keep a result of {version.function}, as {why}")
            versions[version.number] = version
            for doubt in files.doubts_about(uses) if uses else ():
                self._reruns.warn_once(*doubt)
        if records:
            self._store.append(records, versions)
            self._stored += len(records)
            self._wind_timer()

    def _wind_timer(self) -> None:
        if not self._timer:
            with self._timer_lock:
                if not self._timer:
                    self._timer = threading.Timer(SYNC_SECONDS, self._on_timer, [self._reruns.noted])
                    self._timer.name, self._timer.daemon = "slurmkit-journal", True
                    with suppress(RuntimeError):  # Python is ending, and closes the journal then
                        self._timer.start()

    def _on_timer(self, noted: int) -> None:
        self._timer = None
        if self._reruns.noted == noted:
            self._reruns.tell()
        else:  # a loop is still submitting
            self._wind_timer()
        with suppress(JournalError):  # the next result or `submit` raises it
            self.sync()

    def tell_of_reruns(self) -> None:
        self._reruns.tell()

    def check(self) -> None:
        """Raises JournalError if a result could not be stored."""
        if self._store.error:
            raise self._store.error

    def sync(self) -> None:
        """Wait until every result that has been delivered is on disk."""
        self._store.sync()

    def close(self) -> None:
        if timer := self._timer:
            self._timer = None
            timer.cancel()
        self._reruns.tell()
        self._forget_consumed()
        self._store.close()

    def prune(self) -> int:
        """Drop the results of this pool's functions whose versions this process has not used. Returns how many."""
        with self._lock:
            old = {number for number, it in self._store.versions.items() if it.function in self._turns}
            dropped = self._store.prune((old - _in_use_by_this_process[self.folder]).__contains__)
            self._index()
            return dropped


def _close_quietly(store: Store, reruns: Reruns) -> None:
    """Close the journal of a pool that was never shut down."""
    reruns.tell()
    try:
        store.close()
    except JournalError as error:
        logger.warning(str(error))
