"""Pickling what is submitted, in the caller's thread and before it goes on."""

from __future__ import annotations

import functools
import itertools
import logging
import pickle
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from slurmkit.pool.driver import code
from slurmkit.pool.driver.entries import Entry, UnpicklableGlobalError
from slurmkit.pool.driver.futures import Receiver
from slurmkit.pool.driver.inherited import Inheritance
from slurmkit.pool.driver.loans import ANY_ARGUMENTS, Given
from slurmkit.pool.driver.pickler import NO_REACH, NotingPickler, Pickle, Pickling, TaskPickler
from slurmkit.pool.driver.script import ScriptWatcher, Snapshot
from slurmkit.pool.driver.store import PART_BYTES, Store, parts_of
from slurmkit.pool.driver.surroundings import DriverSurroundings
from slurmkit.pool.driver.task import Initializer, Task, TaskKind, Work
from slurmkit.pool.errors import TransferError
from slurmkit.pool.wire.functions import ABSENT
from slurmkit.pool.wire.messages import SUBMIT
from slurmkit.pool.wire.pickler import TOO_DEEP
from slurmkit.pool.wire.values import ATOMIC
from slurmkit.pool.worker.file_watch import unwatched

MOST_FUNCTIONS = 64
REREADING_SECONDS = 10.0  # after which the user is told how to save that time
REREADING_BYTES = 1 << 18
_NUMBERS = ATOMIC - {str, bytes}

logger = logging.getLogger("slurmkit")


def kind_of(function: object) -> TaskKind:
    """The same for calls that run the same code, however often a lambda, partial or bound method is made anew."""
    function = unwatched(function)
    while isinstance(function, (functools.partial, MethodType)):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if isinstance(function, FunctionType):
        return TaskKind(id(function.__code__), function.__qualname__)
    is_built_in = isinstance(function, BuiltinFunctionType) and isinstance(function.__self__, ModuleType)
    named: Any = function if is_built_in or isinstance(function, type) else type(function)
    return TaskKind(id(named), named.__qualname__)


def unpicklable(why: BaseException, what: str = "the task") -> TransferError:
    if isinstance(why, UnpicklableGlobalError) and why.__cause__:
        what, why = f"{why}, which {what} uses,", why.__cause__
    cause = str(why).rstrip(".") or repr(why)
    if isinstance(why, RecursionError):
        cause = TOO_DEEP
    elif isinstance(why, (OverflowError, MemoryError)):
        cause += ". Pass a file's name instead"
    elif ". " not in cause or not isinstance(why, pickle.PicklingError):  # ours say what to do
        cause += ". Make any open file, lock or connection inside the task, not in an argument or a global"
    error = TransferError(f"{what} cannot be pickled: {cause}")
    error.__cause__ = why
    return error


class _Function(NamedTuple):
    """One that holds nothing that can change, with its pickle."""

    function: object
    pickle: Pickle
    probes: list[code.Probe]
    kind: TaskKind


class Submitter:
    """Any thread may use it."""

    def __init__(self, store: Store, inheritance: Inheritance, workers_own: Callable[[], set[str]]) -> None:
        self.store, self.lock, self.numbers = store, threading.RLock(), itertools.count(1)
        self.pickling = Pickling(store, inheritance)
        self.watcher, self.surroundings = ScriptWatcher(self.pickling), DriverSurroundings(workers_own)
        self.warned: set[str] = set()  # for `ChangeWatch`
        self._functions: dict[int, _Function] = {}
        self._last_work: Work | None = None
        self._rereading_seconds = 0.0
        # The objects in an initializer's globals that equal only themselves.
        self._initial_keys: dict[int, object] = {}
        self._initial_reach = NO_REACH

    def forget(self) -> None:
        """Let go of the driver's objects and of their copies, once the pool is idle."""
        if self.lock.acquire(blocking=False):
            try:
                self._functions.clear()
                self._last_work = None
                self.watcher.forget()
            finally:
                self.lock.release()

    def close(self) -> None:
        self.forget()
        self.pickling.inheritance.close()

    def constant(self, function: Any) -> _Function | None:
        if (known := self._functions.get(id(function))) and code.still_hold(known.probes):
            return known
        compared = self.pickling.compared
        probes: list[code.Probe] = [(functools.partial(getattr, compared), "version", compared.version)]
        if not code.cannot_change(function, probes):
            return None
        if hasattr(function, "__qualname__") and (module := sys.modules.get(getattr(function, "__module__", ""))):
            name = function.__qualname__.partition(".")[0]  # its pickle depends on whether that is its name
            probes.append((vars(module).get, name, vars(module).get(name, ABSENT)))
        if len(self._functions) >= MOST_FUNCTIONS:
            self._functions.clear()
        known = _Function(function, self.pickling.dump(function, carries=True), probes, kind_of(function))
        self._functions[id(function)] = known
        return known

    def pickle_call(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        opens_files: bool = False,
        lends_to: Given | None = None,
    ) -> tuple[Pickle, Snapshot]:
        """A function that can change is in the same pickle, since an object may be among its own method's arguments."""
        with_function = not isinstance(function, _Function)

        def dump(pickler: TaskPickler) -> None:
            pickler.opens_files = opens_files
            if with_function:
                pickler.dump_function(function)
            pickler.borrow_containers()
            pickler.dump((args, kwargs))

        whole = (function, args, kwargs) if with_function else (args, kwargs)
        reach = NO_REACH if with_function else function.pickle.reach
        return self.pickle_with_script(dump, whole, reach, set(), lends_to)

    def reach_for(self, given: Given) -> frozenset[Hashable]:
        """Return the initializer's reach if an argument is in one of its globals, as it may have indexed those."""
        return self._initial_reach if given.has_any(self._initial_keys) else NO_REACH

    def pickle_with_script(
        self,
        dump: Callable[[NotingPickler], None],
        whole: object,
        reach: frozenset[Hashable],
        seen: set[Entry],
        lends_to: Given | None,
    ) -> tuple[Pickle, Snapshot]:
        """Pickle a value, and take a snapshot of what it uses.

        `whole` holds all that `dump` pickles. The snapshot `lends_to` some later arguments too.
        """
        compared, pickler = self.pickling.compared.version, NotingPickler.run(self.pickling, dump, whole)
        pickled = pickler.finish()
        reach, given, surroundings = reach | pickled.reach, Given(_values_of_call(whole)), self.surroundings.read()
        reach |= self.reach_for(given)
        if lends_to:
            self.watcher.snapshot(reach, surroundings, seen, lends_to)
        script = self.watcher.snapshot(reach, surroundings, seen, given)
        pickler.lenders = lenders = self.watcher.lenders(reach)
        links = pickler.links_within(whole)
        borrows = lenders.places and not lenders.places.keys().isdisjoint(map(id, pickler.met))
        if links or borrows or given.has_any(lenders.containers) or compared is not self.pickling.compared.version:

            def dump_linked(pickler: NotingPickler) -> None:
                pickler.lenders, pickler.links = lenders, links
                dump(pickler)

            pickled = NotingPickler.run(self.pickling, dump_linked, whole).finish()
        return pickled._replace(reach=reach), script

    def initializer(self, function: Callable[..., object], args: Iterable[Any]) -> Initializer:
        with self.lock:
            try:
                self.watcher.note_resets()
                self.watcher.note_initializer(unwatched(function))
                # What it keeps in a global is never loaded again, so all that tasks may borrow is offered now.
                pickled, script = self.pickle_call(function, tuple(args), {}, lends_to=ANY_ARGUMENTS)
            except Exception as why:
                raise unpicklable(why, "initializer or initargs") from why
            lent = itertools.chain(*self.watcher.lenders(pickled.reach).lendable.values())
            self._initial_keys = {id(each): each for each in lent if each.__class__.__eq__ is object.__eq__}
            self._initial_reach = pickled.reach
            for part in (*parts_of(pickled.data), *script.parts):
                self.store.copy_of(part)  # a worker may come at any time
            return Initializer(next(self.numbers), script, pickled.data, pickled.keeps)

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        receiver: Receiver,
        initializer: Initializer | None = None,
        opens_files: bool = False,
    ) -> Task:
        """Raises TransferError."""
        with self.lock:
            began, reread_bytes = time.perf_counter(), self.store.reread_bytes
            try:
                self.watcher.note_resets()
                constant, compared = self.constant(function), self.pickling.compared
                version, is_plain = compared.version, not kwargs and _are_small(args)
                is_plain &= not compared or compared.keys().isdisjoint(map(id, args))
                if constant and is_plain:
                    pickled = Pickle(pickle.dumps((args, kwargs), pickle.HIGHEST_PROTOCOL), NO_REACH, ())
                    script = self.watcher.snapshot(constant.pickle.reach, self.surroundings.read(), set())
                if not (constant and is_plain) or version is not compared.version:  # the snapshot may have found more
                    pickled, script = self.pickle_call(constant or function, args, kwargs, opens_files)
                    constant = self.constant(function) if constant and compared else constant
                    self.pickling.generators.note_arguments([(args, kwargs)], pickled.keeps)
            except Exception as why:
                raise unpicklable(why) from why
            work = script, initializer, constant.pickle.data if constant else b"", 0 if constant else 1, SUBMIT
            if self._last_work is None or work != self._last_work:  # each new object hastens a garbage collection
                self._last_work = Work(*work)
            kind = constant.kind if constant else kind_of(function)
            task = Task(next(self.numbers), 1, kind, self._last_work, b"", receiver)
            set_arguments(task, pickled, constant)
            if self.store.reread_bytes != reread_bytes:
                self.note_rereading(began, reread_bytes)
            return task

    def note_rereading(self, began: float, reread_bytes: int) -> None:
        before, size = self._rereading_seconds, self.store.reread_bytes - reread_bytes
        self._rereading_seconds += time.perf_counter() - began if size > REREADING_BYTES else 0.0
        if before < REREADING_SECONDS <= self._rereading_seconds:
            logger.warning(
                f"{REREADING_SECONDS:g} s have gone on reading the same large argument or global for one task after "
                "another, in case it has changed. It is read only once in a map over a list, and once for each batch "
                "if joblib is given a list"
            )


def _values_of_call(whole: Any) -> list[Any]:
    """Take a call out of the tuples and the dictionary that hold it, which no global has."""
    if type(whole) is not tuple:
        return [whole]
    *function, args, kwargs = whole
    return [*function, *args, *kwargs.values()]


def _are_small(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) not in _NUMBERS and not (type(value) in (str, bytes) and len(value) < PART_BYTES // 16):
            return False
        if value != value:
            return False
    return True


def set_arguments(task: Task, pickled: Pickle, keeps: object) -> None:
    task.arguments, task.keeps = pickled.data, (pickled.keeps, keeps) if pickled.keeps else keeps
    if isinstance(pickled.data, bytes):
        task.size_bytes = len(pickled.data)
    else:
        task.parts = parts_of(pickled.data)
