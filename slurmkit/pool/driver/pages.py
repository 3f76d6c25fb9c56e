"""Cutting a `map` into tasks. Each has a page of items, which are pickled together before `map` returns."""

from __future__ import annotations

import functools
import gc
import itertools
import pickle
import sys
import time
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, GeneratorType
from typing import Any

from slurmkit.pool.driver.changes import ChangeWatch
from slurmkit.pool.driver.code import steps_of
from slurmkit.pool.driver.entries import Entry
from slurmkit.pool.driver.futures import Receiver
from slurmkit.pool.driver.loans import NO_LENDERS, Given, Lenders, containers_within, lendable_within
from slurmkit.pool.driver.pickler import NO_REACH, NotingPickler, Pickle, TaskPickler
from slurmkit.pool.driver.statements import follow, paths_in
from slurmkit.pool.driver.store import Recorder
from slurmkit.pool.driver.submission import Submitter, kind_of, set_arguments, unpicklable
from slurmkit.pool.driver.task import Initializer, Task, Work
from slurmkit.pool.errors import TransferError
from slurmkit.pool.wire.messages import EACH, ITEM, LIST, STAR
from slurmkit.pool.wire.payload import PlainPickler
from slurmkit.pool.wire.stand_ins import needs_stand_ins
from slurmkit.pool.wire.values import ATOMIC, UNSHARED, is_constant, is_flat
from slurmkit.pool.wire.views import Links, arrays_within
from slurmkit.pool.worker.digests import digest_of
from slurmkit.pool.worker.loans import FUNCTION

PAGE_BYTES = 32 << 10
LARGE_BYTES = 8 * PAGE_BYTES  # such an item starts a page
PAGE_ITEMS = 512  # unless they are plain, or share a large object
MOST_ITEMS = 8192
GROWTH = 16
NOTED_ITEMS = 128
LONE_PAGES = 16  # that follow large items which were found to share nothing

_CALLING_ITERATORS = (map, filter, type(iter(int, 0)))
_CHANGED = (
    "%s changed while a map read its items, but the map's tasks all see it as it was before. "
    "Put what differs between tasks in their items, or use submit"
)


def _only_builds(generator: GeneratorType[Any, Any, Any], builder: object) -> bool:
    """Whether it is an expression with one loop, which calls at most `builder(function)(arguments)`."""
    if not (frame := generator.gi_frame) or frame.f_code.co_name != "<genexpr>":
        return False
    kinds, loaded = _outline_of(frame.f_code)
    variables = ChainMap(frame.f_locals, frame.f_globals)
    values = [follow(variables.get(name), attributes) for name, *attributes in loaded]
    builders = sum(value is builder for value in values) if builder else 0
    calls = sum(kind.startswith("CALL") for kind in kinds)
    # A lambda among its items would see the last value of the loop's variable, which is stored in a cell.
    stores_elsewhere = any(kind.startswith("STORE_") and kind != "STORE_FAST" for kind in kinds)
    is_simple = kinds.count("FOR_ITER") == 1 and calls == 2 * builders <= 2 and not stores_elsewhere
    return is_simple and runs_no_code(variables.get(".0"))


@functools.lru_cache(maxsize=256)
def _outline_of(code: CodeType) -> tuple[list[str], list[list[str]]]:
    """Return the names of the code's instructions, and those of each variable that it loads with its attributes."""
    steps = [step for step in steps_of(code) if "INTRINSIC" not in step.opname]
    return [step.opname for step in steps], [[step.argval for step in path] for path in paths_in(steps)]


def runs_no_code(iterable: Any, builder: object = None) -> bool:
    """Whether it can be read to its end first. A generator may change an object and then give it again.

    `builder` is a function such as joblib's `delayed`, whose calls only describe a call.
    """
    if not isinstance(iterable, Iterator):
        return type(iterable).__module__ in ("builtins", "collections", "numpy", "pandas")
    if isinstance(iterable, GeneratorType):
        return _only_builds(iterable, builder)
    if isinstance(iterable, (itertools.repeat, itertools.product, itertools.combinations, itertools.count)):
        return True
    inner = gc.get_referents(iterable)
    if isinstance(iterable, (zip, enumerate, itertools.islice)):
        inner += [part for each in inner if type(each) is tuple for part in each]
        return all(runs_no_code(each, builder) for each in inner if isinstance(each, Iterator))
    is_built_in = type(iterable).__module__ == "builtins" and not isinstance(iterable, _CALLING_ITERATORS)
    return is_built_in and all(map(runs_no_code, inner))


class UnpicklableItemError(Exception):
    """The next item of a map. Its cause says why."""

    def for_the_user(self) -> TransferError:
        return unpicklable(self.__cause__ or self)


class _LargeItemError(Exception):
    pass


class _SharingError(Exception):
    """An item was pickled apart from something with which it shares memory or an object."""


class Mapper:
    """The function and all that it reaches are read as this is made. Raises TransferError if they cannot be pickled."""

    def __init__(
        self,
        submitter: Submitter,
        function: Callable[..., Any],
        is_star: bool,
        chunksize: int | None,
        receiver: Receiver,
        given: Given,
        initializer: Initializer | None = None,
        opens_files: bool = False,
    ) -> None:
        self._given, self._borrows_containers, self._opens_files = given, False, opens_files
        self._submitter, self._chunksize, self.receiver = submitter, chunksize, receiver
        self._kind, self._step = kind_of(function), chunksize or 1
        self._seen: set[Entry] = set()
        self.length = self._known_length = self._noted = 0
        self._has_views = False  # then each item is searched for them before it is pickled
        self._is_deep = self._has_stand_ins = False  # once a page has needed that care, the later ones get it at once
        self._lenders, self._functions_lendable = NO_LENDERS, list[Any]()
        self._lenders_digest: int | None = None
        self.on_unpicklable: Callable[[int, TransferError], None] | None = None  # given the index, to go on past it
        self._watch: ChangeWatch | None = None
        self._next_check: int | None = None  # the item before which it is compared, if an iterator may change them
        self._plain_items, self._lone_pages = self._step * max(PAGE_ITEMS * 2 // self._step, 1), 0
        with submitter.lock:
            self._surroundings, reach = submitter.surroundings.read(), submitter.reach_for(given)
            try:
                submitter.watcher.note_resets()
                if constant := submitter.constant(function):
                    reach |= constant.pickle.reach
                    script = submitter.watcher.snapshot(reach, self._surroundings, self._seen, given)
                    # The snapshot may have found that it compares a constant, and then it has another pickle.
                    self._function = (submitter.constant(function) or constant).pickle._replace(reach=reach)
                else:
                    self._function, script = submitter.pickle_with_script(
                        functools.partial(self._dump_function, function), function, reach, self._seen, given
                    )
            except Exception as why:
                raise unpicklable(why) from why
            number = 0 if constant else next(submitter.numbers)
            self._borrow_from(submitter.watcher.lenders(self._function.reach))
        self._keeps = function if constant else None
        self._changeable = None if constant else function
        self._work = Work(script, initializer, self._function.data, number, STAR if is_star else ITEM)
        self._works = {NO_REACH: self._work}  # by what a page reaches

    def _dump_function(self, function: object, pickler: NotingPickler) -> None:
        pickler.dump_function(function)
        with_containers = self._given.has_containers() and self._given.has_any(containers_within(function))
        self._functions_lendable = lendable_within(function, pickler.lendable(with_containers))
        pickler.dump(self._functions_lendable)

    def _borrow_from(self, script: Lenders) -> None:
        own = {FUNCTION: self._functions_lendable} if self._functions_lendable else {}
        self._lenders = Lenders({**script.lendable, **own}, script.by_name)
        if self._next_check is not None:
            self._watch_lenders()

    def watched(self, items: Iterable[Any]) -> Iterator[Any]:
        """Start to watch all that the tasks use, which an iterator that runs code may change."""
        self._watch_lenders()
        self._watch = ChangeWatch(self._submitter, self._function.reach, self._changeable, _CHANGED)
        return _watching(items, self._watch)

    def _watch_lenders(self) -> None:
        """Watch the lenders while an iterator runs code, since a borrowed item would not show its changes."""
        self._lenders_digest, self._next_check = digest_of(self._lenders.lendable), 0

    def _check_lenders(self) -> None:
        """Check that no lender has changed. It takes as long as pickling them, so it is done ever more seldom."""
        if self._lenders.has_lent:
            self._next_check = self.length * GROWTH
            if digest_of(self._lenders.lendable) != self._lenders_digest:
                raise UnpicklableItemError from pickle.PicklingError(
                    "the map's items are part of its function or of a global, which has changed while they were read. "
                    "Have the iterator give copies, or use submit"
                )

    def tasks(self, items: Any, is_inert: bool) -> Iterator[Task]:
        """Cut the items into tasks. Inert ones are a sequence."""
        if isinstance(items, range) and len(items):
            self._known_length = len(items)
            yield self._task(Pickle(pickle.dumps(items), NO_REACH, []), len(items), LIST)
        elif is_inert:
            self._known_length = len(items)
            yield from self.pages(items)
        else:
            yield from self._pages_as_they_come(self.watched(items))
            self._check_lenders()

    def _note_generators(self, items: Sequence[Any], pickled: Pickle) -> None:
        """Look for a random generator that two items have, among the first that have any."""
        if pickled.keeps and self._noted < NOTED_ITEMS:
            some = [item for item in items[: NOTED_ITEMS - self._noted] if type(item) is not Pickle]
            self._noted += len(some)
            self._submitter.pickling.generators.note_arguments(some, pickled.keeps)

    def _pages_as_they_come(self, items: Iterator[Any]) -> Iterator[Task]:
        """An item that could change is pickled before the next is asked for."""
        ready: list[Any] = []
        wanted = self._step
        for item in items:
            is_safe = type(item) in ATOMIC or (sys.getrefcount(item) <= UNSHARED and is_flat(item))
            try:
                ready.append(item if is_safe or is_constant(item) else self._pickle_small(item))
                must_flush = len(ready) >= wanted
            except Exception:  # it is large or has new lenders, or its error is found again
                ready.append(item)
                must_flush = True
            if must_flush:
                began, reread_bytes = time.perf_counter(), self._submitter.store.reread_bytes
                yield from self.pages(ready)
                self._submitter.note_rereading(began, reread_bytes)
                ready, wanted = [], wanted * 2 if wanted < MOST_ITEMS else wanted
        yield from self.pages(ready)

    def _pickle_small(self, item: object, links: Links | None = None) -> Pickle:
        def dump(pickler: TaskPickler) -> None:
            pickler.recorder.most_bytes, pickler.lenders, pickler.links = PAGE_BYTES - 1, self._lenders, links or {}
            pickler.opens_files = self._opens_files
            if self._borrows_containers:
                pickler.borrow_containers()
            pickler.dump(item)

        with self._submitter.lock:
            self._look_for_containers([item])
            pickler = TaskPickler.run(self._submitter.pickling, dump, item)
            if not links and (links := pickler.links_within(item)):
                return self._pickle_small(item, links)
            self._work_for((pickled := pickler.finish(is_whole=True)).reach)
            self._note_generators([item], pickled)
            return pickled

    def _look_for_containers(self, items: Sequence[Any]) -> None:
        """Note whether any item has a container of a lender's. From then on, each is pickled in the slower way."""
        if not self._borrows_containers and self._given.has_any(containers := self._lenders.containers):
            self._borrows_containers = Given([item for item in items if type(item) is not Pickle]).has_any(containers)

    def pages(self, items: Sequence[Any]) -> Iterator[Task]:
        start = 0
        self._look_for_containers(items)
        while start < len(items):
            if self._next_check is not None and self.length >= self._next_check:
                self._check_lenders()
            try:
                with self._submitter.lock:
                    task = (not self._borrows_containers and self._plain_page(items, start)) or self._page(items, start)
            except Exception as why:
                if not self.on_unpicklable:
                    raise UnpicklableItemError from why
                self.on_unpicklable(self.length, unpicklable(why, "an item"))
                self.length, start = self.length + 1, start + 1
            else:
                start += task.length
                yield task

    def _plain_page(self, items: Sequence[Any], start: int) -> Task | None:
        """Pickle a page of plain items, or return None.

        Numbers, text and containers of them are pickled fastest as one list.
        """
        recorder, page = Recorder(), items[start : start + self._plain_items]
        recorder.most_bytes = LARGE_BYTES
        with suppress(Exception):
            PlainPickler(recorder).dump(page)
            if needs_stand_ins(recorder.writes, page, self._submitter.pickling.compared.traces):
                pickler = TaskPickler(self._submitter.pickling)
                pickler.take_care(is_deep=False, has_stand_ins=True)
                pickler.dump(page)
                recorder = pickler.recorder
            wanted = min(len(page) * min(PAGE_BYTES / recorder.size, GROWTH), MOST_ITEMS)
            self._plain_items = max(int(wanted) // self._step, 1) * self._step
            return self._task(Pickle(self._submitter.store.add(recorder), NO_REACH, []), len(page), LIST)
        self._plain_items = max(self._plain_items // self._step // GROWTH, 1) * self._step
        return None

    def _page(self, items: Sequence[Any], start: int) -> Task:
        """Pickle the items one by one, so that one which cannot be loaded does not take those before it along."""
        pickler, count = TaskPickler(self._submitter.pickling), 0
        pickler.lenders, pickler.opens_files = self._lenders, self._opens_files
        pickler.take_care(self._is_deep, self._has_stand_ins)
        if self._borrows_containers:
            pickler.borrow_containers()
        pickler.expect_many(type(items[start]))
        recorder, most_items, most_bytes = pickler.recorder, min(max(len(items) // 8, 32), PAGE_ITEMS), PAGE_BYTES
        dump, step, arrays = _linking(pickler) if self._has_views else pickler.dump, self._step, pickler.arrays
        fewest_arrays = 1 if self._lenders.lendable else 2  # that can overlap anything
        for item in map(items.__getitem__, range(start, min(start + max(MOST_ITEMS // step, 1) * step, len(items)))):
            size, buffers = recorder.size, len(recorder.buffers)
            try:
                dump(item)
                if len(arrays) >= fewest_arrays and not self._has_views and pickler.links_within(item):
                    self._has_views = True
                    raise _SharingError
                arrays.clear()
                if recorder.size - size > LARGE_BYTES and count and not count % step:
                    self._lone_pages = LONE_PAGES if count == step else 0
                    raise _LargeItemError
            except _SharingError:
                return self._page(items, start)
            except Exception as why:
                if not count and isinstance(why, RecursionError) and not self._is_deep:
                    self._is_deep = True
                    return self._page(items, start)
                if not count:
                    raise
                recorder.truncate(size, buffers)
                break
            count += 1
            if count == step:
                if recorder.size > LARGE_BYTES and self._lone_pages:
                    self._lone_pages -= 1
                    break
                # The items that follow may share what these have, which should then be pickled seldom.
                most_items = max(most_items, recorder.size // 32)
                most_bytes = recorder.size + min(max(recorder.size, PAGE_BYTES), 4 * LARGE_BYTES)
            if (count >= most_items or recorder.size > most_bytes) and not count % step:
                break
        unpickled = [item for item in items[start : start + count] if type(item) is not Pickle]
        traces = self._submitter.pickling.compared.traces
        if not self._has_stand_ins and needs_stand_ins(recorder.writes, unpickled, traces):
            self._has_stand_ins = True
            return self._page(items, start)
        return self._task_of_page(pickler, items, start, count)

    def _task_of_page(self, pickler: TaskPickler, items: Sequence[Any], start: int, count: int) -> Task:
        try:
            task = self._task(pickled := pickler.finish(), count, EACH)
        except _SharingError:
            return self._page(items, start)
        except Exception:  # some item's class reaches a global that cannot be pickled
            if count == 1:
                raise
            return self._page(items[start : start + count // 2], 0)
        self._note_generators(items[start : start + count], pickled)
        return task

    def _work_for(self, reach: frozenset[Hashable]) -> Work:
        """Raises _SharingError if the items' own classes or functions lead to further lenders, which are then known."""
        if not (work := self._works.get(reach)):
            watcher, whole = self._submitter.watcher, self._function.reach | reach
            compared = self._submitter.pickling.compared.version
            script = watcher.snapshot(whole, self._surroundings, self._seen, self._given)
            work = self._works[reach] = self._work._replace(script=script)
            if self._watch:
                self._watch.extend(whole, script)
            lenders, known = watcher.lenders(whole), self._lenders
            lend_others = any(known.lendable.get(key) is not objects for key, objects in lenders.lendable.items())
            if lend_others or lenders.by_name.keys() - known.by_name.keys():
                self._function, self._work, self._works = self._function._replace(reach=whole), work, {NO_REACH: work}
                self._borrow_from(lenders)
                self._borrows_containers |= self._given.has_any(lenders.containers)
                raise _SharingError
            if compared is not self._submitter.pickling.compared.version:
                raise _SharingError
        return work

    def _task(self, pickled: Pickle, length: int, layout: int) -> Task:
        work = self._work_for(pickled.reach)
        task = Task(next(self._submitter.numbers), length, self._kind, work, b"", self.receiver, layout, self.length)
        self.length += length
        task.map_length, task.chunksize = max(self._known_length, self.length), self._chunksize
        task.borrows = self._lenders.has_lent
        set_arguments(task, pickled, (self._keeps, self._function.keeps))
        return task


def _watching(items: Iterable[Any], watch: ChangeWatch) -> Iterator[Any]:
    """Look for changes between the items too, as the iterator may undo them before it ends."""
    held, now = list[Any](), time.perf_counter
    for _ in map(held.append, items):  # no variable has the item, as its references are counted
        if now() >= watch.due:
            watch.look()
        yield held.pop()
    watch.look()


def _linking(pickler: TaskPickler) -> Callable[[object], None]:
    """Return a `dump` for items whose arrays may overlap."""
    seen: dict[int, object] = {}
    wholes: dict[int, Any] = {}

    def dump(item: object) -> None:
        pickler.links = pickler.links_for(list(arrays_within(item, seen)), wholes)
        pickler.dump(item)

    return dump
