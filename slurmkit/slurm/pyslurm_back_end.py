"""The back end that asks through pyslurm. What pyslurm cannot tell comes from scontrol."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import MIB
from slurmkit.notation.times import from_epoch
from slurmkit.slurm.commands import TIMEOUT_SECONDS
from slurmkit.slurm.pyslurm_process import PyslurmProcess
from slurmkit.slurm.records import Job, Node, Step, in_order, node_states
from slurmkit.slurm.scontrol import CommandBackEnd


def _job(row: dict[str, Any]) -> Job:
    minutes = row["time_limit"]
    never_ends = not isinstance(minutes, int) and (row["end_time"] or 0) > time.time()  # as scontrol has it
    return Job(
        job_id=row["id"],
        name=row["name"] or "",
        user=row["user_name"] or str(row["user_id"]),
        user_id=row["user_id"],
        state=row["state"],
        reason=None if row["state_reason"] in (None, "None") else row["state_reason"].replace(" ", "_"),
        partition=row["partition"] or "",
        nodes=tuple(expand_hostlist(row["allocated_nodes"] or "")),
        total_cpus=row["cpus"],
        batch_host=row["batch_host"],
        submit_time=from_epoch(row["submit_time"]),
        start_time=from_epoch(row["start_time"]),
        end_time=None if never_ends else from_epoch(row["end_time"]),
        time_limit=timedelta(minutes=minutes) if isinstance(minutes, int) else None,
        array_job_id=row["array_id"],
        # pyslurm gives None for 0, here and in the offset.
        array_task_id=(row["array_task_id"] or 0) if row["array_id"] and not row["array_tasks_waiting"] else None,
        het_job_id=row["heterogeneous_id"],
        het_job_offset=(row["heterogeneous_offset"] or 0) if row["heterogeneous_id"] else None,
        restarts=row["requeue_count"] or 0,
        output_path=row["standard_output"] if row["is_batch_job"] else None,
        account=row["account"],
    )


def _step(row: dict[str, Any]) -> Step:
    nodes = tuple(expand_hostlist(",".join(row["allocated_nodes"] or ())))
    srun = (row["srun_host"], row["srun_process_id"]) if row["srun_process_id"] else (None, None)
    return Step(str(row["id"]), row["name"], nodes, row["cpus"], row["ntasks"], *srun)


def _node(row: dict[str, Any]) -> Node:
    names = row["name"], row["hostname"] or row["name"], row["address"] or row["name"]
    return Node(*names, node_states(row["state"]), row["total_cpus"], row["threads_per_core"], row["real_memory"] * MIB)


class PyslurmBackEnd(CommandBackEnd):
    def __init__(self, process: PyslurmProcess, timeout: float = TIMEOUT_SECONDS) -> None:
        super().__init__(timeout)
        self._process = process

    def _load(self, kind: str, job_id: int | None = None) -> list[dict[str, Any]]:
        return self._process.load(kind, job_id, self._timeout / 2)  # the rest is for the commands, if pyslurm hangs

    def jobs(self, job_id: str | None = None, *, layouts: bool = True) -> list[Job]:
        # pyslurm's layouts are empty or count cores, and it takes no id such as 12_3.
        if layouts or (job_id and not job_id.isdigit()):
            return super().jobs(job_id)
        jobs = [_job(row) for row in self._load("jobs", int(job_id) if job_id else None)]
        if job_id and any(int(job_id) in (job.array_job_id, job.het_job_id) for job in jobs):
            return super().jobs(job_id)  # pyslurm gives one record, even for an id that stands for several
        return sorted(jobs, key=lambda job: job.job_id)

    def steps(self, job: Job) -> list[Step]:
        steps = [_step(row) for row in self._load("steps", job.job_id)]
        # pyslurm tells neither a numbered step's memory nor its GPUs, and keeps only one of the steps that wait.
        if any(step.is_numbered or step.step == "pending" for step in steps):
            return super().steps(job)
        return in_order(steps)

    def nodes(self) -> list[Node]:
        return [_node(row) for row in self._load("nodes")]
