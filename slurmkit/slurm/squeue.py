"""Reading squeue, for the questions that `scontrol show job` could answer only by fetching and printing much more."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from slurmkit.model.job import ExitCode, Job, parse_display_id
from slurmkit.model.shape import Shape
from slurmkit.notation import whole_number
from slurmkit.notation.gres import parse_gres
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import parse_duration
from slurmkit.notation.tres import parse_tres
from slurmkit.slurm import columns
from slurmkit.slurm.columns import Column
from slurmkit.slurm.commands import TIMEOUT_SECONDS, Invocation, cluster_options


def _request(cells: Sequence[str]) -> Shape:
    node_range, task_count, cpus_per_task, memory, totals, constraint, *gres = map(columns.text, cells)
    nodes = whole_number(node_range.partition("-")[0]) or 1
    tasks = whole_number(task_count) or nodes
    tres = {"node": nodes, "cpu": tasks * (whole_number(cpus_per_task) or 1)}
    # MinMemory is for a node or for a CPU, and only the job's total tells which.
    if mib := (parse_slurm_memory(memory) or 0) // MIB:
        tres["mem"] = mib * (nodes if parse_tres(totals).get("mem", mib * nodes) == mib * nodes else tres["cpu"])
    for listed, times in zip(gres, (1, nodes, tasks, nodes)):
        for name, count in parse_gres(listed).items():
            if name != "cpu":
                tres[f"gres/{name}"] = max(tres.get(f"gres/{name}", 0), count * times)
    return replace(Shape.of_tres(tres), tasks=tasks, constraint=constraint)


# By the field of Job. squeue takes time to print each, so a caller names those that it needs.
COLUMNS = {
    "name": Column("Name"),
    "user": Column("UserName"),
    "user_id": Column("UserID", whole_number),
    "state": Column("State"),
    "reason": Column("Reason", columns.reason),
    "partition": Column("Partition"),
    "account": Column("Account", columns.text_or_none),
    "qos": Column("QOS", columns.text),
    "priority": Column("PriorityLong", whole_number),
    "submit_time": Column("SubmitTime", columns.moment),
    "end_time": Column("EndTime", columns.moment),
    "time_limit": Column("TimeLimit", parse_duration),
    "granted": Column("tres-alloc", columns.shape),
    "requested": Column(
        "NumNodes NumTasks cpus-per-task MinMemory tres-alloc Feature "
        "tres-per-job tres-per-node tres-per-task tres-per-socket",
        _request,
    ),
    "licenses": Column("Licenses", columns.text),
    "reservation": Column("Reservation", columns.text),
    "dependency": Column("Dependency", columns.text),
    "exit_code": Column("exit_code", ExitCode.parse),
    "is_batch": Column("BatchFlag", "0".__ne__),
    "script_path": Column("Command"),
    "directory": Column("WorkDir"),
    "nodes": Column("NodeList", lambda cell: tuple(expand_hostlist(columns.text(cell)))),
    "restarts": Column("RestartCnt", whole_number),
    "output_path": Column("STDOUT", columns.text_or_none),
    "error_path": Column("STDERR", columns.text),
    "steps_exit_code": Column("DerivedEC", ExitCode.parse),
}
_IDS = {"job_id": Column("JobID", whole_number), "display_id": Column("JobArrayID")}


def _read(fields: Sequence[str], selection: Sequence[str], cluster: str | None, timeout: float) -> list[Job]:
    wanted, mark = _IDS | {field: COLUMNS[field] for field in fields}, columns.new_mark()
    names = columns.column_names(wanted.values())
    argv = ["squeue", "--all", "--local", "--noheader", "--noconvert", *cluster_options(cluster), *selection]
    printed = Invocation([*argv, "-O", ",".join(f"{name}:{mark}" for name in names)], timeout, columns.PLAIN_OUTPUT)
    jobs = []
    for known in map(columns.row_reader(wanted, names), columns.iter_rows(printed.stream(), mark, len(names))):
        known.update(parse_display_id(known.pop("display_id")), cluster=cluster)
        jobs.append(Job.from_fields(known))
    return jobs


def jobs(
    *fields: str, states: Sequence[str] = ("all",), cluster: str | None = None, timeout: float = TIMEOUT_SECONDS
) -> list[Job]:
    """Return everyone's jobs in those states, by id, with their ids and the named `fields` filled in."""
    return _read(fields, ["--sort=i", f"--states={','.join(states)}"], cluster, timeout)


def parts_of(job_id: int, *fields: str, cluster: str | None) -> list[Job]:
    """Return one job, or the tasks of one array. Raises if the controller has forgotten it."""
    return _read(fields, ["--states=all", f"--jobs={job_id}"], cluster, TIMEOUT_SECONDS)


def _has_wrong_default(job: Job) -> bool:
    """Older releases show a task of an array with the default output of a plain job."""
    return bool(job.array_job_id) and job.output_path == job.error_path == f"{job.directory}/slurm-{job.job_id}.out"


def jobs_of_user(*fields: str, cluster: str | None) -> list[Job]:
    """Return this user's jobs. The tasks of an array that wait share one record."""
    found = _read(fields, ["--states=all", f"--user={os.getuid()}"], cluster, TIMEOUT_SECONDS)
    return [job.changed(output_path=None, error_path="") if _has_wrong_default(job) else job for job in found]


def own_jobs(*fields: str) -> dict[str, Job]:
    """Return this user's jobs on this machine's cluster, by `display_id`.

    Each task of an array has a record, as 12_3.
    """
    # By user, since squeue fails on an id that it has forgotten, and fetches every job when given several.
    found = _read(fields, ["--states=all", "--array", f"--user={os.getuid()}"], None, TIMEOUT_SECONDS)
    return {job.display_id: job for job in found}
