"""The program of a worker job or step: it starts an agent and connects it to the driver."""

from __future__ import annotations

import asyncio
import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from slurmkit.context import here
from slurmkit.pool.agent.agent import Agent
from slurmkit.pool.agent.gpus import too_many_gpus, workers_for_gpus
from slurmkit.pool.agent.process import SIGNAL_SECONDS, WorkerProcess
from slurmkit.pool.agent.share import changed, node_name, task_variables, worker_environment
from slurmkit.pool.placements.cleanup import clean_up_from_a_node
from slurmkit.pool.placements.footprint import AGENT_BYTES, fit_memory
from slurmkit.pool.placements.signal_relay import SignalRelay, SignalStep
from slurmkit.pool.placements.worker_jobs import own_name
from slurmkit.pool.transport.agent import DriverConnection, UnreachableError
from slurmkit.pool.transport.dask_setup import Contact, load_dask
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import Close, Closed, Greeting, Order, Share, WorkerSettings
from slurmkit.sizing.gpus import gpus
from slurmkit.sizing.memory import memory_share
from slurmkit.slurm.signals import reaches_every_process

SETTINGS = "settings.json"


class NodeSettings(NamedTuple):
    """What the driver leaves in the pool's folder for every agent."""

    contact: Contact
    threads: int
    memory_bytes: int | None  # of each worker
    gpus: float | None  # of each worker
    fits_memory: bool  # whether to start fewer workers than would fill the memory while idle
    taken_bytes: dict[str, int]  # by node: what the driver uses of the job's memory
    drivers_step: dict[str, int]  # by node: the process at the top of it, if the workers are in the same job
    variables: dict[str, str]


def _end(problem: str) -> NoReturn:
    """The workers end by themselves once they are orphans."""
    with suppress(OSError):
        sys.stderr.write(f"{problem}\n")
        sys.stderr.flush()
    os._exit(1)


def _read_settings(folder: str) -> NodeSettings:
    try:
        fields = json.loads(Path(folder, SETTINGS).read_text())
    except OSError as error:
        _end(f"{error}\nEither the driver has ended, or SLURMKIT_POOL_DIR must name a directory that nodes share.")
    return NodeSettings(**fields | {"contact": Contact(*fields["contact"])})


def _count_workers(most: int, settings: NodeSettings, node: str, memory_bytes: int) -> tuple[int, str]:
    if settings.gpus and not (most := min(most, workers_for_gpus(gpus(), settings.gpus))):
        _end(str(too_many_gpus(settings.gpus, f"the workers' step or job on {node}", gpus())))
    if settings.memory_bytes:
        return max(min(most, memory_bytes // settings.memory_bytes), 1), ""
    if settings.fits_memory:
        return fit_memory(most, memory_bytes, AGENT_BYTES + settings.taken_bytes.get(node, 0))
    return most, ""


def _start(process: WorkerProcess) -> None:
    if failed := process.start():
        _end(process.close().stderr.decode(errors="replace") + failed.cause)


def run_job(folder: str, workers: str, job_set: str, size: str) -> None:
    """`size` is that of each worker as JSON, or null for the pool's own."""
    settings = _read_settings(folder)
    if fields := json.loads(size):
        cpus, memory_bytes, gpus = fields
        settings = settings._replace(threads=cpus, memory_bytes=memory_bytes, gpus=gpus)
    asyncio.run(_serve(settings, own_name(os.environ), int(workers), int(job_set)))


def run_step(folder: str, name: str, most_workers: str) -> None:
    asyncio.run(_serve(_read_settings(folder), name, int(most_workers), job_set=None))


async def _serve(settings: NodeSettings, name: str, most_workers: int, job_set: int | None) -> NoReturn:
    began = time.monotonic() - time.process_time()
    relay = SignalRelay()
    contact, job = settings.contact, here().job
    os.environ.update(settings.variables)
    environ, node = dict(os.environ), node_name()
    memory_bytes = memory_share(here())
    workers, shortage = _count_workers(most_workers, settings, node, memory_bytes)
    changes = worker_environment(workers, settings.threads, settings.memory_bytes, settings.gpus)
    slurm_signals_workers = reaches_every_process(environ)

    def environment(worker: int, share: Share | None) -> dict[str, str]:
        for_srun = task_variables(environ, share.cpus if share else settings.threads)
        return changed(environ, {**for_srun, **changes(worker, share)})

    connection = DriverConnection(contact, name)
    agent = Agent(
        workers,
        environment=environment,
        settings=WorkerSettings(slurm_signals_workers),
        on_reply=connection.send,
        on_usage=connection.send,
        on_error=connection.fail,
        other_steps=[settings.drivers_step[node]] if node in settings.drivers_step else [],
    )
    relay.forward_to(agent.pids)
    starters = [threading.Thread(target=_start, args=(process,)) for process in agent.processes]
    if job_set is None:
        relay.link_to_driver(slurm_signals_workers)
    elif job_id := job.number("SLURM_JOB_ID"):
        step = SignalStep(job_id, environ, relay.pass_on)
        starters.append(threading.Thread(target=step.start, kwargs={"is_in_batch_step": True}))
    for starter in starters:
        starter.start()
    security: Any = load_dask(contact)  # slow, so the workers start meanwhile
    for starter in starters:
        starter.join()

    def greeting() -> Greeting:
        end = job.number("SLURM_JOB_END_TIME")
        return Greeting(
            node=node,
            workers=workers,
            cpus=job.number("SLURM_CPUS_ON_NODE") or workers * settings.threads,
            age_seconds=time.monotonic() - began,
            seconds_left=end - time.time() if end else None,
            shortage=shortage,
            memory_bytes=memory_bytes,
            gpus=gpus(),
            job_set=job_set or 0,
        )

    def on_message(message: Order | Close) -> None:
        if isinstance(message, Close):
            start_thread("close", lambda: connection.send(Closed(agent.close())), connection.fail)
        else:
            agent.handle(message)

    try:
        await connection.serve(security, greeting, on_message)
    except UnreachableError as error:
        _end(contact.describe_unreachable(error))
    except BaseException as error:
        _end(repr(error))
    for process in agent.processes:
        process.is_stopped = True
        process.kill()
    time.sleep(SIGNAL_SECONDS)  # if this job is being cancelled, there is nothing to clean up
    clean_up_from_a_node(contact)
    _end("The connection to the driver was lost.")
