"""The pool as a back end of joblib, and so of scikit-learn."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from joblib import delayed, parallel_config
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from slurmkit.pool.driver.changes import ChangeWatch
from slurmkit.pool.driver.pages import runs_no_code
from slurmkit.pool.driver.pool import Pool
from slurmkit.pool.driver.submission import kind_of
from slurmkit.pool.driver.task import Initializer
from slurmkit.pool.wire.settings import ThreadSettings
from slurmkit.pool.worker.joblib_tasks import WorkersShare, call, resolved

if TYPE_CHECKING:
    from slurmkit.pool.journal.pool import JournaledPool

_Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_NO_WRAPPER = functools.partial(call, 0, call, ())
_CHANGED = (
    "%s changed while joblib was both reading calls and giving results. If the loop over the results changed it, "
    "what each call saw depends on timing. Change it after the last result, or leave out return_as"
)


def _parts_of(one: _Call) -> tuple[Any, ...]:
    function, args, kwargs = one
    return function, getattr(function, "__self__", None), *args, *kwargs.values()


class _PoolBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, pool: Pool | JournaledPool, keeps_open: object, **options: Any) -> None:
        super().__init__(**options)
        self._pool, self._keeps_open = pool, keeps_open
        self._initializer: Initializer | None = None
        self._last_wrapper = _NO_WRAPPER  # the pool knows a function that it has just pickled
        self._unfinished: set[Future[Any]] = set()
        self._callers = ThreadSettings()
        self._first_calls: list[_Call] | None = None  # that are being gathered for `_watch`
        self._watch: ChangeWatch | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # Given 1, joblib runs the work in the driver, which may be on a login node or have no GPU.
        return resolved(self.default_n_jobs if n_jobs is None else n_jobs, max(self._pool.max_workers, 2))

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        options = getattr(self, "backend_kwargs", {}) | options
        self.parallel, function = parallel, options.get("initializer")
        self._initializer = function and self._pool.initializer(function, options.get("initargs") or ())
        if parallel is not None:
            # A strong reference would make a cycle, and keep the user's data until the next garbage collection.
            parallel.dispatch_one_batch = functools.partial(self._dispatch, weakref.ref(parallel))
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self._callers = ThreadSettings()
        self._first_calls = [] if self.parallel.return_generator else None

    def stop_call(self) -> None:
        self._first_calls = self._watch = None

    def _dispatch(self, owner: Callable[[], Any], calls: Iterator[_Call]) -> Any:
        """Stand in for `Parallel.dispatch_one_batch`, which reads several batches ahead of what it submits.

        Each call is pickled before its generator goes on, unless that cannot change what the call uses.
        joblib reads all but the first calls in the thread that runs callbacks, which must have the caller's settings.
        """
        read = calls if runs_no_code(calls, delayed) else (self._freeze([each]) for each in calls)
        parallel = owner()
        with parallel._lock:  # joblib's own, which it holds around the callback's call too
            return self._callers.run(functools.partial(type(parallel).dispatch_one_batch, parallel, read))

    def _freeze(self, calls: list[_Call]) -> Any:
        """Pickle calls that have the same function and keywords."""
        function, _, keywords = calls[0]
        wrapper = self._last_wrapper
        if wrapper.args[1] is not function or wrapper.args[2] != tuple(keywords):
            wrapper = self._last_wrapper = functools.partial(call, self._nested_level, function, tuple(keywords))
        items = [(*args, *kwargs.values()) for _, args, kwargs in calls]
        frozen = self._pool.freeze(wrapper, items, kind_of(function), self._initializer)
        if self._first_calls is not None and not frozen.error:
            self._first_calls += calls[:2]
            if self._first_calls[1:]:
                self._start_watching(*self._first_calls[:2])
        return frozen

    def _start_watching(self, first: _Call, second: _Call) -> None:
        """Watch what later calls are likely to use, since the caller's code runs while they are read."""
        in_common = [part for part in _parts_of(first) if any(part is other for other in _parts_of(second))]
        self._first_calls, self._watch = None, self._pool.watch(second, in_common, _CHANGED)

    @property
    def _nested_level(self) -> int:
        return (self.nesting_level or 0) + 1

    def get_nested_backend(self) -> tuple[Any, None]:
        return WorkersShare(nesting_level=self._nested_level), None

    def submit(self, func: Any, callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        batch = func.items
        try:
            if type(batch[0]) is tuple:  # not yet frozen
                runs = itertools.groupby(batch, lambda each: (id(each[0]), *each[2]))
                batch = [self._freeze(list(calls)) for _, calls in runs]
            if watch := self._watch:
                watch.look()
            future = self._pool.submit_frozen(batch)
        except RuntimeError as error:  # joblib also submits from callbacks, where an exception would be lost
            future = Future()
            future.set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in self._unfinished.copy():
            future.cancel()

    def terminate(self) -> None:
        self._last_wrapper = _NO_WRAPPER
        self.reset_batch_stats()


@contextmanager
def using(pool: Pool | JournaledPool, keeps_open: object) -> Iterator[None]:
    with parallel_config(backend=_PoolBackend(pool, keeps_open)):
        yield
