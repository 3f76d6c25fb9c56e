"""A plugin for dask's workers. Each of them imports this module, so it has nothing else."""

from typing import Any

from distributed import WorkerPlugin

from slurmkit.pool.transport.dask_setup import close_http_server


class NoHttp(WorkerPlugin):
    def setup(self, worker: Any) -> None:
        close_http_server(worker)
