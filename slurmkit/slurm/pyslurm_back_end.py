"""Asking this machine's controller through pyslurm. What pyslurm cannot tell comes from scontrol."""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from slurmkit.model.job import ON_NODES, Job, Step, in_order
from slurmkit.model.resources import Node, Partition, Reservation, node_states
from slurmkit.notation.gres import parse_gres
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.sizes import MIB
from slurmkit.notation.times import from_epoch
from slurmkit.slurm.columns import reason
from slurmkit.slurm.commands import TIMEOUT_SECONDS
from slurmkit.slurm.pyslurm_process import PyslurmProcess
from slurmkit.slurm.scontrol import Controller

Row = Mapping[str, Any]
MOST_LAYOUTS_ASKED_SINGLY = 4  # beyond this, one scontrol for all jobs costs less
_MOST_LAYOUTS_KEPT = 100_000


def _count(value: object) -> int | None:
    """Return a limit, or None for pyslurm's word for no limit."""
    return value if isinstance(value, int) else None


def _minutes(value: object) -> timedelta | None:
    return timedelta(minutes=value) if isinstance(value, int) else None


def _job(row: Row) -> Job:
    time_limit, waiting = _minutes(row["time_limit"]), row["array_tasks_waiting"] or ""
    never_ends = not time_limit and (row["end_time"] or 0) > time.time()  # as scontrol has it
    # pyslurm gives None for 0, in a task's id and in a component's offset.
    task_id = int(waiting) if waiting.isdigit() else None if waiting else row["array_task_id"] or 0
    return Job.from_fields(
        {
            "job_id": row["id"],
            "name": row["name"] or "",
            "user": row["user_name"] or str(row["user_id"]),
            "user_id": row["user_id"],
            "state": row["state"],
            "reason": reason(row["state_reason"] or ""),
            "partition": row["partition"] or "",
            "nodes": tuple(expand_hostlist(row["allocated_nodes"] or "")),
            "total_cpus": row["cpus"],
            "batch_host": row["batch_host"],
            "submit_time": from_epoch(row["submit_time"]),
            "start_time": from_epoch(row["start_time"]),
            "end_time": None if never_ends else from_epoch(row["end_time"]),
            "time_limit": time_limit,
            "array_job_id": row["array_id"],
            "array_task_id": task_id if row["array_id"] else None,
            "waiting_tasks": waiting if task_id is None else "",
            "array_throttle": row["array_tasks_parallel"],
            "het_job_id": row["heterogeneous_id"],
            "het_job_offset": (row["heterogeneous_offset"] or 0) if row["heterogeneous_id"] else None,
            "restarts": row["requeue_count"] or 0,
            "output_path": row["standard_output"] if row["is_batch_job"] else None,
            "account": row["account"],
        }
    )


def _step(row: Row) -> Step:
    nodes = tuple(expand_hostlist(",".join(row["allocated_nodes"] or ())))
    srun = (row["srun_host"], row["srun_process_id"]) if row["srun_process_id"] else (None, None)
    return Step(str(row["id"]), row["name"], nodes, row["cpus"], row["ntasks"], *srun)


def _node(row: Row) -> Node:
    cores, why = row["sockets"] * (row["cores_per_socket"] or 0), row["reason"] or ""
    if why and row["reason_time"]:
        why += f" [{row['reason_user']}@{datetime.fromtimestamp(row['reason_time']).isoformat()}]"
    return Node(
        name=row["name"],
        hostname=row["hostname"] or row["name"],
        address=row["address"] or row["name"],
        states=node_states(row["state"]),
        reason=why,
        partitions=frozenset(row["partitions"]),
        features=frozenset(row["available_features"]),
        cpus=row["effective_cpus"] or row["total_cpus"],
        used_cpus=row["allocated_cpus"],
        cpus_per_core=max(row["total_cpus"] // cores, 1) if cores else 1,
        installed_mib=row["real_memory"] or 0,
        mib=(row["real_memory"] or 0) - (row["memory_reserved_for_system"] or 0),
        used_mib=row["allocated_memory"],
        gres=parse_gres(",".join(f"{name}:{count}" for name, count in row["configured_gres"].items())),
        owner=row["owner"] or "",
    )


def _access(lists: Mapping[str, Sequence[str]]) -> dict[str, frozenset[str]]:
    """Keep the lists that are set. pyslurm gives ALL for the others, even for a list of those who are denied."""
    return {kind: frozenset(names) for kind, names in lists.items() if names != ["ALL"]}


def _partition(row: Row) -> Partition:
    allowed = {"Groups": row["allowed_groups"], "Accounts": row["allowed_accounts"], "Qos": row["allowed_qos"]}
    return Partition(
        name=row["name"],
        is_default=row["is_default"],
        max_time=_minutes(row["max_time"]),
        default_time=_minutes(row["default_time"]),
        default_mib_per_cpu=_count(row["default_memory_per_cpu"]),
        default_mib_per_node=_count(row["default_memory_per_node"]),
        state=row["state"],
        min_nodes=_count(row["min_nodes"]),
        max_nodes=_count(row["max_nodes"]),
        max_mib_per_node=_count(row["max_memory_per_node"]),
        max_mib_per_cpu=_count(row["max_memory_per_cpu"]),
        max_cpus_per_node=_count(row["max_cpus_per_node"]),
        nodes=row["nodes"] or "",
        tier=row["priority_tier"] or 0,
        qos=row["qos"] or "",
        is_hidden=row["is_hidden"],
        is_root_only=row["is_root_only"],
        needs_reservation=row["requires_reservation"],
        gives_whole_nodes=row["oversubscribe"] == "EXCLUSIVE",
        allowed=_access(allowed),
        denied=_access({"Accounts": row["denied_accounts"], "Qos": row["denied_qos"]}),
    )


def _reservation(row: Row, cores_of_node: Mapping[str, int]) -> Reservation | None:
    start, end, nodes = (
        from_epoch(row["start_time"]),
        from_epoch(row["end_time"]),
        expand_hostlist(row["node_list"] or ""),
    )
    if not (start and end):
        return None
    return Reservation(
        name=row["name"],
        start=start,
        end=end,
        nodes=frozenset(nodes),
        flags=frozenset((row["flags"] or "").split(",")) - {""},
        users=frozenset(row["users"]),
        accounts=frozenset(row["accounts"]),
        has_whole_nodes=row["core_cnt"] >= sum(cores_of_node.get(name, 0) for name in nodes),
    )


def _run_of(job: Job) -> tuple[object, ...]:
    """What stays the same for as long as the job's layout does."""
    return job.job_id, job.submit_time, job.start_time, job.restarts, job.nodes, job.total_cpus


@dataclass
class _Layouts:
    """scontrol's record of each run that holds nodes. pyslurm's own layouts are empty, or count cores."""

    runs: dict[tuple[object, ...], Job] = field(default_factory=dict)
    change_often: bool = False  # then asking pyslurm first would only make the controller list every job twice

    def keep(self, jobs: Sequence[Job], *, are_all: bool) -> None:
        runs = {_run_of(job): job for job in jobs if job.state in ON_NODES}
        if are_all:
            self.change_often = bool(self.runs) and len(runs.keys() - self.runs.keys()) > MOST_LAYOUTS_ASKED_SINGLY
        if are_all or len(self.runs) > _MOST_LAYOUTS_KEPT:
            self.runs = {}
        self.runs.update(runs)

    def add_to(self, job: Job, mib_per_node: int | None) -> Job | None:
        """The job with its layout, or None if scontrol has yet to show it."""
        if job.state not in ON_NODES:
            return job
        if not (known := self.runs.get(_run_of(job))):
            return None
        # Newer releases can take memory from a job that runs.
        if mib_per_node and any(one.memory_bytes not in (0, mib_per_node * MIB) for one in known.layout.values()):
            return None
        return job.changed(layout=dict(known.layout), sluid=known.sluid)


_layouts: weakref.WeakKeyDictionary[PyslurmProcess, _Layouts] = weakref.WeakKeyDictionary()


class PyslurmController(Controller):
    def __init__(self, process: PyslurmProcess, timeout: float = TIMEOUT_SECONDS) -> None:
        super().__init__(timeout=timeout)
        self._process, self._layouts = process, _layouts.setdefault(process, _Layouts())

    def _load(self, kind: str, job_id: int | None = None) -> list[dict[str, Any]] | None:
        began = time.monotonic()
        rows = self._process.load(kind, job_id, self.timeout / 2)
        if rows is None:  # scontrol gets the rest of the time
            self.timeout -= time.monotonic() - began
        return rows

    def _jobs_by_scontrol(self, job_id: str | None, *, layouts: bool, details: bool = False) -> list[Job]:
        jobs = super().jobs(job_id, layouts=layouts, details=details)
        if layouts:
            self._layouts.keep(jobs, are_all=not job_id)
        return jobs

    def _job_rows(self, job_id: str | None) -> list[dict[str, Any]] | None:
        if job_id and not job_id.isdigit():  # pyslurm takes no id such as 12_3
            return None
        rows = self._load("jobs", int(job_id) if job_id else None)
        for row in rows or ():
            # It gives one record even for an id that stands for several, and does not name a federation's siblings.
            if row["federation_origin"] or (job_id and int(job_id) in (row["array_id"], row["heterogeneous_id"])):
                return None
        return rows

    def jobs(self, job_id: str | None = None, *, layouts: bool = True, details: bool = False) -> list[Job]:
        lists_new_layouts = layouts and not job_id and self._layouts.change_often
        if details or lists_new_layouts or (rows := self._job_rows(job_id)) is None:
            return self._jobs_by_scontrol(job_id, layouts=layouts, details=details)
        jobs = {row["id"]: _job(row) for row in sorted(rows, key=lambda row: row["id"])}
        if not layouts:
            return list(jobs.values())
        found = {row["id"]: self._layouts.add_to(jobs[row["id"]], row["memory_per_node"]) for row in rows}
        new = [number for number, job in found.items() if not job]
        if len(new) > MOST_LAYOUTS_ASKED_SINGLY:
            return self._jobs_by_scontrol(job_id, layouts=True)
        for number in new:
            shown = self._jobs_by_scontrol(str(number), layouts=True)
            found[number] = next((job for job in shown if job.job_id == number), None)
        return [job for number in jobs if (job := found[number])]

    def steps(self, job: Job, *, details: bool = False) -> list[Step]:
        rows = None if details else self._load("steps", job.job_id)
        if rows is None or any(row["id"] == "pending" for row in rows):  # it keeps only one of the steps that wait
            return super().steps(job, details=details)
        return in_order(map(_step, rows))

    def nodes(self, *, used_gres: bool = False) -> list[Node]:
        rows = None if used_gres else self._load("nodes")
        return super().nodes(used_gres=used_gres) if rows is None else [_node(row) for row in rows]

    def partitions(self) -> list[Partition]:
        rows = self._load("partitions")
        return super().partitions() if rows is None else [_partition(row) for row in rows]

    def reservations(self) -> list[Reservation]:
        if (rows := self._load("reservations")) is None:
            return super().reservations()
        cores = {node.name: node.cpus // node.cpus_per_core for node in self.nodes()} if rows else {}
        return sorted(filter(None, (_reservation(row, cores) for row in rows)), key=lambda one: one.start)
