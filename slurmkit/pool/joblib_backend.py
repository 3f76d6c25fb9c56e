"""The pool as a back end of joblib, and so of scikit-learn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from joblib import parallel_config
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, ThreadingBackend

from slurmkit.pool.wire.arrays import OpensMappedFiles
from slurmkit.sizing.cpus import cpus


def _resolved(n_jobs: int | None, available: int) -> int:
    """As in joblib, -1 means all, and -2 all but one."""
    if n_jobs == 0:
        raise ValueError("n_jobs == 0 in Parallel has no meaning")
    if n_jobs is None:
        return 1
    return min(n_jobs, available) if n_jobs > 0 else max(available + 1 + n_jobs, 1)


class _WorkersShare(ThreadingBackend):  # type: ignore[misc]
    """For `Parallel` inside a task: threads, and no more of them than its worker has CPUs."""

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return _resolved(n_jobs, cpus())


class _PoolBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, pool: Executor, workers: int) -> None:
        super().__init__()
        self._pool, self._workers = pool, workers
        self._unfinished: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # Given 1, joblib runs the work in the driver, which may be on a login node or have no GPU.
        return _resolved(n_jobs, max(self._workers, 2))

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def get_nested_backend(self) -> tuple[Any, None]:
        return _WorkersShare(nesting_level=(self.nesting_level or 0) + 1), None

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        try:
            future = self._pool.submit(OpensMappedFiles(func))  # as joblib's own back ends do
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
def using(pool: Executor, workers: int) -> Iterator[None]:
    with parallel_config(backend=_PoolBackend(pool, workers)):
        yield
