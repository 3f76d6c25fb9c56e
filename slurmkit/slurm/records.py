"""What the controller knows, in the same form from either back end."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from slurmkit.errors import SlurmkitError
from slurmkit.notation import whole_number

# A job in any other state holds no CPUs.
ON_NODES = frozenset({"RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "COMPLETING", "RESIZING", "SIGNALING"})
RUNNING = ON_NODES - {"COMPLETING"}
WAITING = frozenset({"PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD", "REQUEUE_FED", "EXPEDITING"})


class UnknownJobError(SlurmkitError, LookupError):
    """Its one argument is the job's id."""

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
    """One job, as the controller has it now."""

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
    restarts: int = 0
    output_path: str | None = None  # of a batch job
    account: str | None = None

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
    # TRES, TresPerNode and their kin, as scontrol writes them.
    tres: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_numbered(self) -> bool:
        """Only such a step holds resources. The batch, extern and interactive steps reserve nothing."""
        return bool(self.step and self.step.isdigit())


@dataclass(frozen=True)
class Node:
    name: str
    hostname: str
    address: str
    states: frozenset[str]  # such as MIXED and DRAIN
    cpus: int
    threads_per_core: int
    memory_bytes: int


class Request(NamedTuple):
    """What Slurm recorded of a job's request, after it had filled in its own defaults. None is not recorded."""

    job_id: str  # as in 12, 12_3, 12_[4-9%2] or 12+1
    user: str
    submitted: int
    partition: str
    account: str
    qos: str
    nodes: int
    cpus: int
    memory_bytes: int | None  # on all its nodes
    gpus: int
    gpu_types: tuple[str, ...]
    time_limit: timedelta | None
    constraint: str
    reservation: str
    name: str
    directory: str
    submit_line: str = ""
    tasks: int | None = None
    is_batch: bool | None = None


class Identity(NamedTuple):
    """Enough of a job, from a source that no name can confuse, to tell where its record begins."""

    name: str
    user_id: int
    submitted: int


class ExitCode(NamedTuple):
    status: int = 0
    signal: int = 0


def leading_number(text: str) -> int | None:
    found = re.match(r"\d{1,18}", text, re.A)
    return int(found[0]) if found else None


def exit_code_of(wait_status: int) -> ExitCode:
    return ExitCode(wait_status >> 8 & 0xFF, 0) if not wait_status & 0x7F else ExitCode(0, wait_status & 0x7F)


def parse_exit_code(text: str) -> ExitCode:
    """`1:0`, or the wait status that older releases of squeue print."""
    status, colon, signal = text.partition(":")
    if not colon:
        return exit_code_of(whole_number(text) or 0)
    return ExitCode(whole_number(status) or 0, whole_number(signal) or 0)


def main_part(parts: list[Job], job_id: str) -> Job | None:
    """The id of an array or of a heterogeneous job lists all its parts, of which one has that id as its own."""
    return next((job for job in parts if str(job.job_id) == job_id), parts[0] if parts else None)


def node_states(text: str) -> frozenset[str]:
    """Older releases write some flags as a sign after the state."""
    signs = {"*": "NOT_RESPONDING", "~": "POWERED_DOWN"}
    return frozenset({*re.findall(r"[A-Z_]+", text), *(flag for sign, flag in signs.items() if sign in text)})


def step_order(step: str | None) -> tuple[bool, str]:
    """Named steps, then numbered ones."""
    return (step or "").isdigit(), (step or "").zfill(12)


def in_order(steps: list[Step]) -> list[Step]:
    """Those that wait come last."""
    return sorted(steps, key=lambda step: (step.step is None, step_order(step.step), step.srun_pid or 0))
