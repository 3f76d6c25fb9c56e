"""The time and memory that a cluster gives a job which asks for none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from slurmkit.model.job import Job
from slurmkit.model.resources import Node, Partition
from slurmkit.notation import whole_number

NO_LIMIT = timedelta(days=365)  # as the backfill scheduler records it


@dataclass
class ClusterDefaults:
    """What Slurm fills in. A record that has one of these values is taken for a job that gave none."""

    partition: str | None = None
    partitions: Mapping[str, Partition] = field(default_factory=dict)
    mib_per_cpu: int | None = None
    mib_per_node: int | None = None
    node_sizes_mib: frozenset[int] = frozenset()
    records_gpus: bool = False
    over_time: timedelta = timedelta()  # for which a job may run past its limit

    @classmethod
    def of(cls, config: Mapping[str, str], partitions: Sequence[Partition], nodes: Sequence[Node]) -> ClusterDefaults:
        """`config` has the controller's settings by their names in lower case."""
        minutes = whole_number(config.get("overtimelimit", "").partition(" ")[0] or "0")  # "5 min", or UNLIMITED
        return cls(
            partition=next((one.name for one in partitions if one.is_default), None),
            partitions={one.name: one for one in partitions},
            mib_per_cpu=whole_number(config.get("defmempercpu", "")),
            mib_per_node=whole_number(config.get("defmempernode", "")),
            node_sizes_mib=frozenset(node.installed_mib for node in nodes),
            records_gpus="gres/gpu" in config.get("accountingstoragetres", "").split(","),
            over_time=timedelta.max if minutes is None else timedelta(minutes=minutes),
        )

    def time_in(self, partitions: str) -> timedelta | None:
        """The limit of a job that gives none. It is the longest of several, and None if there is none or unknown."""
        found = [self.partitions.get(name) for name in partitions.split(",")]
        limits = [one and (one.default_time or one.max_time) for one in found]
        return max(filter(None, limits)) if all(limits) else None

    def memory_in(self, partitions: str) -> tuple[str, int]:
        """The option and the MiB that a job with no memory option gets in the first. 0 is a whole node.

        The rules have the same choice in lua/job.lua, since the controller reads its partitions for each job.
        """
        one = self.partitions.get(partitions.partition(",")[0])
        per_cpu, per_node = self.mib_per_cpu, self.mib_per_node
        if one and (one.default_mib_per_cpu or one.default_mib_per_node):
            per_cpu, per_node = one.default_mib_per_cpu, one.default_mib_per_node
        return ("mem-per-cpu", per_cpu) if per_cpu else ("mem", per_node or 0)

    def is_time(self, record: Job) -> bool:
        return record.time_limit in (None, NO_LIMIT, self.time_in(record.partition.partition(",")[0]))

    def is_memory(self, record: Job) -> bool:
        asked, (option, mib) = record.requested, self.memory_in(record.partition)
        return asked.tres.get("mem") == mib * (asked.nodes if option == "mem" else asked.cpus)

    def may_be_memory(self, record: Job) -> bool:
        """As `is_memory`, but also where the default is a whole node, which `--mem=0` gives too."""
        is_a_node = record.requested.mib_per_node in self.node_sizes_mib
        return self.is_memory(record) or (is_a_node and not self.memory_in(record.partition)[1])
