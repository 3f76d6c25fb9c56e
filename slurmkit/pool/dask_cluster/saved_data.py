"""Keeping dask's data from the end of the last job until another starts.

The worker writes each value to a file, and the scheduler is given a task for its key that reads the file.
"""

from __future__ import annotations

import os
import pickle
import typing
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

# Of one request. The worker can neither spill nor send a heartbeat while it writes.
MOST_KEYS, MOST_BYTES = 100, 32 << 20


def write_values(paths: Mapping[Any, str], dask_worker: Any) -> None:
    """Run in a worker, and write a file for each of the keys that it still has."""
    for key in paths.keys() & dask_worker.data.keys():
        with open(paths[key], "wb") as file:
            cloudpickle.dump(dask_worker.data[key], file)


def read_value(path: str) -> Any:
    with open(path, "rb") as file:
        return pickle.load(file)


def _compute_by_reading(task: Any, path: str) -> None:
    """Make one of the scheduler's tasks depend on nothing but the file."""
    from distributed.scheduler import T_runspec

    if typing.get_origin(T_runspec) is tuple:  # in older releases
        task.run_spec = read_value, (path,), {}
    else:
        from dask._task_spec import Task

        task.run_spec = Task(task.key, read_value, path)
    for needed in task.dependencies:
        needed.dependents.discard(task)
    task.dependencies.clear()
    task.has_lost_dependencies, task.priority = False, task.priority or (0,)


def _is_data(task: Any) -> bool:
    return not task.run_spec or task.has_lost_dependencies


def _cannot_be_computed(tasks: Iterable[Any]) -> set[Any]:
    """Return those of the scheduler's tasks that are plain data, or need such data that has been dropped."""
    waiting = [task for task in tasks if _is_data(task)]
    found = set(waiting)
    while waiting:
        if (task := waiting.pop()).state != "memory":
            waiting += (further := task.dependents - found)
            found |= further
    return {task for task in found if not task.actor}


def _in_batches(tasks: Iterable[Any]) -> Iterator[list[Any]]:
    batch, size = list[Any](), 0
    for task in tasks:
        batch.append(task)
        if (size := size + task.get_nbytes()) >= MOST_BYTES or len(batch) == MOST_KEYS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class SavedData:
    """The scheduler's side. `folder` is the cluster's own, which the nodes share."""

    def __init__(self, scheduler: Any, folder: str) -> None:
        self._scheduler, self._folder = scheduler, folder
        self._paths: dict[Any, str] = {}  # by the scheduler's task

    async def save(self, workers: Sequence[Any], with_results: bool) -> None:
        """Save what these workers have that cannot be computed again, and then perhaps the rest.

        Raises OSError if that fails, as on a full disk.
        """
        at_risk = _cannot_be_computed(self._scheduler.tasks.values())
        for worker in workers:
            await self._save_all(worker, at_risk.intersection(worker.has_what))
        for worker in workers if with_results else ():
            await self._save_all(worker, {task for task in set(worker.has_what) - set(self._paths) if not task.actor})

    async def _save_all(self, worker: Any, tasks: Iterable[Any]) -> None:
        for batch in _in_batches(sorted(tasks, key=lambda task: task.get_nbytes())):
            await self._save(worker, {os.path.join(self._folder, f"{uuid.uuid4().hex}.data"): task for task in batch})

    async def _save(self, worker: Any, by_path: Mapping[str, Any]) -> None:
        call = {"function": write_values, "args": ({task.key: path for path, task in by_path.items()},), "kwargs": {}}
        reply = await self._scheduler.rpc(worker.address).run(**{key: pickle.dumps(each) for key, each in call.items()})
        for path, task in by_path.items():
            if reply["status"] == "OK" and task.state == "memory" and os.path.exists(path):
                _compute_by_reading(task, path)
                self._paths[task] = path
                if spans := self._scheduler.extensions.get("spans"):  # a worker is dropped for a task that has none
                    spans.observe_tasks([task], code=(), span_metadata=None)
            else:
                _delete(path)
        if reply["status"] != "OK":
            raise OSError(reply["exception_text"])

    def delete_unneeded(self) -> None:
        for task in [task for task in self._paths if task.state == "forgotten"]:
            _delete(self._paths.pop(task))


def _delete(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
