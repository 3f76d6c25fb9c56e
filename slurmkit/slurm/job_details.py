"""All that `scontrol show job` says of one job: what it asks for, what it waits for, and how it ended."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from slurmkit.notation import whole_number
from slurmkit.notation.gres import parse_gres
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.job_ids import parse_task_ids
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.times import from_epoch, parse_duration
from slurmkit.notation.tres import parse_tres
from slurmkit.slurm.records import ExitCode, Job, leading_number, parse_exit_code


@dataclass(frozen=True)
class NodeRequest:
    """What a job asks of nodes. Each amount is the least that Slurm can give it."""

    nodes: int = 1
    most_nodes: int | None = None
    cpus: int = 1
    cpus_per_task: int = 1
    cpus_per_node: int = 1
    mib_per_node: int = 0
    mib_per_cpu: int = 0
    gres: Mapping[str, int] = field(default_factory=dict)
    gres_per_node: Mapping[str, int] = field(default_factory=dict)
    constraint: str = ""
    required: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    exclusive: bool = False
    wants_all_memory: bool = False
    cpus_per_core: int = 1  # where it is granted whole cores

    @property
    def cpus_on_whole_cores(self) -> int:
        """On a node."""
        return math.ceil(self.cpus_per_node / self.cpus_per_core) * self.cpus_per_core

    @property
    def mib_on_a_node(self) -> int:
        return self.mib_per_node or self.mib_per_cpu * self.cpus_on_whole_cores


@dataclass(frozen=True)
class JobDetails:
    job: Job
    fields: Mapping[str, str]
    """By scontrol's names. Those that are not set are left out."""

    def number(self, name: str) -> int | None:
        """The first of a range, and a time in seconds since 1970."""
        return leading_number(self.fields.get(name, ""))

    def moment(self, name: str) -> datetime | None:
        return from_epoch(self.number(name))

    def duration(self, name: str) -> timedelta | None:
        return parse_duration(self.fields.get(name, ""))

    def exit_code(self, name: str) -> ExitCode:
        return parse_exit_code(self.fields.get(name, ""))

    def mib(self, name: str) -> int:
        return (parse_slurm_memory(self.fields.get(name, "")) or 0) // MIB

    @property
    def task_ids(self) -> list[int]:
        """Empty outside an array. The tasks that have yet to start share one record."""
        return parse_task_ids(self.fields.get("ArrayTaskId", ""))

    @property
    def name(self) -> str:
        """As Slurm's commands take it: 12, 12_3, 12_[4-9] or 12+1."""
        job = self.job
        if job.array_job_id:
            tasks = self.fields.get("ArrayTaskId", "").partition("%")[0]
            return f"{job.array_job_id}_{tasks}" if tasks.isdigit() else f"{job.array_job_id}_[{tasks}]"
        return f"{job.het_job_id}+{job.het_job_offset}" if job.het_job_id else str(job.job_id)

    @property
    def reason(self) -> str:
        """As squeue shows it. scontrol has underscores for its spaces."""
        words, before_nodes, nodes = (self.job.reason or "None").partition("UnavailableNodes:")
        return words.replace("_", " ") + before_nodes + nodes

    @property
    def partitions(self) -> list[str]:
        return self.job.partition.split(",")

    @property
    def qos_names(self) -> list[str]:
        return self.fields["QOS"].split(",") if "QOS" in self.fields else []

    @property
    def has_choices(self) -> bool:
        """Of partition or QOS."""
        return len(self.partitions) > 1 or len(self.qos_names) > 1

    @property
    def is_held(self) -> bool:
        return self.number("Priority") == 0

    @property
    def limits_its_threads(self) -> bool:
        """As with --threads-per-core, --ntasks-per-core or --hint=nomultithread."""
        return not all(self.fields.get(name, "*").endswith("*") for name in ("ReqB:S:C:T", "NtasksPerN:B:S:C"))

    @property
    def shuns_other_users(self) -> bool:
        """As with --exclusive=user."""
        return "USER" in (self.fields.get("Exclusive"), self.fields.get("OverSubscribe"))

    @property
    def least_time(self) -> timedelta | None:
        """How long it needs its nodes, if that is limited."""
        return self.duration("TimeMin") or self.job.time_limit

    @functools.cached_property
    def requested_tres(self) -> dict[str, int]:
        return parse_tres(self.fields.get("ReqTRES") or self.fields.get("TRES", ""))

    @property
    def granted_tres(self) -> dict[str, int]:
        return parse_tres(self.fields.get("AllocTRES") or self.fields.get("TRES", ""))

    @functools.cached_property
    def request(self) -> NodeRequest:
        """Of a pending job."""
        nodes = self.requested_tres.get("node") or 1  # NumNodes may be scontrol's own estimate
        per_node, in_all = (parse_gres(self.fields.get(name, "")) for name in ("TresPerNode", "TresPerJob"))
        for name in in_all:
            per_node.setdefault(name, 1)
        for name, count in parse_gres(self.fields.get("TresPerTask", "")).items():
            if name != "cpu":
                per_node.setdefault(name, count)
                in_all.setdefault(name, count * (self.number("NumTasks") or 1))
        mib_per_gpu = parse_gres(self.fields.get("MemPerTres", "")).get("gpu", 0)
        return NodeRequest(
            nodes=nodes,
            most_nodes=whole_number(self.fields.get("NumNodes", "").partition("-")[2]),
            cpus=self.number("NumCPUs") or 1,
            cpus_per_task=self.number("CPUs/Task") or 1,
            cpus_per_node=self.number("MinCPUsNode") or 1,
            mib_per_node=self.mib("MinMemoryNode") or mib_per_gpu * per_node.get("gpu", 0),
            mib_per_cpu=self.mib("MinMemoryCPU"),
            gres=in_all,
            gres_per_node=per_node,
            constraint=self.fields.get("Features", ""),
            required=tuple(expand_hostlist(self.fields.get("ReqNodeList", ""))),
            excluded=tuple(expand_hostlist(self.fields.get("ExcNodeList", ""))),
            wants_all_memory=self.fields.get("MinMemoryNode") == "0" and self.requested_tres.get("mem", 0) > 0,
            # From 26.05, OverSubscribe=NO no longer means --exclusive.
            exclusive=self.fields.get("Exclusive") == "NODE"
            if "Exclusive" in self.fields
            else self.fields.get("OverSubscribe") == "NO",
        )
