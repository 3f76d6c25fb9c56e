"""The program that starts one node's dask workers, each under a nanny that restarts it."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import os
import signal
import sys
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import dask
from distributed import Client, Event, Nanny

from slurmkit.context import INDEX_VARIABLE, here
from slurmkit.host.environment import assign
from slurmkit.notation.sizes import format_bytes
from slurmkit.pool.agent.share import changed, node_name, task_variables, worker_environment
from slurmkit.pool.dask_cluster.memory import LEAST_WORKER_BYTES
from slurmkit.pool.dask_cluster.no_http import NoHttp
from slurmkit.pool.dask_cluster.nodes import LOOK_SECONDS
from slurmkit.pool.dask_cluster.scheduler import CLOSING
from slurmkit.pool.dask_cluster.scratch import new_tag, scratch_folder
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements.address import source_towards
from slurmkit.pool.placements.cleanup import clean_up_from_a_node
from slurmkit.pool.placements.local import count_workers
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.worker_jobs import own_name
from slurmkit.pool.signals import survive_warning_signals
from slurmkit.pool.transport.dask_setup import NOWHERE, Contact, security_of
from slurmkit.sizing.memory import memory_share
from slurmkit.sizing.threads import thread_variables
from slurmkit.slurm.time_left import time_left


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


def _make_nannies(
    contact: Contact, name: str, options: Options, variables: Mapping[str, str] | None, scratch: str
) -> list[Nanny]:
    count, memory_bytes = _size(options)
    resources = {"CPU": options.threads_per_worker, "MEMORY": memory_bytes}
    if options.gpus_per_worker:
        resources["GPU"] = math.ceil(options.gpus_per_worker)
    # Without an address, dask would look for a route to the internet.
    security, address = security_of(contact), source_towards(contact.address)
    environments = _environments(options, count, memory_bytes)
    if variables is not None:
        assign({**variables, **task_variables(os.environ, options.threads_per_worker)})
    return [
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
            plugins=[NoHttp()],
        )
        for index, environment in enumerate(environments)
    ]


def _connect(contact: Contact) -> Client:
    return Client(contact.url, security=security_of(contact), asynchronous=True, set_as_default=False)


async def _wait_for_loss(client: Client) -> None:
    while client.status == "running":
        await asyncio.sleep(LOOK_SECONDS)


async def _serve(client: Client, nannies: Sequence[Nanny], on_ready: Callable[[], Awaitable[object]]) -> bool:
    """Run the workers until they end or are told to, and return whether the scheduler was lost."""
    closing = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, closing.set)
    client.subscribe_topic(CLOSING, lambda _: closing.set())
    await asyncio.gather(*nannies)
    # Workers that lose their scheduler would wait for their tasks.
    loss = asyncio.ensure_future(_wait_for_loss(client))
    loss.add_done_callback(lambda _: closing.set())
    try:
        await on_ready()
        all_ended = asyncio.gather(*(nanny.finished() for nanny in nannies))
        all_ended.add_done_callback(lambda _: closing.set())
        await closing.wait()
        return loss.done()
    finally:
        loss.cancel()
        # A nanny warns as it kills a worker that is slow to exit, although nothing is lost by now.
        logging.getLogger("distributed.nanny").setLevel(logging.ERROR)
        await client.close()
        await asyncio.gather(*(nanny.close() for nanny in nannies))


def _prepare(contact_text: str, options_text: str) -> tuple[Contact, Options]:
    survive_warning_signals(ignore=True)
    dask.config.set({"distributed.worker.http.routes": []})
    return Contact(*json.loads(contact_text)), Options(**json.loads(options_text))


def run_workers(
    name: str, tag: str, ready_event: str, contact_text: str, options_text: str, variables_text: str
) -> None:
    """Run one node's dask workers. `variables_text` has those of the whole job, or is null if this is no step."""
    contact, options = _prepare(contact_text, options_text)

    async def serve(scratch: str) -> None:
        nannies = _make_nannies(contact, name, options, json.loads(variables_text), scratch)
        async with _connect(contact) as client:
            await _serve(client, nannies, Event(ready_event, client).set)

    with scratch_folder(tag) as scratch:
        asyncio.run(serve(scratch))


async def _join(scheduler: Any, name: str) -> None:
    left = await asyncio.to_thread(time_left)
    try:
        await scheduler.slurmkit_join(name=name, seconds_left=math.inf if left is None else left.total_seconds())
    except OSError as error:
        raise WorkerStartError(
            f"The driver cannot reach dask's workers on {node_name()}: {error}. "
            "Check for a firewall, or use an Executor, whose workers do not listen."
        ) from None


async def _serve_job(contact: Contact, options: Options) -> None:
    name, memory_bytes = own_name(os.environ), memory_share(here()) // (options.max_workers or 1)
    if not options.memory_bytes and memory_bytes < LEAST_WORKER_BYTES:
        raise WorkerStartError(
            f"A dask worker needs {format_bytes(LEAST_WORKER_BYTES)}, but this job has {format_bytes(memory_bytes)} "
            "for each. Give memory_per_worker."
        )
    try:
        with dask.config.set({"distributed.comm.timeouts.connect": contact.connect_seconds}):
            client = await _connect(contact)
    except OSError as error:
        raise WorkerStartError(contact.describe_unreachable(error.__cause__ or error)) from None
    may_be_lost = False
    try:
        async with client:
            if await client.scheduler.slurmkit_admit(name=name):
                # So that a job which is cancelled as it starts still deletes its files.
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                with scratch_folder(new_tag()) as scratch:
                    nannies = _make_nannies(contact, name, options, None, scratch)
                    may_be_lost = await _serve(client, nannies, lambda: _join(client.scheduler, name))
    except Exception:
        may_be_lost = True
        raise
    finally:
        if may_be_lost:
            clean_up_from_a_node(contact)


def run_job(contact_text: str, options_text: str) -> None:
    """Run the dask workers of a job that the cluster has submitted."""
    contact, options = _prepare(contact_text, options_text)
    try:
        asyncio.run(_serve_job(contact, options))
    except WorkerStartError as error:
        sys.exit(str(error))
