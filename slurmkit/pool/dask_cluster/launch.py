"""Starting the cluster's processes, and ending them."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from slurmkit.context import here
from slurmkit.context.allocation import Allocation, allocation
from slurmkit.context.clean_env import clean_env
from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.host.interpreter import python_command
from slurmkit.notation.sizes import format_bytes
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.agent.share import node_name, unpinned
from slurmkit.pool.dask_cluster.jobs import Jobs
from slurmkit.pool.dask_cluster.memory import SMALLEST_LIMIT_BYTES, memory_options
from slurmkit.pool.dask_cluster.nodes import STOP_SECONDS, NodeProgram, Nodes
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options, choose_placement
from slurmkit.pool.placements import worker_steps
from slurmkit.pool.placements.address import default_address, given_address
from slurmkit.pool.placements.cleanup import PoolFolder
from slurmkit.pool.placements.job_set import JobRequest
from slurmkit.pool.placements.local import count_gpu_workers
from slurmkit.pool.placements.worker_steps import JobPart, plan_workers
from slurmkit.pool.transport.dask_setup import Contact, security_of
from slurmkit.pool.transport.driver import require_dask, reserve_contact
from slurmkit.slurm import srun

if TYPE_CHECKING:
    from distributed import Client

    from slurmkit.pool.dask_cluster.client import ClusterClient

# As in a LocalCluster. A level under `distributed.logging` in the user's configuration comes first.
_QUIET = {"DASK_LOGGING__DISTRIBUTED": "warning"}


def _start_here(command: list[str], directory: str | None = None, **options: Any) -> subprocess.Popen[bytes]:
    """Start the command in a session of its own, since Ctrl-C is for the driver to handle."""
    return subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, start_new_session=True, **options)


def _address(options: Options, nodes: list[str] | None) -> str:
    """Choose where to listen. `nodes` are the workers', none if any may be, and None for this machine alone."""
    if options.address:
        return given_address(options.address)
    return "127.0.0.1" if nodes is None else default_address(nodes)


def _start_scheduler(address: str, where: str, undo: ExitStack) -> tuple[PoolFolder, Contact, subprocess.Popen[bytes]]:
    """Make the key, and start a scheduler that listens with it."""
    folder = PoolFolder()
    undo.callback(folder.close)
    ours, theirs = os.pipe()
    with open(ours, "rb") as ready, reserve_contact(folder.path, address) as contact:
        with open(theirs, "wb"):
            arguments = json.dumps(contact), str(theirs), str(os.getpid()), where
            command = python_command("slurmkit.pool.dask_cluster.scheduler", "run_scheduler", *arguments)
            process = _start_here(command, env={**_QUIET, **os.environ}, pass_fds=[theirs])
        undo.callback(srun.stop, [process], STOP_SECONDS)
        if not ready.readline():
            raise WorkerStartError(f"dask's scheduler {describe_exit(process.wait())}, and said why on stderr")
    return folder, contact, process


def _options_by_part(parts: Mapping[str, JobPart], options: Options) -> dict[str, Options]:
    """Return the options of each part that gets workers.

    Where GPUs are asked for, a node without enough gets plain ones, unless `max_workers` is given.
    """
    plan, threads = plan_workers(parts, options)
    return {
        name: replace(
            options,
            max_workers=options.max_workers and plan[name],
            threads_per_worker=threads,
            gpus_per_worker=options.gpus_per_worker if name in plan else 0,
        )
        for name in parts
        if name in plan or (options.gpus_per_worker and not options.max_workers)
    }


def _close_in(pid: int, cluster: ExitStack) -> None:
    if os.getpid() == pid:  # and not in a fork that exits
        cluster.close()


def _start_on_nodes(options: Options, job: Allocation | None, undo: ExitStack) -> ClusterClient:
    """Start a cluster on the nodes of `job`, or with None on this machine."""
    from slurmkit.pool.dask_cluster.client import NodesClient

    parts = worker_steps.parts_of(job, os.environ) if job else {}
    by_part = _options_by_part(parts, options) if parts else {}
    if not parts and options.gpus_per_worker:
        count_gpu_workers(options.gpus_per_worker)
    where = "allocation" if job else "local"
    _, contact, scheduler = _start_scheduler(_address(options, list(job.nodes) if job else None), where, undo)
    nodes = Nodes(contact, scheduler, job.job_id if job else None)
    undo.callback(nodes.close)
    env = _QUIET | (clean_env() if parts else dict(os.environ))
    for name, each in by_part.items():
        in_step = functools.partial(worker_steps.start, parts[name], log=None, env=env)
        nodes.add(NodeProgram(name, each, in_step, variables=worker_steps.whole_job_variables(os.environ)))
    if not parts:
        nodes.add(NodeProgram(node_name(), options, functools.partial(_start_here, env=env)))
    client = NodesClient(contact.url, security=security_of(contact))  # type: ignore[no-untyped-call]
    try:
        client.keep_workers(nodes, scheduler)
    except BaseException:
        client.close()
        raise
    return client


def _start_in_jobs(options: Options, undo: ExitStack) -> ClusterClient:
    from slurmkit.pool.dask_cluster.client import JobsClient

    request = JobRequest(options)
    request.sbatch += memory_options(request)
    request.environment = _QUIET | request.environment
    folder, contact, scheduler = _start_scheduler(_address(options, []), "jobs", undo)
    jobs = Jobs(options, request, folder, contact)
    undo.callback(jobs.close)
    client = JobsClient(contact.url, security=security_of(contact))  # type: ignore[no-untyped-call]
    client.keep_workers(jobs, scheduler)
    return client


def dask_client(
    threads_per_worker: int = 1,
    memory_per_worker: str | None = None,
    gpus_per_worker: float | None = None,
    *,
    where: str = "auto",
    max_workers: int | None = None,
    sbatch: Iterable[str] | None = None,
    linger: float | None = None,
    address: str | None = None,
) -> Client:
    """A `distributed.Client`, with workers on this machine, on every node of the current job, or in jobs of their own.

    The arguments are those of `Executor`. With where="jobs" it returns at once, and the cluster grows and shrinks with
    its work. Otherwise it returns when the workers have all started. They end when the client is closed, as by a `with`
    block, or when the program ends.
    """
    options = Options(
        max_workers=max_workers,
        sbatch=() if sbatch is None else sbatch,
        linger=linger,
        threads_per_worker=threads_per_worker,
        memory_per_worker=memory_per_worker,
        gpus_per_worker=gpus_per_worker,
        address=address,
    )
    if options.memory_bytes and options.memory_bytes < SMALLEST_LIMIT_BYTES:
        raise BadValueError(
            f"memory_per_worker={quoted(memory_per_worker)} must be {format_bytes(SMALLEST_LIMIT_BYTES)} or more, "
            "since an idle dask worker takes nearly that"
        )
    job = allocation()
    where = choose_placement(where, here(), job)
    require_dask("dask_client() needs")
    with ExitStack() as undo, unpinned():
        if where == "jobs":
            client = _start_in_jobs(options, undo)
        else:
            client = _start_on_nodes(options, job if where == "allocation" else None, undo)
        client.end_cluster = weakref.finalize(client, _close_in, os.getpid(), undo.pop_all())
    return client
