"""What a worker needs for joblib's tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from joblib import parallel_config
from joblib.parallel import ThreadingBackend

from slurmkit.sizing.cpus import cpus


def call(nesting_level: int, function: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
    """Make one of joblib's calls, with the back end for any `Parallel` inside it. The last values have `keywords`."""
    count = len(values) - len(keywords)
    with parallel_config(backend=WorkersShare(nesting_level=nesting_level), n_jobs=None):
        return function(*values[:count], **dict(zip(keywords, values[count:])))


def resolved(n_jobs: int | None, available: int) -> int:
    """Resolve `n_jobs` as joblib does: -1 means all, and -2 all but one."""
    if n_jobs == 0:
        raise ValueError("n_jobs == 0 in Parallel has no meaning")
    if n_jobs is None:
        return 1
    return min(n_jobs, available) if n_jobs > 0 else max(available + 1 + n_jobs, 1)


class WorkersShare(ThreadingBackend):  # type: ignore[misc]
    """For `Parallel` inside a task: threads, and no more of them than its worker has CPUs."""

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return resolved(n_jobs, cpus())
