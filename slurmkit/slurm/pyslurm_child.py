"""Run as a script by from_pyslurm.py: one question as JSON on stdin, and its answer as the last line of stdout."""

from __future__ import annotations

import json
import sys
from typing import Any

FIELDS = {
    "jobs": "id name user_name user_id state state_reason partition allocated_nodes cpus batch_host submit_time "
    "start_time end_time time_limit array_id array_task_id array_tasks_waiting heterogeneous_id "
    "heterogeneous_offset",
    "steps": "id name allocated_nodes cpus ntasks srun_host srun_process_id",
    "nodes": "name hostname address state total_cpus threads_per_core real_memory",
}


def _read(record: Any, field: str) -> Any:
    try:
        return getattr(record, field)
    except UnicodeDecodeError as error:  # a name need not be UTF-8
        return error.object.decode(errors="surrogateescape")


def _answer(kind: str, job_id: int | None, release: list[int] | None) -> list[dict[str, Any]]:
    import pyslurm

    if release and [int(part) for part in pyslurm.__version__.split(".")[:2]] != release:
        sys.exit(f"pyslurm {pyslurm.__version__} does not fit Slurm {release[0]}.{release[1]:02}")
    try:
        if kind == "steps":
            job = pyslurm.Job.load(job_id)  # for an array's id, any one of its tasks
            records = (job.steps if job.id == job_id else pyslurm.JobSteps.load_all().get(job_id, {})).values()
        elif kind == "nodes":
            records = pyslurm.Nodes.load().values()
        else:
            records = [pyslurm.Job.load(job_id)] if job_id else pyslurm.Jobs.load().values()
    except pyslurm.RPCError as error:
        if "Invalid job id" not in str(error):
            raise
        records = []
    return [{field: _read(record, field) for field in FIELDS[kind].split()} for record in records]


if __name__ == "__main__":
    question = json.load(sys.stdin)
    sys.path[:] = question.pop("path")
    sys.stdout.write("\n" + json.dumps(_answer(**question)))
