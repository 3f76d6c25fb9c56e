"""The public face of the pool."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import itertools
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.notation.arguments import checked_count
from slurmkit.pool.driver.display import Counts
from slurmkit.pool.driver.pool import Pool
from slurmkit.pool.options import Options
from slurmkit.pool.requeue.rules import Tally
from slurmkit.pool.summary import Summary

if TYPE_CHECKING:
    from slurmkit.pool.journal.journal import Journal
    from slurmkit.pool.journal.pool import JournaledPool
    from slurmkit.pool.requeue.requeuer import Requeuer

T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """A process pool on this machine, on every node of the current job, or in jobs that it submits and releases.

    `where` is "local", "allocation", "jobs", or "auto": "allocation" in the batch script or salloc shell of a job
    that has other nodes, else "local". `memory_per_worker` is text with a unit, such as "2G". A task whose worker
    dies is run again up to `retries` times. With "jobs", an idle worker is kept for `linger` seconds, and `sbatch`
    lists further options for its job. `address` is where workers reach this process. `progress` draws a bar in a
    terminal or a notebook, and prints a line now and then elsewhere.

    `initializer`, `initargs` and `max_tasks_per_child` are as in the standard library. `gpus_per_worker` gives each
    worker GPUs of its own, or with 0.5 half of one. A task that runs for `task_timeout` seconds is ended. With
    `release_nodes`, a node of the current job that has had no work for `linger` seconds is given back to the cluster.

    `journal` is a folder in which each result is kept, so that a later run reuses it if its task has not changed.
    `ignore_changes` names the functions, globals and paths whose changes are not to count for that. With
    `requeue`, a batch job requeues itself shortly before its time limit, and goes on from the journal.

    An exception that leaves the `with` block stops the workers without waiting for their tasks.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        where: str = "auto",
        threads_per_worker: int = 1,
        memory_per_worker: str | None = None,
        linger: float | None = None,
        retries: int = 2,
        sbatch: Iterable[str] | None = None,
        address: str | None = None,
        progress: bool = False,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        gpus_per_worker: float | None = None,
        task_timeout: float | None = None,
        release_nodes: bool = False,
        journal: str | os.PathLike[str] | None = None,
        ignore_changes: Iterable[str | os.PathLike[str]] = (),
        requeue: bool = False,
    ) -> None:
        options = Options(
            max_workers=max_workers,
            threads_per_worker=threads_per_worker,
            memory_per_worker=memory_per_worker,
            gpus_per_worker=gpus_per_worker,
            linger=linger,
            retries=retries,
            sbatch=() if sbatch is None else sbatch,
            address=address,
            initializer=initializer,
            initargs=initargs,
            max_tasks_per_child=max_tasks_per_child,
            task_timeout=task_timeout,
            release_nodes=release_nodes,
        )
        self._journal: Journal | None = None
        self._work: Pool | JournaledPool
        if requeue not in (True, False):
            raise BadValueError(f"requeue={quoted(requeue)} must be True or False")
        if journal is None:
            if requeue:
                raise BadValueError("requeue=True would start all the tasks again in each run; give journal=PATH too")
            if ignore_changes:
                raise BadValueError("ignore_changes is about stored results, so give journal=PATH too")
            self._work = self._pool = Pool(where, options, progress)
        else:
            from slurmkit.pool.journal.pool import open_journal, start_pool

            self._journal = open_journal(journal, ignore_changes)
            requeuer = _requeuer_for(self._journal, requeue)
            self._pool, self._work = start_pool(where, options, progress, self._journal)
            self._pool.display.recount = functools.partial(_with_reused, self._journal)
            if requeuer:
                requeuer.add(self._pool, functools.partial(_tally, self._journal, self._pool), self._journal.sync)
        weakref.finalize(self, self._pool.close)

    @property
    def max_workers(self) -> int:
        """How many tasks can run at once, when all the workers have started."""
        return self._pool.max_workers

    _max_workers = max_workers  # where dask and others look for an executor's size

    def options(
        self,
        *,
        cpus: int | None = None,
        memory: str | None = None,
        gpus: float | None = None,
        timeout: float | None = None,
        retries: int | None = None,
        retry_on: type[BaseException] | tuple[type[BaseException], ...] | None = None,
    ) -> Executor:
        """Return an `Executor` on the same pool, each of whose tasks gets these. What is left out stays as it is here.

        `memory` is text with a unit, such as "40G". A task that raises one of `retry_on` runs again after a pause, up
        to `retries` times. Shutting it down waits for its own tasks, and leaves the pool open. Raises ValueError if
        no node could ever hold such a task.
        """
        pool = self._pool.with_options(
            cpus=cpus, memory=memory, gpus=gpus, timeout=timeout, retries=retries, retry_on=retry_on
        )
        return _WithOptions(self, pool)

    def as_joblib_backend(self) -> AbstractContextManager[object]:
        """Inside `with pool.as_joblib_backend():`, joblib and scikit-learn run their parallel work on this pool."""
        from slurmkit.pool.joblib_backend import using

        return using(self._work, keeps_open=self)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Schedule `fn(*args, **kwargs)`. The task sees all of them, and its globals, as they are now."""
        _check_callable(fn)
        return self._work.submit(fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        return_exceptions: bool = False,
    ) -> Iterator[T]:
        """Like the built-in `map`, in order. Short tasks travel in batches, whose size `chunksize` can fix.

        The iterables are read at once. With `buffersize` they are read as results are taken. With
        `return_exceptions`, a task that fails gives its exception in place of a result, and the map goes on.
        """
        _check_callable(fn)
        deadline = None if timeout is None else time.monotonic() + timeout
        chunksize = None if chunksize is None else checked_count(chunksize, "chunksize", 1)
        if buffersize is None:
            return self._work.map(fn, iterables, chunksize, deadline, bool(return_exceptions))
        size, futures = checked_count(buffersize, "buffersize", 1), self._work.submit_each(fn, zip(*iterables))
        ahead = deque(itertools.islice(futures, size))
        return _in_order(ahead, futures, deadline, return_exceptions, keeps_open=self)

    def summary(self) -> Summary:
        """Tasks, retries, CPU time held and used, and each function's peak memory. Print it after the `with` block."""
        return dataclasses.replace(self._pool.summary(), reused=self._journal.reused if self._journal else 0)

    def prune_journal(self) -> int:
        """Delete the stored results that are out of date, and return how many.

        Those come from other versions of the functions that this pool has been given, so call it after the last.
        """
        if not self._journal:
            raise BadValueError("this pool has no journal to prune; give journal=PATH")
        return self._journal.prune()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.close(cancel_futures)
        if wait:
            self._pool.wait()
            self._close_journal()
            self._pool.check_requeue()

    def _close_journal(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal.check()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._pool.__exit__(kind, error, traceback)
        self._close_journal()
        if error is None:
            self._pool.check_requeue()


class _WithOptions(Executor):
    """What `options` returns."""

    def __init__(self, whole: Executor, view: Pool) -> None:
        self._whole, self._pool, self._journal = whole, view, whole._journal  # the pool closes with its last reference
        self._work = view if isinstance(whole._work, Pool) else whole._work.on(view)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.finish_view(cancel_futures, wait)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.shutdown(wait=error is None, cancel_futures=error is not None)


def _requeuer_for(journal: Journal, requeue: bool) -> Requeuer | None:
    """Once one pool has asked for a requeue, every later pool that has a journal is wound down and counted too."""
    if not requeue and "slurmkit.pool.requeue.requeuer" not in sys.modules:  # it is slow to import
        return None
    from slurmkit.pool.requeue.requeuer import current_requeuer, start_requeuer

    return start_requeuer(str(journal.folder), "requeue=True", "task") if requeue else current_requeuer()


def _tally(journal: Journal, pool: Pool) -> Tally:
    return Tally(journal.done, journal.reused, pool.unfinished)


def _with_reused(journal: Journal, counts: Counts) -> Counts:
    return counts._replace(done=counts.done + journal.reused)


def _check_callable(function: object) -> None:
    if not callable(function):
        raise TypeError(f"the first argument must be callable, but it is {quoted(function)}")


def _in_order(
    ahead: deque[Future[T]],
    rest: Iterator[Future[T]],
    deadline: float | None,
    returns_exceptions: bool,
    keeps_open: Executor,
) -> Iterator[Any]:
    try:
        while ahead:
            error = ahead[0].exception(None if deadline is None else deadline - time.monotonic())
            if error is not None and (not returns_exceptions or keeps_open._pool.is_broken_by(error)):
                raise error
            ahead.extend(itertools.islice(rest, 1))
            yield ahead.popleft().result() if error is None else ahead.popleft().exception()
    finally:
        for future in ahead:
            future.cancel()
