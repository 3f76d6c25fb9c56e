"""Every count with its reasons."""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from slurmkit import context
from slurmkit.context import here
from slurmkit.context.allocation import read_allocation
from slurmkit.escaping import printable
from slurmkit.findings import Finding
from slurmkit.notation.sizes import format_bytes
from slurmkit.sizing.advice import advise
from slurmkit.sizing.cpus import Bound, cpu_bounds, decide
from slurmkit.sizing.gpus import gpu_bounds
from slurmkit.sizing.memory import memory_bounds

_WHERE = {
    context.BATCH: "In the batch script of {job}",
    context.STEP: "In a task of a step of {job}",
    context.INTERACTIVE: "In the interactive step of {job}",
    context.EXTERN: "In the extern step (ssh) of {job}",
    context.SALLOC: "In the salloc shell of {job}, outside its CPUs",
    context.JOB: "In {job}",
    context.NONE: "Not in a Slurm job",
}


@dataclass(frozen=True)
class Source:
    resource: str  # cpus, memory_bytes or gpus
    name: str
    value: int
    detail: str
    decided: bool


@dataclass(frozen=True)
class Explanation:
    """`str()` is for people; `to_dict()` is what `slurmkit explain --json` prints."""

    cpus: int
    memory_bytes: int
    gpus: int
    context: str
    job_id: int | None
    sources: list[Source]
    warnings: list[Finding]
    native: bool

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"warnings": [warning.to_dict() for warning in self.warnings]}

    def __str__(self) -> str:
        job = f"job {self.job_id}" if self.job_id else "a job"
        lines = [_WHERE[self.context].format(job=job) + "."]
        for resource, title in (("cpus", "CPUs"), ("memory_bytes", "Memory"), ("gpus", "GPUs")):
            show = format_bytes if resource == "memory_bytes" else str
            lines += ["", f"{title}: {show(getattr(self, resource))}"]
            lines += [
                f"  {'->' if source.decided else '  '} {source.name:9}{show(source.value):>10}  {source.detail}"
                for source in self.sources
                if source.resource == resource
            ]
        for warning in self.warnings:
            for label, text in (("\nWarning: ", warning.message), ("    Fix: ", warning.fix or "")):
                lines.append(label + f"\n{'':9}".join(textwrap.wrap(text, 70, break_on_hyphens=False)))
        return "\n".join(lines)


def _sources(resource: str, bounds: list[Bound]) -> list[Source]:
    decided = decide(bounds)
    return [Source(resource, *bound[:2], printable(bound[2]), bound is decided) for bound in bounds]


def explain_place(place: context.Place) -> Explanation:
    cpus, memory, gpus = cpu_bounds(place), memory_bounds(place), gpu_bounds(place)
    count = max(decide(cpus)[1], 1)
    if cpus[-1][0] != "machine":
        cpus.append(("machine", max(place.host.machine_cpus(), cpus[-1][1]), "the CPUs that are online"))
    return Explanation(
        cpus=count,
        memory_bytes=decide(memory)[1],
        gpus=decide(gpus)[1],
        context=place.context,
        job_id=context.job_id_in(place.job),
        sources=_sources("cpus", cpus) + _sources("memory_bytes", memory) + _sources("gpus", gpus),
        warnings=advise(place, read_allocation(place.job), {name: value for name, value, _ in cpus}),
        native=place.host.native,
    )


def explain() -> Explanation:
    """Each source of `cpus()`, `memory()` and `gpus()`, the one that decided, and warnings with their fixes."""
    return explain_place(here())
