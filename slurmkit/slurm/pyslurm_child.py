"""What runs in pyslurm's own process. Standard input is a socket, with a line of JSON for each question and answer."""

from __future__ import annotations

import contextlib
import json
import socket
import sys
from typing import Any

from slurmkit.slurm.commands import installed_release

IDLE_SECONDS = 60  # after which it gives its memory back; the next question starts another
FIELDS = {
    "jobs": "id name user_name user_id state state_reason partition allocated_nodes cpus batch_host submit_time "
    "start_time end_time time_limit array_id array_task_id array_tasks_waiting heterogeneous_id "
    "heterogeneous_offset requeue_count is_batch_job standard_output",
    "steps": "id name allocated_nodes cpus ntasks srun_host srun_process_id",
    "nodes": "name hostname address state total_cpus threads_per_core real_memory",
}


def _read(record: Any, field: str) -> Any:
    try:
        return getattr(record, field)
    except UnicodeDecodeError as error:  # a name need not be UTF-8
        return error.object.decode(errors="surrogateescape")


def _load(pyslurm: Any, kind: str, job_id: int | None) -> Any:
    try:
        if kind == "steps":
            job = pyslurm.Job.load(job_id)  # for an array's id, any one of its tasks
            return (job.steps if job.id == job_id else pyslurm.JobSteps.load_all().get(job_id, {})).values()
        if kind == "nodes":
            return pyslurm.Nodes.load().values()
        return [pyslurm.Job.load(job_id)] if job_id else pyslurm.Jobs.load().values()
    except pyslurm.RPCError as error:
        if "Invalid job id" not in str(error):
            raise
        return []


def serve() -> None:
    """Any failure ends this process, and the parent goes on with Slurm's commands."""
    import pyslurm

    year, month = map(int, pyslurm.__version__.split(".")[:2])
    if f"{year}.{month:02}" != installed_release():
        sys.exit("this pyslurm is for another release of Slurm")
    connection = socket.socket(fileno=0)
    connection.settimeout(IDLE_SECONDS)
    connection.sendall(b"\n")  # to say that it has loaded
    with contextlib.suppress(socket.timeout):
        for line in connection.makefile("rb"):
            kind, job_id = json.loads(line)
            records = _load(pyslurm, kind, job_id)
            rows = [{field: _read(record, field) for field in FIELDS[kind].split()} for record in records]
            connection.sendall(json.dumps(rows).encode() + b"\n")
