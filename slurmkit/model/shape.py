"""The nodes, tasks, CPUs, memory and GPUs that a job or step asks for, or was granted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.notation.tres import gpus_in, mib_per_node


class Rates(NamedTuple):
    """How a partition bills a job. With no weights, each CPU is one unit."""

    weights: Mapping[str, float] = {}  # by TRES, with memory by the MiB
    takes_greatest: bool = False  # of what is on the nodes, as with PriorityFlags=MAX_TRES

    def costs(self, tres: Mapping[str, int]) -> dict[str, float]:
        return {name: weight * tres[name] for name, weight in (self.weights or {"cpu": 1}).items() if tres.get(name)}

    def bill(self, tres: Mapping[str, int]) -> int:
        costs = self.costs(tres)
        on_nodes = [costs.pop(name) for name in list(costs) if name in ("cpu", "mem", "node") or "gres/" in name]
        return int((max(on_nodes, default=0) if self.takes_greatest else sum(on_nodes)) + sum(costs.values()))


@dataclass(frozen=True)
class Shape:
    """Each amount is the least that Slurm can give. Where it may give more, a `most_` field has the other bound."""

    nodes: int = 1
    most_nodes: int | None = None  # None if the request leaves it open
    tasks: int | None = None
    tasks_per_node: int | None = None
    cpus: int = 1
    most_cpus: int | None = None  # before any rounding to whole cores
    cpus_per_task: int = 1
    cpus_per_node: int = 1
    most_cpus_per_node: int | None = None
    mib_per_node: int = 0
    mib_per_cpu: int = 0
    mib_per_gpu: int = 0  # which mib_per_node allows for
    gres: Mapping[str, int] = field(default_factory=dict)  # over all nodes, by name and by type: gpu and gpu:a100
    gres_per_node: Mapping[str, int] = field(default_factory=dict)
    most_gpus_per_node: int | None = None
    gres_text: str = ""  # all its requests for GRES, as Slurm recorded them
    constraint: str = ""
    required: tuple[str, ...] = ()  # nodes
    excluded: tuple[str, ...] = ()
    exclusive: bool = False
    exclusive_to_user: bool = False  # as with --exclusive=user
    wants_all_memory: bool = False  # as with --mem=0, or with no amount at a site that has no default
    limits_its_threads: bool = False  # as with --threads-per-core, --ntasks-per-core or --hint=nomultithread
    cpus_per_core: int = 1  # where it is granted whole cores; only the nodes can tell
    tres: Mapping[str, int] = field(default_factory=dict)  # the totals that Slurm counts against limits, if recorded
    rates: Rates = field(default_factory=Rates)  # only its partition can tell

    @classmethod
    def of_tres(cls, tres: Mapping[str, int]) -> Shape:
        """The shape of which only Slurm's totals are known."""
        nodes = tres.get("node") or 1
        return cls(nodes, nodes, cpus=tres.get("cpu") or 1, mib_per_node=mib_per_node(tres) or 0, tres=tres)

    @property
    def gpus(self) -> int:
        """The GPUs on all its nodes. Only a site with accounting lists them among the totals."""
        return gpus_in(self.tres) or self.gres.get("gpu") or self.gres_per_node.get("gpu", 0) * self.nodes

    @property
    def gpu_types(self) -> tuple[str, ...]:
        return tuple(name.removeprefix("gres/gpu:") for name in self.tres if name.startswith("gres/gpu:"))

    @property
    def cpus_on_whole_cores(self) -> int:
        """The CPUs on one node, rounded up to whole cores."""
        return math.ceil(self.cpus_per_node / self.cpus_per_core) * self.cpus_per_core

    @property
    def cpus_charged(self) -> int:
        """The CPUs on all its nodes, with all the threads of their cores. A pending job's record lacks those."""
        cpus = self.tres.get("cpu") or self.cpus
        return max(max(math.ceil(cpus / self.cpus_per_core), self.nodes) * self.cpus_per_core, cpus)

    @property
    def billed_for_whole_cores(self) -> int:
        memory = {"mem": self.cpus_charged * self.mib_per_cpu} if self.mib_per_cpu else {}
        return self.rates.bill({**self.tres, "cpu": self.cpus_charged, **memory})

    @property
    def mib_on_a_node(self) -> int:
        return self.mib_per_node or self.mib_per_cpu * self.cpus_on_whole_cores
