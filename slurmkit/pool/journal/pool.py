"""A pool that runs only the calls for which its journal has no result."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.pool.driver.pages import runs_no_code
from slurmkit.pool.driver.pool import Frozen, Pool
from slurmkit.pool.driver.task import Initializer, TaskKind
from slurmkit.pool.errors import TransferError
from slurmkit.pool.journal.calls import NO_INITIALIZER, Call, Calls, Identifier
from slurmkit.pool.journal.journal import LOADED_BYTES, Journal, Slot, Unloaded
from slurmkit.pool.journal.versions import Code, joined
from slurmkit.pool.options import Options
from slurmkit.pool.worker.file_watch import run_initializer, run_task

SMALL_BYTES = 64  # such a result takes no more memory than its place would
_RUNS = object()  # in place of a result that the journal lacks
_NO_KEYWORDS: dict[str, Any] = {}


class _Missing:
    """The calls of one `submit` or `map` that must run, in their order. It stores what `run_task` returns for them."""

    def __init__(self, journal: Journal, slots: Iterable[Slot] = ()) -> None:
        self._journal = journal
        self.slots: list[Any] = list(slots)

    def __call__(self, start: int, pairs: list[Any], errors: Collection[int]) -> list[Any]:
        slots = self.slots[start : start + len(pairs)]
        self.slots[start : start + len(slots)] = [None] * len(slots)
        self._journal.ended += len(slots)
        self._journal.store((slot, *pairs[at]) for at, slot in enumerate(slots) if at not in errors)
        return [pair and pair[0] for pair in pairs]


class _Refused(NamedTuple):
    """In place of the result of a call that cannot be known."""

    error: TransferError


def _finished(outcome: Any) -> Future[Any]:
    future: Future[Any] = Future()
    if type(outcome) is _Refused:
        future.set_exception(outcome.error)
    else:
        future.set_result(outcome)
    return future


class _Planned(NamedTuple):
    """Calls of joblib's."""

    frozen: Frozen  # those that must run
    outcomes: list[Any]
    slots: list[Slot]

    @property
    def error(self) -> TransferError | None:
        return self.frozen.error


def open_journal(path: object, ignore_changes: object) -> Journal:
    """Check `Executor`'s two arguments, and open the journal."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise BadValueError(f"journal={quoted(path)} must be the path of a folder, such as 'sweep.journal'")
    is_a_list = isinstance(ignore_changes, Iterable) and not isinstance(ignore_changes, (str, bytes))
    names: list[Any] = list(ignore_changes) if is_a_list else [None]  # type: ignore[call-overload]
    if not all(isinstance(name, (str, os.PathLike)) and name for name in names):
        raise BadValueError(f"ignore_changes={quoted(ignore_changes)} must be a list of names, such as ['train']")
    return Journal(Path(os.fsdecode(path)).expanduser(), list(map(os.fsdecode, names)))


def start_pool(where: str, options: Options, progress: bool, journal: Journal) -> tuple[Pool, JournaledPool]:
    watched = options.initializer and partial(run_initializer, options.initializer)
    pool = Pool(where, dataclasses.replace(options, initializer=watched), progress)
    try:
        return pool, JournaledPool(pool, options, journal)
    except BaseException:
        pool.abort()
        raise


class JournaledPool:
    """It has those methods of `Pool` that take work. Raises TransferError if the initializer cannot be known."""

    def __init__(self, pool: Pool, options: Options, journal: Journal) -> None:
        self._pool, self._journal, self.watch = pool, journal, pool.watch
        self._identifier = Identifier(pool.submitter, journal.ignored)
        initializer, initargs = options.initializer, tuple(options.initargs)
        self._initial = self._identifier.initializer(initializer, initargs) if initializer else NO_INITIALIZER
        self._of_joblib: dict[int, Code] = {}  # by the number of each of its initializers

    @property
    def max_workers(self) -> int:
        return self._pool.max_workers

    def on(self, view: Pool) -> JournaledPool:
        """Return one with the same journal, for a view of the same pool."""
        other = copy.copy(self)
        other._pool = view
        return other

    def _check_open(self) -> None:
        self._journal.check()
        self._pool.check_open()

    def submit(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        self._check_open()
        try:
            call = (calls := self._identifier.calls_of(function, self._initial)).identify(args, kwargs)
        except TransferError as error:
            return _finished(self._refused(error))
        found, _ = self._journal.find(call)
        if type(found) is not Slot:
            return _finished(found)
        return self._pool.submit(calls.task, (call.paths, *args), kwargs, keep=_Missing(self._journal, [found]))

    def _refused(self, error: TransferError) -> _Refused:
        self._pool.count_failure()
        return _Refused(error)

    def _plan(
        self, function: Callable[..., Any], items: Iterable[tuple[Any, ...]], missing: _Missing, goes_on: bool
    ) -> tuple[Iterator[tuple[Any, Call | None, tuple[Any, ...]]], str]:
        """Read the function now. Returns what `_look_up` yields, and the paths that the function has.

        `goes_on` is for a map that does not end at an error.
        """
        try:
            calls = Calls(self._identifier, function, self._initial, is_mapped=True)
        except TransferError as error:
            refusal = error
            return (
                (self._refused(refusal), None, args) for args in itertools.islice(items, None if goes_on else 1)
            ), ""
        return self._look_up(calls, items, missing, goes_on), calls.paths_in_the_code

    def _look_up(
        self, calls: Calls, items: Iterable[tuple[Any, ...]], missing: _Missing, goes_on: bool
    ) -> Iterator[tuple[Any, Call | None, tuple[Any, ...]]]:
        """Yield for each item its outcome or `_RUNS`, its call and its arguments."""
        identify, find, room = calls.identify, self._journal.find, LOADED_BYTES
        for args in items:
            try:
                call = identify(args, _NO_KEYWORDS)
            except TransferError as error:  # the map ends here, as it would if the item had raised
                yield self._refused(error), None, args
                if goes_on:
                    continue
                return
            found, size = find(call, max(room, SMALL_BYTES))
            room -= size
            if type(found) is Slot:
                missing.slots.append(found)
                found = _RUNS
            yield found, call, args

    def map(
        self,
        function: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        chunksize: int | None,
        deadline: float | None,
        returns_exceptions: bool = False,
    ) -> Iterator[Any]:
        self._check_open()
        outcomes: deque[Any] = deque()
        missing, is_inert = _Missing(self._journal), all(map(runs_no_code, iterables))
        plan, paths = self._plan(function, zip(*iterables), missing, returns_exceptions)

        def to_run() -> Iterator[tuple[Any, ...]]:
            for outcome, call, args in plan:
                outcomes.append(outcome)
                if call and outcome is _RUNS:
                    yield call.paths, *args

        items: Iterable[Any] = list(to_run()) if is_inert else to_run()
        task = partial(run_task, function, paths)
        terms = chunksize, deadline, returns_exceptions
        fresh = self._pool.map(task, [items], *terms, is_star=True, keep=missing) if items else iter(())
        self._journal.tell_of_reruns()
        return self._merged(outcomes, fresh, returns_exceptions)

    def _merged(self, outcomes: deque[Any], fresh: Any, returns_exceptions: bool) -> Generator[Any, None, None]:
        try:
            while outcomes:
                if (outcome := outcomes.popleft()) is _RUNS:
                    yield next(fresh)
                elif type(outcome) is _Refused:
                    if not returns_exceptions:
                        raise outcome.error
                    yield outcome.error
                else:
                    yield self._journal.load(outcome) if type(outcome) is Unloaded else outcome
        finally:
            if hasattr(fresh, "close"):
                fresh.close()

    def submit_each(self, function: Callable[..., Any], items: Iterator[tuple[Any, ...]]) -> Iterator[Future[Any]]:
        self._check_open()
        missing, ready = _Missing(self._journal), list[tuple[Any, ...]]()
        plan, paths = self._plan(function, items, missing, goes_on=True)
        futures = self._pool.submit_each(partial(run_task, function, paths), iter(ready.pop, None), keep=missing)

        def each() -> Iterator[Future[Any]]:
            for outcome, call, args in plan:
                if call and outcome is _RUNS:
                    ready.append((call.paths, *args))
                    yield next(futures)
                else:
                    yield _finished(self._journal.load(outcome) if type(outcome) is Unloaded else outcome)

        return each()

    def initializer(self, function: Callable[..., object], args: Iterable[Any]) -> Initializer:
        code = self._identifier.initializer(function, args := tuple(args))
        packed = self._pool.initializer(partial(run_initializer, function), args)
        parts, paths = joined(self._initial.parts, code.parts), (*self._initial.paths, *code.paths)
        self._of_joblib[packed.number] = Code(parts, paths, {})
        return packed

    def freeze(
        self, wrapper: Any, items: list[tuple[Any, ...]], kind: TaskKind, initializer: Initializer | None
    ) -> _Planned:
        """Look up joblib's calls. `wrapper` is a partial of `joblib_tasks.call`."""
        _, function, keywords = wrapper.args
        slots, outcomes, to_run = [], [], []
        try:
            initial = self._of_joblib[initializer.number] if initializer else self._initial
            calls = self._identifier.calls_of(function, initial)
            count = len(items[0]) - len(keywords)
            known = [calls.identify(each[:count], dict(zip(keywords, each[count:]))) for each in items]
        except TransferError as error:
            return _Planned(Frozen(error=error), [], [])
        for call, values in zip(known, items):
            found, _ = self._journal.find(call)
            outcomes.append(_RUNS if type(found) is Slot else found)
            if type(found) is Slot:
                slots.append(found)
                to_run.append((call.paths, *values))
        task = partial(run_task, wrapper, calls.paths_in_the_code)
        frozen = self._pool.freeze(task, to_run, kind, initializer) if to_run else Frozen()
        return _Planned(frozen, outcomes, slots)

    def submit_frozen(self, several: list[Any]) -> Future[list[Any]]:
        self._check_open()
        outcomes = [outcome for each in several for outcome in each.outcomes]
        missing = _Missing(self._journal, (slot for each in several for slot in each.slots))
        if not missing.slots and not any(each.error for each in several):
            return _finished(outcomes)
        future: Future[list[Any]] = Future()
        fresh = self._pool.submit_frozen([each.frozen for each in several], keep=missing)
        fresh.add_done_callback(partial(_pass_on, outcomes, future))
        future.add_done_callback(lambda _: fresh.cancel())
        return future


def _pass_on(outcomes: list[Any], future: Future[list[Any]], fresh: Future[list[Any]]) -> None:
    with suppress(InvalidStateError):  # joblib has cancelled it
        if fresh.cancelled():
            future.cancel()
        elif error := fresh.exception():
            future.set_exception(error)
        else:
            values = iter(fresh.result())
            future.set_result([next(values) if outcome is _RUNS else outcome for outcome in outcomes])
