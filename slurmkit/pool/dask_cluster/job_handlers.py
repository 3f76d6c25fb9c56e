"""The scheduler's part in a cluster of jobs: it admits them, reports on them, and moves data off those that go."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from slurmkit.pool.dask_cluster.saved_data import SavedData
from slurmkit.pool.dask_cluster.scaling import DaskJob, Load
from slurmkit.pool.errors import WorkerStartError

# What dask assumes of a task that it has not timed. So each such task gets a worker, and timed short ones share.
TARGET_SECONDS = 0.5
STEP_SECONDS = 0.1
ORDER_SECONDS = 0.5  # for an order to reach a worker
RETRY_SECONDS = 5.0
LAST_SECONDS = 120.0  # of a job, in which its results are saved too; earlier ones may soon be dropped
SAVE_SECONDS = 2.0  # between two searches for data to save
STIMULUS = "slurmkit-retire"


class JobHandlers:
    """Adds each of its public methods to the scheduler's handlers, as `slurmkit_` and the method's name."""

    def __init__(self, scheduler: Any, folder: str) -> None:
        self._scheduler, self._saved = scheduler, SavedData(scheduler, folder)
        self._saving: asyncio.Future[None] | None = None
        self._why_unsaved: str | None = None
        self._admitted: dict[str, bool] = {}
        self._joined: dict[str, tuple[float, float]] = {}  # when, and with how many seconds left
        self._handovers: dict[str, asyncio.Future[None]] = {}
        self._retiring: set[str] = set()
        self._retired: set[str] = set()
        self._waiting_scatters = 0
        self._scatters: set[object] = set()  # that have chosen their workers
        self._unplaceable: set[Any] = set()
        self._failure: str | None = None
        self._dasks_scatter, scheduler.handlers["scatter"] = scheduler.handlers["scatter"], self._scatter
        for handler in (self.admit, self.join, self.report, self.shrink, self.save, self.fail):
            scheduler.handlers[f"slurmkit_{handler.__name__}"] = handler

    def admit(self, name: str) -> bool:
        """Say whether a job may start its workers. From then on it may hold data, so it is not cancelled unasked."""
        return self._admitted.setdefault(name, True)

    async def join(self, name: str, seconds_left: float) -> None:
        """Count a job whose workers have started. Raises OSError if they cannot be reached."""
        began = time.monotonic()
        for worker in self._workers_by_job()[name]:
            await self._scheduler.rpc(worker.address).identity()
        self._joined[name] = began, seconds_left

    def fail(self, message: str) -> None:
        """Learn that no worker will come."""
        self._failure = message

    def report(self, released: Sequence[str]) -> dict[str, Any]:
        """Forget the `released` jobs, and describe the others and the load."""
        for name in released:
            self._admitted[name] = False
            self._joined.pop(name, None)
            self._retired.discard(name)
        self._saved.delete_unneeded()
        workers = self._workers_by_job()
        return {
            "jobs": [tuple(self._describe(name, workers[name])) for name in self._joined],
            "retired": list(self._retired),
            "load": tuple(self._load()),
            "transitions": self._scheduler.transition_counter,
            "unplaceable": next((str(task.key) for task in self._unplaceable), None),
            "why_unsaved": self._why_unsaved,
        }

    def shrink(self, retire: Sequence[str], withdraw: Sequence[str]) -> list[str]:
        """Start to retire some jobs. Of those to `withdraw`, return the ones that will never be admitted."""
        for name in set(retire) - self._handovers.keys():
            self._handovers[name] = asyncio.ensure_future(self._hand_over(name))
        return [name for name in withdraw if not self._admitted.setdefault(name, False)]

    def save(self, job: str) -> None:
        """Start to save the data of a job that no other can take it from."""
        if not self._saving or self._saving.done():
            self._saving = asyncio.ensure_future(self._save(job))

    async def _save(self, name: str) -> None:
        try:
            workers = self._workers_by_job()[name]
            await self._saved.save(workers, self._describe(name, workers).seconds_left < LAST_SECONDS)
        except Exception as error:
            self._why_unsaved = str(error)
        await asyncio.sleep(SAVE_SECONDS)

    def _workers_by_job(self) -> defaultdict[str, list[Any]]:
        workers = defaultdict(list)
        for worker in self._scheduler.workers.values():
            workers[_job_of(worker)].append(worker)
        return workers

    def _describe(self, name: str, workers: Sequence[Any]) -> DaskJob:
        joined, life_seconds = self._joined[name]
        return DaskJob(
            name,
            workers=len(workers),
            tasks=sum(len(worker.processing) for worker in workers),
            data_bytes=sum(worker.nbytes for worker in workers),
            memory_bytes=sum(worker.memory_limit for worker in workers),
            has_actors=any(worker.actors for worker in workers),
            is_retiring=name in self._retiring,
            seconds_left=life_seconds - (time.monotonic() - joined),
            life_seconds=life_seconds,
        )

    def _load(self) -> Load:
        scheduler, workers = self._scheduler, self._scheduler.workers.values()
        # All jobs are alike, so a task that suits none of their workers is no reason for more.
        suspects = scheduler.unrunnable if scheduler.running else self._unplaceable
        self._unplaceable = {task for task in suspects if task.state == "no-worker" and _is_restricted(task)}
        tasks = len(scheduler.queued) + len(scheduler.unrunnable) - len(self._unplaceable)
        tasks += sum(len(worker.processing) for worker in workers)
        has_data = any(worker.has_what for worker in workers)
        return Load(
            tasks=tasks,
            target_workers=scheduler.adaptive_target(target_duration=TARGET_SECONDS) if tasks else 0,
            data_bytes=sum(worker.nbytes for worker in workers) if has_data else None,
            scatters=self._waiting_scatters + len(self._scatters),
        )

    async def _scatter(self, **arguments: Any) -> Any:
        """Scatter as dask does, but wait for a worker for as long as one may come."""
        self._waiting_scatters += 1
        try:
            while not self._scheduler.running:
                if self._failure:
                    raise WorkerStartError(self._failure)
                await asyncio.sleep(STEP_SECONDS)
        finally:
            self._waiting_scatters -= 1
        self._scatters.add(token := object())
        try:
            return await self._dasks_scatter(**arguments)
        finally:
            self._scatters.remove(token)

    async def _hand_over(self, name: str) -> None:
        try:
            workers = self._workers_by_job()[name]
            if any(worker.actors for worker in workers):
                await self._move_all_but_actors(workers)
            elif workers and await self._retire(name, workers):
                self._retired.add(name)
                return
            await asyncio.sleep(RETRY_SECONDS)
        except Exception:
            logging.getLogger("distributed.scheduler").exception(f"the data of job {name} could not be moved")
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            del self._handovers[name]

    async def _retire(self, name: str, workers: Sequence[Any]) -> bool:
        """Let the workers finish their tasks, move their data, and close them. False if they stay, or have died.

        dask alone would end the tasks that run, and lose the data of a scatter that is on its way.
        """
        scheduler, addresses = self._scheduler, [worker.address for worker in workers]

        async def move_data(**how: bool) -> bool:
            return len(await scheduler.retire_workers(addresses, **how)) == len(addresses)

        self._retiring.add(name)
        try:
            if not await move_data(remove=False):
                return False
            began, scatters = time.time(), set(self._scatters)
            while True:
                is_busy = scatters & self._scatters or any(_may_be_running(worker, began) for worker in workers)
                if not self._has_last_copy(workers):
                    if not is_busy:
                        break
                elif not await move_data(remove=False):
                    return False
                await asyncio.sleep(STEP_SECONDS)
                if not all(address in scheduler.workers for address in addresses):
                    return False
            return await move_data(close_workers=True)
        finally:
            self._retiring.remove(name)
            for address in scheduler.workers.keys() & addresses:
                order = {"op": "worker-status-change", "status": "running", "stimulus_id": STIMULUS}
                scheduler.worker_send(address, order)

    def _has_last_copy(self, workers: Sequence[Any]) -> bool:
        """Whether they hold data that no worker which stays has. dask would count a copy on one that also retires."""
        tasks = (task for worker in workers for task in worker.has_what)
        return any(all(_job_of(holder) in self._retiring for holder in task.who_has) for task in tasks)

    async def _move_all_but_actors(self, workers: Sequence[Any]) -> None:
        """dask retires no worker that has an actor, and drops a second copy of data, so this moves it outright."""
        scheduler = self._scheduler
        for worker in workers:
            others = [other for other in scheduler.running if other not in workers]
            if others and (tasks := [task for task in worker.has_what if len(task.who_has) == 1 and not task.actor]):
                heir = min(others, key=lambda other: (bool(other.actors), other.nbytes))
                await scheduler.gather_on_worker(heir.address, {task.key: [worker.address] for task in tasks})
                if moved := [task.key for task in tasks if {worker, heir} <= (task.who_has or set())]:
                    scheduler.request_remove_replicas(worker.address, moved, stimulus_id=STIMULUS)


def _is_restricted(task: Any) -> bool:
    return bool(task.resource_restrictions or task.worker_restrictions or task.host_restrictions)


def _job_of(worker: Any) -> str:
    return str(worker.name).rpartition("-")[0]


def _may_be_running(worker: Any, since: float) -> bool:
    """Whether a worker that has started no task `since` may still run one. Only its heartbeats tell."""
    return bool(worker.processing and (worker.executing or worker.last_seen < since + ORDER_SECONDS))
