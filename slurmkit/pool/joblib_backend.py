"""The pool as a back end of joblib, and so of scikit-learn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from joblib import parallel_config
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from slurmkit.pool.driver.pool import Pool
from slurmkit.pool.driver.task import Initializer
from slurmkit.pool.worker.joblib_tasks import WorkersShare, call, resolved


class _PoolBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, pool: Pool, keeps_open: object, **options: Any) -> None:
        super().__init__(**options)
        self._pool, self._keeps_open = pool, keeps_open
        self._initializer: Initializer | None = None
        self._unfinished: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # Given 1, joblib runs the work in the driver, which may be on a login node or have no GPU.
        return resolved(self.default_n_jobs if n_jobs is None else n_jobs, max(self._pool.max_workers, 2))

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        options = getattr(self, "backend_kwargs", {}) | options
        self.parallel, function = parallel, options.get("initializer")
        self._initializer = function and self._pool.initializer(function, options.get("initargs") or ())
        return self.effective_n_jobs(n_jobs)

    def get_nested_backend(self) -> tuple[Any, None]:
        return WorkersShare(nesting_level=(self.nesting_level or 0) + 1), None

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        try:
            # As with joblib's own back ends, even a read-only mapped array travels as its file's name.
            future = self._pool.submit(call, (func,), {}, self._initializer, opens_files=True)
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
        self.reset_batch_stats()


@contextmanager
def using(pool: Pool, keeps_open: object) -> Iterator[None]:
    with parallel_config(backend=_PoolBackend(pool, keeps_open)):
        yield
