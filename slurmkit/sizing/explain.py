"""Every count with its reasons, and warnings about ways in which a job uses less than it was given."""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from slurmkit import context
from slurmkit.context import BATCH, EXTERN, INTERACTIVE, SALLOC, STEP, Place, here
from slurmkit.context.allocation import Allocation, read_allocation
from slurmkit.context.thread_variables import THREAD_BINDING
from slurmkit.escaping import printable, quoted
from slurmkit.findings import Finding
from slurmkit.notation.devices import OF_THE_NODE, device_ids
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import format_bytes
from slurmkit.sizing.cpus import Bound, cpu_bounds, decide
from slurmkit.sizing.gpus import gpu_bounds, granted_numbers
from slurmkit.sizing.memory import memory_bounds

SALLOC_MESSAGE = "This salloc shell is not inside the job, so it has 1 CPU."
SALLOC_FIX = "Start the program with srun. `slurmkit cpus --job` prints the job's total."
_WHERE = {
    context.BATCH: "In the batch script of {job}",
    context.STEP: "In a task of a step of {job}",
    context.INTERACTIVE: "In the interactive step of {job}",
    context.EXTERN: "In the extern step (ssh) of {job}",
    context.SALLOC: "In the salloc shell of {job}, outside its CPUs",
    context.JOB: "In {job}",
    context.NONE: "Not in a Slurm job",
}


def _other_nodes(place: Place, job: Allocation | None, cpus: dict[str, int]) -> Finding | None:
    has_only_a_share = "ranks" in cpus or "worker" in cpus
    if place.context not in (BATCH, INTERACTIVE, EXTERN) or not job or len(job.nodes) < 2 or has_only_a_share:
        return None
    others = [count for name, count in job.nodes.items() if name != place.node()]
    nodes = "1 other node" if len(others) == 1 else f"{len(others)} other nodes"
    return Finding(
        "other_nodes",
        f"The job has {sum(others)} CPUs on {nodes}, which a pool of local processes cannot reach.",
        "Use slurmkit.Executor, which runs tasks on every node, or ask for one node with -N1.",
    )


def _sruns_lack_cpus_option(place: Place, release: Release) -> bool:
    """Whether this job's sruns are on this node to be seen, and none of them was given -c."""
    commands = [place.host.read(f"/proc/{pid}/cmdline") for pid in place.sruns_here()]
    lines = [parse_command_line("srun", text.split("\0")[1:], release, unknown_takes_value=True) for text in commands]
    return bool(lines) and not any("cpus-per-task" in part.options for line in lines for part in line)


def _cpus_not_passed(place: Place, cpus: dict[str, int]) -> Finding | None:
    asked = place.job.number("SLURM_CPUS_PER_TASK") or 1
    if not (release := place.release()) or not release.srun_ignores_job_cpus_per_task:
        return None
    if place.context != STEP or asked == 1 or place.job.text("SRUN_CPUS_PER_TASK") or "ranks" in cpus:
        return None
    # The variables are the same whether or not srun was given -c, so look at the result, or at srun itself.
    bound_to_fewer = cpus.get("affinity", asked) < asked <= cpus["machine"]
    if not (cpus.get("slurm", asked) < asked or bound_to_fewer or _sruns_lack_cpus_option(place, release)):
        return None
    return Finding(
        "cpus_per_task_not_passed",
        f"Slurm {release} does not pass the job's -c {asked} on to srun, so this step asked for 1 CPU per task.",
        f"Use `srun -c {asked}`, or `export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK` before srun.",
    )


def _narrow_affinity(place: Place, cpus: dict[str, int]) -> Finding | None:
    own = place.own
    entitled = min(value for name, value in cpus.items() if name not in ("affinity", "override"))
    if cpus.get("affinity", entitled) * 2 > entitled:
        return None
    message = f"This process may run on only {cpus['affinity']} of its {entitled} CPUs."
    binding = [name for name in THREAD_BINDING if own.text(name).lower() not in ("", "false", "disabled", "none")]
    if binding:
        cause = f"{binding[0]}={quoted(own.text(binding[0]))} pins the main thread once OpenMP loads."
        fix = f"Unset {binding[0]}, or count CPUs and start workers before importing an OpenMP library."
    elif "slurm" not in cpus:
        return None
    elif place.context == STEP and ":" in own.text("SLURM_CPU_BIND"):
        cause = f"Its binding is SLURM_CPU_BIND={quoted(own.text('SLURM_CPU_BIND'))}, perhaps from a parent job."
        fix = "Submit with slurmkit.clean_env(), or give srun -c or --cpu-bind=none."
    else:
        cause = "Something such as taskset, numactl or mpirun narrowed its affinity."
        fix = "Remove that binding (for mpirun, --bind-to none), or ask Slurm for fewer CPUs."
    return Finding("narrow_affinity", f"{message} {cause}", fix)


def _gpus_not_granted(place: Place) -> Finding | None:
    granted = granted_numbers(place)
    for name in OF_THE_NODE if granted else ():
        if foreign := [one for one in device_ids(place.own.text(name)) if one.isdigit() and one not in granted]:
            return Finding(
                "gpus_not_granted",
                f"{name} names GPU {foreign[0][:9]}, which is not this job's. It was granted GPU {','.join(granted)}.",
                f"Do not set {name}. Slurm sets it to the GPUs that it granted.",
            )
    return None


def advise(place: Place, job: Allocation | None, cpus: dict[str, int]) -> list[Finding]:
    """List the warnings, each with its fix.

    `cpus` has the value of each source of the CPU count. Call this last: it reports what was ignored so far.
    """
    found = [
        Finding("salloc_shell", SALLOC_MESSAGE, SALLOC_FIX) if place.context == SALLOC else None,
        _other_nodes(place, job, cpus),
        _cpus_not_passed(place, cpus) or _narrow_affinity(place, cpus),
        _gpus_not_granted(place),
    ]
    for name, message in {**place.job.ignored, **place.own.ignored}.items():
        fix = f"Correct or unset {name}; slurmkit.clean_env() keeps one job's variables out of the next."
        found.append(Finding("ignored_variable", message, fix))
    return [advice for advice in found if advice]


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
    """Return each source of `cpus()`, `memory()` and `gpus()`, the one that decided, and warnings with their fixes."""
    return explain_place(here())
