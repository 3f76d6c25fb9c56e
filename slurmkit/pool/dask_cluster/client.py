"""A dask client whose cluster ends with it, and whose futures fail if the cluster loses its workers for good."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from subprocess import Popen
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Event

from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.dask_cluster.jobs import Jobs
from slurmkit.pool.dask_cluster.nodes import LOOK_SECONDS, Nodes
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.remote import START_SECONDS
from slurmkit.pool.wire.channel import start_thread


class ClusterClient(Client):
    """A client that watches its cluster from a thread."""

    end_cluster: Callable[[], object] | None = None
    _failure: str | None = None
    _look_seconds = LOOK_SECONDS
    _failing = "has lost its workers"

    @property
    def dashboard_link(self) -> None:
        """Return None, as there is no dashboard.

        dask's own property would raise, also as a notebook shows the client.
        """

    def close(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().close(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            if self.end_cluster:
                self.end_cluster()

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> None:
        """Wait as dask does, but raise WorkerStartError if no more workers can come."""
        deadline = time.monotonic() + parse_timedelta(timeout) if timeout else None
        while not self._failure:
            try:
                return super().wait_for_workers(n_workers, LOOK_SECONDS)
            except (TimeoutError, asyncio.TimeoutError):
                if deadline and time.monotonic() > deadline:
                    raise
            self._check_room(n_workers)
        raise WorkerStartError(self._failure)

    def _check_room(self, workers: int) -> None:
        """Raise WorkerStartError if the cluster works, but will not get that many workers."""

    def _check(self) -> None:
        """Replace, add or remove workers. Raises WorkerStartError once the cluster cannot go on."""
        raise NotImplementedError

    def _on_failure(self) -> None:
        """Called once, when the cluster cannot go on."""

    def _watch(self, workers: Nodes | Jobs, scheduler: Popen[bytes]) -> None:
        look = weakref.WeakMethod(self._look)  # a client that is dropped still ends its cluster
        seconds = self._look_seconds

        def watch() -> None:
            while not workers.is_closed:
                (look() or (lambda *_: None))(workers, scheduler)
                time.sleep(seconds)

        start_thread(
            "dask-nodes", watch, lambda error: logger.error(f"dask's workers are no longer watched: {error!r}")
        )

    def _is_ending(self, workers: Nodes | Jobs) -> bool:
        return workers.is_closed or self.status in ("closing", "closed")

    def _look(self, workers: Nodes | Jobs, scheduler: Popen[bytes]) -> None:
        try:
            if not self._failure and not self._is_ending(workers):
                if scheduler.poll() is not None:
                    raise WorkerStartError(f"dask's scheduler {describe_exit(scheduler.returncode)}")
                self._check()
        except Exception as error:  # whatever ends the watch, futures must not wait for workers for ever
            if not self._is_ending(workers):
                cause = str(error).rstrip(".") if isinstance(error, WorkerStartError) else repr(error)
                self._failure = f"dask_client() {self._failing}: {cause}. Close this client, and make another"
                logger.error(self._failure)
                self._on_failure()
        if self._failure and self.loop:  # at each look, for the futures that are made later
            with suppress(RuntimeError):  # its event loop has closed
                self.loop.add_callback(self._fail_waiting_futures)

    def _ask(self, question: Callable[[], object]) -> object:
        """Ask the scheduler, and return None if it does not answer.

        What dask raises then depends on the moment and the release.
        """
        with suppress(Exception, asyncio.CancelledError):
            return question()
        return None

    def _fail_waiting_futures(self) -> None:
        for state in list(self.futures.values()):
            if state.status in ("pending", "lost"):
                state.set_error(WorkerStartError(self._failure), None)


class NodesClient(ClusterClient):
    """The client of a cluster on this machine or the current job's nodes."""

    _looks_without_workers = 0  # a count, so that the time for which the job is suspended does not count

    def keep_workers(self, nodes: Nodes, scheduler: Popen[bytes]) -> None:
        """Wait for the workers, and from then on replace the nodes' programs that end."""
        self._nodes = nodes
        nodes.wait_until_ready(lambda name, seconds: Event(name, self).wait(seconds))
        self.scheduler_info()  # so that its repr counts them
        self._watch(nodes, scheduler)

    def _check(self) -> None:
        self._nodes.replace_ended(lambda name: bool(self._ask(Event(name, self).is_set)))
        self._looks_without_workers = 0 if self._ask(self.nthreads) else self._looks_without_workers + 1
        if self._looks_without_workers * LOOK_SECONDS > START_SECONDS:
            self._looks_without_workers = 0
            if not self._nodes.are_suspended():
                raise WorkerStartError(f"none has been connected for {START_SECONDS} s, as when a node hangs")


class JobsClient(ClusterClient):
    """The client of a cluster in jobs, which may have no worker. What needs one asks for it, and waits."""

    _look_seconds = 0.2
    _failing = "cannot get workers"

    def keep_workers(self, jobs: Jobs, scheduler: Popen[bytes]) -> None:
        """Grow and shrink the cluster from now on."""
        self._jobs = jobs
        self._watch(jobs, scheduler)

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> None:
        """Submit jobs for that many workers, and wait for them."""
        with self._jobs.holding(n_workers):
            return super().wait_for_workers(n_workers, timeout)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a function on the workers as dask does, but wait until there is one."""
        if self.asynchronous or kwargs.get("workers") is not None:
            return super().run(function, *args, **kwargs)
        with self._jobs.holding(1):
            self.wait_for_workers(1)
            return super().run(function, *args, **kwargs)

    def scatter(
        self, data: Any, workers: Any = None, broadcast: Any = False, direct: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Scatter as dask does, but always through the scheduler, which knows what workers are about to go."""
        if isinstance(timeout := kwargs.get("timeout"), (int, float)) and not self.asynchronous:
            self.wait_for_workers(1, timeout)
        return super().scatter(data, workers, broadcast, False, *args, **kwargs)  # type: ignore[no-untyped-call]

    def _check_room(self, workers: int) -> None:
        self._jobs.check_room(workers)

    def _check(self) -> None:
        if self.status == "running":  # and not while it connects again
            self._jobs.adapt(self._call_handler)

    def _on_failure(self) -> None:
        self._ask(lambda: self._call_handler("fail", message=self._failure))
        self._jobs.cancel()

    def _look(self, workers: Nodes | Jobs, scheduler: Popen[bytes]) -> None:
        super()._look(workers, scheduler)
        if self.status == "closed":  # also by dask itself, as in `shutdown`
            self._jobs.close()

    def _call_handler(self, name: str, **arguments: object) -> Any:
        """Return None if the scheduler does not answer. A handler's own error is raised, as it would recur."""
        with suppress(OSError, asyncio.TimeoutError, asyncio.CancelledError):
            return self.sync(getattr(self.scheduler, f"slurmkit_{name}"), **arguments)  # type: ignore[no-untyped-call]
        return None
