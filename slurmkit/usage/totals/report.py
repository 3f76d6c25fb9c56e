"""The answer for one job. These records are `slurmkit usage --json`, where None is unknown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.model.advice import Measurement
from slurmkit.usage.live.gpus import GpuRow

# Where the figures come from.
CGROUP, NODES, ACCOUNTING, CONTROLLER = "cgroup", "nodes", "accounting", "controller"


class NodeTotals(NamedTuple):
    node: str
    cpus: int | None
    cpu_seconds: float | None
    memory_bytes: int | None
    peak_memory_bytes: int | None


@dataclass
class Totals:
    job_id: int
    display_id: str
    name: str | None
    user: str | None
    state: str | None
    source: str
    nodes: int
    cpus: int | None
    gpus: int | None
    elapsed_seconds: int | None
    time_limit_seconds: int | None
    memory_bytes: int | None  # this and the next three are for the fullest node
    peak_memory_bytes: int | None = None
    peak_memory_at_most_bytes: int | None = None
    cache_bytes: int | None = None
    cpu_seconds: float | None = None
    by_node: list[NodeTotals] = field(default_factory=list)
    gpu_use: list[GpuRow] = field(default_factory=list)
    measured: dict[str, str] = field(default_factory=dict)  # how, for cpu and memory
    suggest: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cluster: str | None = None  # None for this machine's own

    @property
    def busy_cpus(self) -> float | None:
        """On average."""
        if self.cpu_seconds is None or not self.elapsed_seconds:
            return None
        return self.cpu_seconds / self.elapsed_seconds


class Measured(NamedTuple):
    totals: Totals
    run: Measurement | None  # what a suggestion rests on; None for a job that has not shown its need yet
