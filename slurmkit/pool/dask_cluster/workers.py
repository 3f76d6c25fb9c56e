"""The program that starts one node's dask workers, each under a nanny that restarts it."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import os
import signal
import warnings
from collections.abc import Mapping
from typing import Any

import dask
from distributed import Client, Event, Nanny, WorkerPlugin

from slurmkit.context import here
from slurmkit.host.environment import assign
from slurmkit.notation.sizes import MIB, format_bytes
from slurmkit.pool.agent.share import changed, node_name, task_variables, worker_environment
from slurmkit.pool.dask_cluster.scheduler import CLOSING
from slurmkit.pool.dask_cluster.scratch import scratch_folder
from slurmkit.pool.options import Options
from slurmkit.pool.placements.address import source_towards
from slurmkit.pool.placements.local import count_workers
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.signals import survive_warning_signals
from slurmkit.pool.transport.dask_setup import NOWHERE, Contact, close_http_server, security_of
from slurmkit.pool.worker.main import INDEX_VARIABLE
from slurmkit.sizing.memory import memory_share
from slurmkit.sizing.threads import thread_variables

LEAST_WORKER_BYTES = 200 * MIB  # with less, a worker that imports NumPy and pandas pauses before it holds any data


class _NoHttp(WorkerPlugin):
    def setup(self, worker: Any) -> None:
        close_http_server(worker)


def _size(options: Options) -> tuple[int, int]:
    """The number of workers, and the memory limit of each."""
    with warnings.catch_warnings(record=True) as caught:  # they would point at our code, and name no node
        count, memory_bytes = count_workers(options), memory_share(here())
    for warning in caught:
        logger.warning(f"on {node_name()}, {warning.message}")
    if options.memory_bytes:
        return count, min(options.memory_bytes, memory_bytes)
    if (fit := max(memory_bytes // LEAST_WORKER_BYTES, 1)) < count:
        logger.warning(
            f"on {node_name()}, memory limits dask's workers to {fit} of {count}: there are "
            f"{format_bytes(memory_bytes)}, and each needs {format_bytes(LEAST_WORKER_BYTES)}. "
            "Ask Slurm for more with --mem, or raise threads_per_worker"
        )
        count = fit
    return count, memory_bytes // count


def _environments(options: Options, count: int, memory_bytes: int) -> list[dict[str, str]]:
    """What each worker adds to this process's environment. A nanny cannot unset a variable, so that is done here."""
    changes = worker_environment(count, options.threads_per_worker, memory_bytes, options.gpus_per_worker)
    assign({name: None for name, value in changes(0).items() if value is None})
    # Each of a dask worker's threads runs a task, so a task's libraries get one.
    return [
        changed({}, {**changes(index), **thread_variables(1, {}), INDEX_VARIABLE: str(index)}) for index in range(count)
    ]


async def _serve(
    contact: Contact, name: str, ready_event: str, options: Options, variables: Mapping[str, str] | None, scratch: str
) -> None:
    count, memory_bytes = _size(options)
    resources = {"CPU": options.threads_per_worker, "MEMORY": memory_bytes}
    if options.gpus_per_worker:
        resources["GPU"] = math.ceil(options.gpus_per_worker)
    # Without an address, dask would look for a route to the internet.
    security, address = security_of(contact), source_towards(contact.address)
    environments = _environments(options, count, memory_bytes)
    if variables is not None:
        assign({**variables, **task_variables(os.environ, options.threads_per_worker)})
    nannies = [
        Nanny(
            contact.url,
            name=f"{name}-{index}",
            host=address,
            security=security,
            nthreads=options.threads_per_worker,
            memory_limit=memory_bytes,
            resources=resources,
            env=environment,
            local_directory=scratch,
            death_timeout=contact.silence_seconds,
            dashboard=False,
            dashboard_address=NOWHERE,
            plugins=[_NoHttp()],
        )
        for index, environment in enumerate(environments)
    ]
    closing = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, closing.set)
    async with Client(contact.url, security=security, asynchronous=True, set_as_default=False) as client:
        client.subscribe_topic(CLOSING, lambda _: closing.set())
        await asyncio.gather(*nannies)
        await Event(ready_event, client).set()
        all_ended = asyncio.gather(*(nanny.finished() for nanny in nannies))
        all_ended.add_done_callback(lambda _: closing.set())
        await closing.wait()
        # A nanny warns as it kills a worker that is slow to exit, although nothing is lost by now.
        logging.getLogger("distributed.nanny").setLevel(logging.ERROR)
    await asyncio.gather(*(nanny.close() for nanny in nannies))


def run_workers(
    name: str, tag: str, ready_event: str, contact_text: str, options_text: str, variables_text: str
) -> None:
    """Run one node's dask workers. `variables_text` has those of the whole job, or is null if this is no step."""
    survive_warning_signals(ignore=True)
    dask.config.set({"distributed.worker.http.routes": []})
    contact, options = Contact(*json.loads(contact_text)), Options(**json.loads(options_text))
    with scratch_folder(tag) as scratch:
        asyncio.run(_serve(contact, name, ready_event, options, json.loads(variables_text), scratch))
