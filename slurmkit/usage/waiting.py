"""Why a step waits. Slurm does not say, so we redo its sums from what each srun asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurmkit.slurm.overlap import BLOCKS_NOTHING_FROM
from slurmkit.slurm.records import Job, Step
from slurmkit.usage.srun_options import Request, count_gpus, parse_memory

CPUS, MEMORY, GPUS = "cpus", "memory", "gpus"
_NAMES = {CPUS: "CPUs", MEMORY: "memory", GPUS: "GPUs"}
Holder = tuple[Step, "Request | None"]


class Cause(NamedTuple):
    short_of: list[str]
    held_by: list[str]  # steps
    message: str
    flags: list[str]
    fix: str


def step_memory_bytes(step: Step) -> int | None:
    """Over all its nodes."""
    if "TRES" not in step.tres:
        return None
    return parse_memory(dict(item.partition("=")[::2] for item in step.tres["TRES"].split(",")).get("mem")) or 0


def step_gpus(job: Job, step: Step, request: Request | None) -> int | None:
    """Over all its nodes. A step that names no GPUs gets all of the job's, and Slurm's record may not show them."""
    if recorded := [item for item in step.tres.get("TRES", "").split(",") if item.startswith("gres/gpu=")]:
        return count_gpus(recorded[0])
    if request and request.gpus == 0:
        return 0
    for key, times in (("TresPerStep", 1), ("TresPerNode", len(step.nodes)), ("TresPerTask", step.tasks or 1)):
        if count := count_gpus(step.tres.get(key, "")):
            return count * times
    whole = sum(count_gpus(job.layout[node].gres) for node in step.nodes if node in job.layout)
    return whole if request or not whole else None


def _capacity(job: Job, resource: str) -> dict[str, float]:
    cores = {node: len(layout.slurm_cpu_ids) for node, layout in job.layout.items()}
    if resource == CPUS:  # CPU ids count both threads of a core even for a job that uses one
        return {node: count * job.total_cpus / (sum(cores.values()) or 1) for node, count in cores.items()}
    return {
        n: layout.memory_bytes if resource == MEMORY else count_gpus(layout.gres) for n, layout in job.layout.items()
    }


def _held(job: Job, resource: str, step: Step, request: Request | None) -> float:
    if resource == GPUS:
        known = step_gpus(job, step, request)
        return sum(_capacity(job, GPUS).get(node, 0) for node in step.nodes) if known is None else known
    return (step.cpus if resource == CPUS else step_memory_bytes(step)) or 0


def _wants(job: Job, resource: str, request: Request, nodes: int) -> Callable[[str], float]:
    whole, cpus = _capacity(job, resource), _capacity(job, CPUS)

    def on(node: str) -> float:
        count = -(-(request.tasks or nodes) // nodes) * request.cpus_per_task if request.exact else cpus[node]
        if resource == CPUS:
            return min(count, whole[node])
        if resource == GPUS:
            return whole[node] if request.gpus is None else request.gpus
        if request.memory_bytes is not None:
            return request.memory_bytes
        per_cpu = request.memory_per_cpu_bytes
        return whole[node] if per_cpu is None else min(per_cpu * count, whole[node])

    return on


def _blockers(job: Job, resource: str, request: Request, holders: Sequence[Holder]) -> list[str]:
    """The steps that leave too few nodes with enough of this resource."""
    capacity = _capacity(job, resource)
    free, holding = dict(capacity), []
    for step, asked in holders:
        nodes = [node for node in step.nodes if capacity.get(node)]
        if amount := _held(job, resource, step, asked):
            holding.append((step.step or "", nodes))
            for node in nodes:  # Slurm gives only the step's total
                free[node] -= amount * capacity[node] / sum(capacity[n] for n in nodes)
    needed = min(request.nodes or len(capacity), len(capacity)) or 1
    wants = _wants(job, resource, request, needed)
    short = {node for node in capacity if wants(node) and wants(node) > free[node] + 1e-6}
    if len(capacity) - len(short) >= needed and not short.intersection(request.node_names):
        return []
    return [step for step, nodes in holding if short.intersection(nodes)]


def _fix(short_of: list[str], request: Request, release: tuple[int, int], steps: str) -> tuple[list[str], str]:
    if release >= BLOCKS_NOTHING_FROM:
        shares = {CPUS: "--exact -n N", MEMORY: "--mem=SIZE", GPUS: "--gres=gpu:N"}
        split = " ".join(shares[resource] for resource in short_of)
        return ["--overlap"], f"add --overlap to it, or give each step its own part: {split}"
    flags = ["--overlap"] * (not request.overlap) + ["--mem=0"] * (MEMORY in short_of)
    flags += ["--gres=none"] * (GPUS in short_of)
    fix = f"add {' '.join(flags)} to " + (f"the srun that needs no GPU, this or {steps}" if GPUS in short_of else "it")
    if short_of != [CPUS]:
        fix += "; before Slurm 22.05, --overlap shares only CPUs"
    if GPUS in short_of and request.inherits_gpus:
        fix += ". That srun must also lose the job's SLURM_*GPU* variables: `slurmkit side -- COMMAND` does all of this"
    return flags, fix


def likely_cause(job: Job, request: Request, running: Sequence[Holder], release: tuple[int, int]) -> Cause | None:
    """None if the sums show no shortage."""
    holders = [(step, asked) for step, asked in running if step.step and step.step.isdigit()]
    resources = [MEMORY, GPUS] if request.overlap else [CPUS, MEMORY, GPUS]
    if release >= BLOCKS_NOTHING_FROM:
        holders = [(step, asked) for step, asked in holders if not request.overlap and not (asked and asked.overlap)]
    blockers = {resource: found for resource in resources if (found := _blockers(job, resource, request, holders))}
    if not blockers:
        return None
    held_by = sorted({step for steps in blockers.values() for step in steps}, key=int)
    steps = f"step {held_by[0]}" if len(held_by) == 1 else f"steps {', '.join(held_by)}"
    *others, last = (_NAMES[resource] for resource in blockers)
    what = f"{', '.join(others)} and {last}" if others else last
    message = f"{steps} {'holds' if len(held_by) == 1 else 'hold'} the {what} that it needs"
    return Cause(list(blockers), held_by, message, *_fix(list(blockers), request, release, steps))
