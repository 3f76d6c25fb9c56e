"""The back end that asks through pyslurm.

pyslurm runs in a child process: importing it can end the process or change how it loads libraries, and its calls
have no time limit. What it cannot tell comes from scontrol.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import MIB
from slurmkit.slurm.commands import installed_version, run
from slurmkit.slurm.from_commands import CommandBackEnd
from slurmkit.slurm.records import ON_NODES, Job, Node, Step, in_order, moment, node_states
from slurmkit.slurm.scontrol_text import Identity

TIMEOUT_SECONDS = 15.0


class PyslurmError(SlurmkitError):
    """pyslurm gave no answer. Slurm's commands still may."""


def _job(row: dict[str, Any]) -> Job:
    minutes = row["time_limit"]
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
        submit_time=moment(row["submit_time"]),
        start_time=moment(row["start_time"]),
        end_time=moment(row["end_time"]) if minutes or row["state"] not in ON_NODES else None,
        time_limit=timedelta(minutes=minutes) if isinstance(minutes, int) else None,
        array_job_id=row["array_id"],
        # pyslurm gives None for 0, here and in the offset.
        array_task_id=(row["array_task_id"] or 0) if row["array_id"] and not row["array_tasks_waiting"] else None,
        het_job_id=row["heterogeneous_id"],
        het_job_offset=(row["heterogeneous_offset"] or 0) if row["heterogeneous_id"] else None,
    )


def _step(row: dict[str, Any]) -> Step:
    nodes = tuple(expand_hostlist(",".join(row["allocated_nodes"])))
    srun = (row["srun_host"], row["srun_process_id"]) if row["srun_process_id"] else (None, None)
    return Step(str(row["id"]), row["name"], nodes, row["cpus"], row["ntasks"], *srun)


def _node(row: dict[str, Any]) -> Node:
    names = row["name"], row["hostname"] or row["name"], row["address"] or row["name"]
    return Node(*names, node_states(row["state"]), row["total_cpus"], row["threads_per_core"], row["real_memory"] * MIB)


class PyslurmBackEnd:
    def __init__(self) -> None:
        self._commands = CommandBackEnd()
        try:
            self._release: tuple[int, int] | None = installed_version()
        except SlurmCommandError:
            self._release = None

    def _ask(self, kind: str, job_id: int | None = None) -> list[dict[str, Any]]:
        question = json.dumps({"kind": kind, "job_id": job_id, "release": self._release, "path": [*map(str, sys.path)]})
        child = [sys.executable, str(Path(__file__).with_name("pyslurm_child.py"))]
        try:
            return list(json.loads(run(child, stdin=question, timeout=TIMEOUT_SECONDS).rpartition("\n")[2]))
        except (SlurmCommandError, ValueError) as error:
            raise PyslurmError(f"pyslurm gave no answer: {error}") from None

    def jobs(self, job_id: str | None = None) -> list[Job]:
        jobs = [_job(row) for row in self._ask("jobs", int(job_id))] if job_id and job_id.isdigit() else []
        # Job.load gives one record, even for an id that stands for several.
        if not (job_id and job_id.isdigit()) or any(job.array_job_id or job.het_job_id for job in jobs):
            jobs = [job for job in map(_job, self._ask("jobs")) if not job_id or job.answers_to(job_id)]
        return sorted(self._with_layouts(jobs, job_id), key=lambda job: job.job_id)

    def _with_layouts(self, jobs: list[Job], job_id: str | None) -> list[Job]:
        """pyslurm's own layout is empty in 24.11.0, and elsewhere counts cores where scontrol counts CPUs."""
        if not any(job.state in ON_NODES for job in jobs):
            return jobs
        known = {j.job_id: Identity(j.name, j.user_id, int(j.submit_time.timestamp())) for j in jobs if j.submit_time}
        shown = {job.job_id: job for job in self._commands.jobs(job_id, lambda: known)}
        return [
            dataclasses.replace(job, layout=other.layout, sluid=other.sluid)
            if (other := shown.get(job.job_id)) and other.nodes == job.nodes
            else job
            for job in jobs
        ]

    def steps(self, job: Job) -> list[Step]:
        rows = self._ask("steps", job.job_id)
        steps = [_step(row) for row in rows if row["id"] != "pending"]
        if len(steps) < len(rows):  # pyslurm keeps steps by id, and all that wait have the same one
            steps += [step for step in self._commands.steps(job) if step.step is None]
        return in_order(steps)

    def nodes(self) -> list[Node]:
        return [_node(row) for row in self._ask("nodes")]
