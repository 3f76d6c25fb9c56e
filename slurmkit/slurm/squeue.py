"""Reading squeue, for the questions that `scontrol show job` could answer only by fetching everyone's jobs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.gres import count_gres_gpus, gpu_types
from slurmkit.notation.sizes import parse_slurm_memory
from slurmkit.notation.times import parse_duration
from slurmkit.slurm.commands import OWN_CLUSTER, TIMEOUT_SECONDS, new_mark, parse_rows, run
from slurmkit.slurm.records import Identity, Request

SUSPENDED_STATES = ("SUSPENDED", "STOPPED")  # the second follows `scancel --signal=STOP`
HOLDING_STATES = "RUNNING,SUSPENDED,CONFIGURING,COMPLETING"  # in which a job uses up limits and licenses

_REQUEST_FIELDS = """JobArrayID HetJobID HetJobOffset UserName SubmitTime Partition Account QOS NumNodes NumTasks
    cpus-per-task MinMemory TimeLimit BatchFlag tres-per-job tres-per-node tres-per-task tres-per-socket tres-alloc
    Feature Reservation Name WorkDir""".split()


class QueueEntry(NamedTuple):
    """One of this user's jobs, or one task of an array, even if it has yet to start."""

    state: str
    reason: str
    array_job_id: str = ""
    script: str = ""


class QueuedJob(NamedTuple):
    """Anyone's job, in squeue's own words."""

    name: str  # as in 12, 12_3 or 12_[4-9%2]
    job_id: str = ""
    user: str = ""
    state: str = ""
    reason: str = ""
    partition: str = ""
    account: str = ""
    qos: str = ""
    priority: str = ""
    tres: str = ""
    licenses: str = ""
    dependency: str = ""
    exit_code: str = ""
    end_time: str = ""
    job_name: str = ""


_QUEUE_COLUMNS = dict(
    zip(
        QueuedJob._fields,
        """JobArrayID JobID UserName State Reason Partition Account QOS PriorityLong tres-alloc Licenses Dependency
        exit_code EndTime Name""".split(),
    )
)


def _rows(
    columns: list[str], *filters: str, cluster: Mapping[str, None], timeout: float = TIMEOUT_SECONDS
) -> list[list[str]]:
    mark = new_mark()
    argv = ["squeue", "--all", "--noheader", "--states=all", *filters, "-o", "".join(f"{c}{mark}" for c in columns)]
    return parse_rows(run(argv, timeout=timeout, variables={**cluster, "SLURM_TIME_FORMAT": "%s"}), mark, len(columns))


def identities(timeout: float = TIMEOUT_SECONDS, cluster: Mapping[str, None] | None = None) -> dict[int, Identity]:
    rows = _rows(["%A", "%U", "%V", "%j"], cluster=cluster or {}, timeout=timeout)
    return {int(job_id): Identity(name, int(uid), int(submitted)) for job_id, uid, submitted, name in rows}


def own_jobs() -> dict[str, QueueEntry]:
    """Each of this user's jobs that our own cluster remembers, by an id such as 12_3, in one call."""
    # By user, since squeue fails on an id that it has forgotten, and fetches every job when given several.
    rows = _rows(["%i", "%T", "%r", "%F", "%o"], "--array", f"--user={os.getuid()}", cluster=OWN_CLUSTER)
    return {job_id: QueueEntry(*fields) for job_id, *fields in rows}


def state_of(job_id: int) -> str:
    """Of a job on our own cluster. Empty if the controller does not list it."""
    rows = _rows(["%A", "%T"], f"--jobs={job_id}", cluster=OWN_CLUSTER)
    return next((state for found, state in rows if found == str(job_id)), "")


def _memory_bytes(row: dict[str, str], nodes: int, cpus: int) -> int | None:
    """MinMemory is for a node or for a CPU, and only the job's total tells which."""
    each, total = parse_slurm_memory(row["MinMemory"]), re.search(r"(?:^|,)mem=([^,]+)", row["tres-alloc"])
    if not each:
        return None
    return each * nodes if not total or parse_slurm_memory(total[1]) == each * nodes else each * cpus


def parse_request(cells: list[str]) -> Request:
    row = {key: "" if cell in ("(null)", "N/A") else cell for key, cell in zip(_REQUEST_FIELDS, cells)}
    nodes = whole_number(row["NumNodes"].partition("-")[0]) or 1
    tasks = whole_number(row["NumTasks"]) or nodes
    cpus = tasks * (whole_number(row["cpus-per-task"]) or 1)
    counts = {"tres-per-job": 1, "tres-per-node": nodes, "tres-per-task": tasks, "tres-per-socket": nodes}
    return Request(
        job_id=f"{row['HetJobID']}+{row['HetJobOffset']}" if whole_number(row["HetJobID"]) else row["JobArrayID"],
        user=row["UserName"],
        submitted=whole_number(row["SubmitTime"]) or 0,
        partition=row["Partition"],
        account=row["Account"],
        qos=row["QOS"],
        nodes=nodes,
        cpus=cpus,
        memory_bytes=_memory_bytes(row, nodes, cpus),
        gpus=max(count_gres_gpus(row[key]) * count for key, count in counts.items()),
        gpu_types=gpu_types(",".join(row[key] for key in counts)),
        time_limit=parse_duration(row["TimeLimit"]),
        constraint=row["Feature"],
        reservation=row["Reservation"],
        name=row["Name"],
        directory=row["WorkDir"],
        tasks=tasks,
        is_batch=row["BatchFlag"] != "0",
    )


def _named_rows(fields: Sequence[str], *options: str) -> list[list[str]]:
    mark = new_mark()
    columns = ",".join(f"{field}:{mark}" for field in fields)
    argv = ["squeue", "--all", "--noheader", *options, "--noconvert", "-O", columns]
    return parse_rows(run(argv, variables={"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}), mark, len(fields))


def requests() -> list[Request]:
    """Of every job that the controller remembers."""
    return [parse_request(cells) for cells in _named_rows(_REQUEST_FIELDS, "--states=all")]


def queue(states: str, *fields: str) -> list[QueuedJob]:
    """Everyone's jobs in those states. Only the named `fields` are filled in, since each takes squeue time to print."""
    names = ("name", *fields)
    rows = _named_rows([_QUEUE_COLUMNS[name] for name in names], "--local", "--sort=i", f"--states={states}")
    return [QueuedJob(**dict(zip(names, cells))) for cells in rows]
