"""What one run of a job held, used and wasted inside a period."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from slurmkit.model.advice import Measurement, is_impossible
from slurmkit.model.job import Job
from slurmkit.model.resources import Partition
from slurmkit.usage.totals.report import Measured

GIB = 1 << 30


class Capacity(NamedTuple):
    """What a run's nodes have together."""

    cpus: int
    gib: float
    gpus: int
    partition: Partition | None = None

    def fewest_nodes(self, nodes: int, cpus: float, gib: float, gpus: float) -> int:
        """Return how many of these `nodes` would hold that much, within the limits of the partition."""
        if not (limits := self.partition):
            return nodes
        cpus_on_one = min(self.cpus / nodes, limits.max_cpus_per_node or math.inf)
        gib_on_one = min(self.gib / nodes, (limits.max_mib_per_node or math.inf) / 1024)
        pairs = (cpus, cpus_on_one), (gib, gib_on_one), (gpus, self.gpus / nodes)
        return max(limits.min_nodes or 1, *(math.ceil(need / on_one) for need, on_one in pairs if on_one))


class Amount(NamedTuple):
    """How much of one resource a run had at a time."""

    held: float
    asked: float  # at most `held`; the rest came with whole cores or whole nodes
    used: float | None
    included: float = 0  # what goes with its CPUs, and so takes nothing from another job; infinite if unknown

    @property
    def wasted(self) -> float:
        return 0 if self.used is None else max(self.asked - max(self.used, self.included), 0)


class RunUse(NamedTuple):
    job: Job
    hours: float  # inside the period, without the time for which it was suspended
    cpus: Amount
    gib: Amount
    gpus: Amount
    measurement: Measurement | None
    capacity: Capacity | None


def hours_inside(run: Job, start: float, end: float) -> float:
    """Return the hours for which it ran between these two moments, which are in seconds since 1970."""
    began = run.start_time.timestamp() if run.start_time else end
    ended = run.end_time.timestamp() if run.end_time else end
    if (inside := min(ended, end) - max(began, start)) <= 0 or not run.elapsed:
        return 0
    return inside * min(run.elapsed.total_seconds() / (ended - began), 1) / 3600


def _was_resized(run: Job) -> bool:
    return any(piece.state == "RESIZING" for piece in run.runs)


def use_of(run: Job, hours: float, capacity: Capacity | None, measure: Callable[[Job], Measured]) -> RunUse:
    """Work out a run's use. Accounting has no figures of a run that goes on, and divides no step at a resize."""
    busy = peak_gib = busy_gpus = measurement = None
    held, asked, held_gpus = run.granted.tres, run.requested.tres, run.granted.gpus
    if run.steps and not (run.earlier_runs and _was_resized(run)):
        measured = measure(run.changed(state="PREEMPTED") if run.state == "REQUEUED" else run)
        measurement = measured.run if measured.run and not is_impossible(measured.run) else None
    if measurement:
        if measurement.cpu_milliseconds is not None and measurement.elapsed_seconds:
            busy = measurement.cpu_milliseconds / 1000 / measurement.elapsed_seconds
        if measurement.peak_bytes is not None:  # without one, it ended before any sample
            peak_gib = measurement.peak_bytes * len(run.nodes) / GIB
            if (percent := measured.totals.peak_gpu_utilization_percent) is not None:
                busy_gpus = percent / 100 * held_gpus
    cpus, gib = held.get("cpu", 0), held.get("mem", 0) / 1024
    gib_with_cpus = capacity.gib * cpus / capacity.cpus if capacity else math.inf
    return RunUse(
        run,
        hours,
        Amount(cpus, min(asked.get("cpu", cpus), cpus), busy),
        Amount(gib, min(asked.get("mem", 0) / 1024 or gib, gib), peak_gib, gib_with_cpus),
        Amount(held_gpus, min(run.requested.gpus, held_gpus) if held_gpus else 0, busy_gpus),
        measurement,
        capacity,
    )
