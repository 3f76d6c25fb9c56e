"""A dask client whose cluster ends with it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from subprocess import Popen
from typing import Any

from distributed import Client, Event

from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.dask_cluster.node import ready_event
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.placements.remote import START_SECONDS

LOOK_SECONDS = 0.5


class ClusterClient(Client):
    end_cluster: Callable[[], object] | None = None

    @property
    def dashboard_link(self) -> None:
        """There is no dashboard. dask's own property would raise, also as a notebook shows the client."""

    def close(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().close(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            if self.end_cluster:
                self.end_cluster()


def wait_for_nodes(client: Client, nodes: Mapping[str, Popen[bytes]]) -> None:
    """Until each node's program has started all its workers."""
    deadline = time.monotonic() + START_SECONDS
    for name in nodes:
        while not Event(ready_event(name), client).wait(LOOK_SECONDS):
            for other, process in nodes.items():
                if process.poll() is not None:
                    cause = f"their program {describe_exit(process.returncode)}, and said why on stderr"
                    raise WorkerStartError(f"dask's workers cannot start on {other}: {cause}")
            if time.monotonic() > deadline:
                raise WorkerStartError(f"dask's workers on {name} did not connect in {START_SECONDS} s")
    client.scheduler_info()  # so that its repr counts them
