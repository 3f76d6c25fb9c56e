"""Starting the cluster's processes, and ending them."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from slurmkit.context import here
from slurmkit.context.allocation import allocation
from slurmkit.context.clean_env import clean_env
from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.host.interpreter import python_command
from slurmkit.notation.sizes import MIB, format_bytes
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.agent.share import node_name, unpinned
from slurmkit.pool.dask_cluster.nodes import STOP_SECONDS, NodeProgram, Nodes
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options, choose_placement
from slurmkit.pool.placements import worker_steps
from slurmkit.pool.placements.address import default_address, given_address
from slurmkit.pool.placements.cleanup import PoolFolder
from slurmkit.pool.placements.local import count_gpu_workers
from slurmkit.pool.placements.worker_steps import JobPart, plan_workers
from slurmkit.pool.transport.dask_setup import Contact, security_of
from slurmkit.pool.transport.driver import require_dask, reserve_contact
from slurmkit.slurm import srun

if TYPE_CHECKING:
    from distributed import Client

SMALLEST_LIMIT_BYTES = 100 * MIB
# As in a LocalCluster. A level under `distributed.logging` in the user's configuration comes first.
_QUIET = {"DASK_LOGGING__DISTRIBUTED": "warning"}


def _start_here(command: list[str], directory: str | None = None, **options: Any) -> subprocess.Popen[bytes]:
    """Start the command in a session of its own, since Ctrl-C is for the driver to handle."""
    return subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, start_new_session=True, **options)


def _start_scheduler(contact: Contact, undo: ExitStack) -> subprocess.Popen[bytes]:
    ours, theirs = os.pipe()
    with open(ours, "rb") as ready:
        with open(theirs, "wb"):
            arguments = json.dumps(contact), str(theirs), str(os.getpid())
            command = python_command("slurmkit.pool.dask_cluster.scheduler", "run_scheduler", *arguments)
            process = _start_here(command, env={**_QUIET, **os.environ}, pass_fds=[theirs])
        undo.callback(srun.stop, [process], STOP_SECONDS)
        if not ready.readline():
            raise WorkerStartError(f"dask's scheduler {describe_exit(process.wait())}, and said why on stderr")
    return process


def _options_by_part(parts: Mapping[str, JobPart], options: Options) -> dict[str, Options]:
    """Return the options of each part that gets workers.

    Where GPUs are asked for, a node without enough gets plain ones.
    """
    plan, threads = plan_workers(parts, options)
    return {
        name: replace(
            options, threads_per_worker=threads, gpus_per_worker=options.gpus_per_worker if name in plan else 0
        )
        for name in parts
        if name in plan or options.gpus_per_worker
    }


def _close_in(pid: int, cluster: ExitStack) -> None:
    if os.getpid() == pid:  # and not in a fork that exits
        cluster.close()


def dask_client(
    threads_per_worker: int = 1,
    memory_per_worker: str | None = None,
    gpus_per_worker: float | None = None,
    *,
    address: str | None = None,
) -> Client:
    """A `distributed.Client`, with workers on every node of the current job or else on this machine.

    It returns when they have all started. They end when it is closed, as by a `with` block, or when the program ends.
    """
    options = Options(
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
    require_dask("dask_client() needs")
    from slurmkit.pool.dask_cluster.client import ClusterClient

    job = allocation()
    parts = worker_steps.parts_of(job, os.environ) if job and choose_placement("auto", here(), job) != "local" else {}
    by_part = _options_by_part(parts, options) if parts else {}
    if not parts and options.gpus_per_worker:
        count_gpu_workers(options.gpus_per_worker)
    host = given_address(address) if address else default_address(list(job.nodes)) if job and parts else "127.0.0.1"
    with ExitStack() as undo, unpinned():
        folder = PoolFolder()
        undo.callback(folder.close)
        with reserve_contact(folder.path, host) as contact:
            scheduler = _start_scheduler(contact, undo)
        nodes = Nodes(contact, scheduler, job.job_id if job and parts else None)
        undo.callback(nodes.close)
        env = _QUIET | (clean_env() if parts else dict(os.environ))
        for name, each in by_part.items():
            in_step = functools.partial(worker_steps.start, parts[name], log=None, env=env)
            nodes.add(NodeProgram(name, each, in_step, variables=worker_steps.whole_job_variables(os.environ)))
        if not parts:
            nodes.add(NodeProgram(node_name(), options, functools.partial(_start_here, env=env)))
        client = ClusterClient(contact.url, security=security_of(contact))  # type: ignore[no-untyped-call]
        try:
            client.keep_workers(nodes)
        except BaseException:
            client.close()
            raise
        client.end_cluster = weakref.finalize(client, _close_in, os.getpid(), undo.pop_all())
    return client
