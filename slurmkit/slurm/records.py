"""What the controller knows, in the same form from either back end."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Protocol

from slurmkit.errors import BadValueError, SlurmkitError, quoted

# A job in any other state holds no CPUs.
ON_NODES = frozenset({"RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "COMPLETING", "RESIZING", "SIGNALING"})


class UnknownJobError(SlurmkitError, LookupError):
    def __init__(self, job_id: object) -> None:
        super().__init__(job_id)

    def __str__(self) -> str:
        return (
            f"the controller shows no job {self.args[0]}: it never existed, ended some minutes ago, "
            "or is hidden by PrivateData; squeue lists the jobs that you can see"
        )


@dataclass(frozen=True)
class NodeLayout:
    """What a job holds on one node."""

    slurm_cpu_ids: tuple[int, ...]  # not Linux CPU numbers; always whole cores; empty if Slurm cut the list short
    memory_bytes: int  # 0 where Slurm does not allocate memory
    gres: str  # as Slurm writes it: "gpu:1(IDX:0)"


@dataclass(frozen=True)
class Job:
    job_id: int  # each task of an array and each component of a heterogeneous job has its own
    name: str
    user: str
    user_id: int
    state: str
    reason: str | None
    partition: str
    nodes: tuple[str, ...]  # in Slurm's order
    total_cpus: int
    batch_host: str | None
    submit_time: datetime | None
    start_time: datetime | None  # for a pending job, Slurm's estimate
    end_time: datetime | None  # for a running job, when its time limit ends
    time_limit: timedelta | None
    array_job_id: int | None = None
    array_task_id: int | None = None  # None also in the one record of all the tasks that still wait
    het_job_id: int | None = None
    het_job_offset: int | None = None
    sluid: str | None = None  # from 26.05
    layout: Mapping[str, NodeLayout] = field(default_factory=dict, hash=False)  # while it holds its nodes

    def answers_to(self, job_id: str) -> bool:
        """As for Slurm's commands, the id of an array or a heterogeneous job stands for all its parts."""
        parts = (f"{self.array_job_id}_{self.array_task_id}", f"{self.het_job_id}+{self.het_job_offset}")
        return job_id in (str(self.job_id), str(self.array_job_id), str(self.het_job_id), *parts)


@dataclass(frozen=True)
class Step:
    """Of a step that waits, Slurm records only the srun."""

    step: str | None  # a number, batch, extern or interactive; None while it waits
    name: str | None
    nodes: tuple[str, ...]
    cpus: int | None
    tasks: int | None
    srun_host: str | None
    srun_pid: int | None
    # TRES, TresPerNode and their kin, as scontrol writes them. pyslurm does not give them.
    tres: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Node:
    name: str
    hostname: str
    address: str
    states: frozenset[str]  # such as MIXED and DRAIN
    cpus: int
    threads_per_core: int
    memory_bytes: int


class Controller(Protocol):
    """Each call has a time limit, and raises only SlurmkitError."""

    def jobs(self, job_id: str | None = None) -> list[Job]:
        """Every job, or those that answer to `job_id`, by id."""

    def steps(self, job: Job) -> list[Step]: ...

    def nodes(self) -> list[Node]: ...


def parse_job_id(value: object) -> str:
    """`12`, `12_3` or `12+1`, without leading zeros."""
    text = str(value) if isinstance(value, str) or (type(value) is int and abs(value) < 1 << 63) else ""
    match = re.fullmatch(r"(\d{1,10})(?:([_+])(\d{1,9}))?", text.strip(), re.A)
    if not match or not 0 < int(match[1]) < 0xFFFFFFF0:
        raise BadValueError(f"{quoted(value)} is not a job id; write it like 1234, 1234_5 or 1234+1")
    return f"{int(match[1])}{match[2]}{int(match[3])}" if match[2] else str(int(match[1]))


def moment(seconds: int | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, timezone.utc) if seconds else None


def node_states(text: str) -> frozenset[str]:
    """Older releases write some flags as a sign after the state."""
    signs = {"*": "NOT_RESPONDING", "~": "POWERED_DOWN"}
    return frozenset({*re.findall(r"[A-Z_]+", text), *(flag for sign, flag in signs.items() if sign in text)})


def in_order(steps: list[Step]) -> list[Step]:
    """Named steps, then numbered ones, then those that wait."""
    return sorted(steps, key=lambda s: (s.step is None, (s.step or "").isdigit(), (s.step or "").zfill(12), s.srun_pid))
