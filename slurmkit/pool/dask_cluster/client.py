"""A dask client whose cluster ends with it, and whose futures fail if the cluster loses its workers for good."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Event

from slurmkit.pool.dask_cluster.nodes import LOOK_SECONDS, Nodes
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.remote import START_SECONDS
from slurmkit.pool.wire.channel import start_thread


class ClusterClient(Client):
    end_cluster: Callable[[], object] | None = None
    _failure: str | None = None
    _looks_without_workers = 0  # a count, so that the time for which the job is suspended does not count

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
        raise WorkerStartError(self._failure)

    def keep_workers(self, nodes: Nodes) -> None:
        """Wait for the workers, and from then on replace the nodes' programs that end."""
        nodes.wait_until_ready(lambda name, seconds: Event(name, self).wait(seconds))
        self.scheduler_info()  # so that its repr counts them
        look = weakref.WeakMethod(self._look)  # a client that is dropped still ends its cluster

        def watch() -> None:
            while not nodes.is_closed:
                (look() or (lambda _: None))(nodes)
                time.sleep(LOOK_SECONDS)

        start_thread(
            "dask-nodes", watch, lambda error: logger.error(f"dask's workers are no longer watched: {error!r}")
        )

    def _is_ending(self, nodes: Nodes) -> bool:
        return nodes.is_closed or self.status in ("closing", "closed")

    def _look(self, nodes: Nodes) -> None:
        try:
            if not self._failure and not self._is_ending(nodes):
                self._check(nodes)
        except WorkerStartError as error:
            if not self._is_ending(nodes):
                self._failure = f"dask_client() has lost its workers: {error}. Close this client, and make another"
                logger.error(self._failure)
        if self._failure and self.loop:  # at each look, for the futures that are made later
            with suppress(RuntimeError):  # its event loop has closed
                self.loop.add_callback(self._fail_waiting_futures)

    def _check(self, nodes: Nodes) -> None:
        nodes.replace_ended(lambda name: bool(self._ask(Event(name, self).is_set)))
        self._looks_without_workers = 0 if self._ask(self.nthreads) else self._looks_without_workers + 1
        if self._looks_without_workers * LOOK_SECONDS > START_SECONDS:
            self._looks_without_workers = 0
            if not nodes.are_suspended():
                raise WorkerStartError(f"none has been connected for {START_SECONDS} s, as when a node hangs")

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
