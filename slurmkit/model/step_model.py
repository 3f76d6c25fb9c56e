"""Whether one step blocks another. Slurm does not say, so this redoes its sums, for `steps` and for `lint`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurmkit.findings import Finding
from slurmkit.model.step_request import StepRequest
from slurmkit.notation.releases import Release

CPUS, MEMORY, GPUS = RESOURCES = ("cpus", "memory", "gpus")
_NAMES = {CPUS: "CPUs", MEMORY: "memory", GPUS: "GPUs"}
_OWN_PART = {CPUS: "--exact -n N", MEMORY: "--mem=SIZE", GPUS: "--gres=gpu:N"}
_ROUNDING = 1e-6

Amounts = Mapping[str, float]  # by resource


class Holder(NamedTuple):
    """A step that runs."""

    name: str
    held: Mapping[str, Amounts]  # by node
    overlap: bool


def amounts_taken(request: StepRequest, granted: Amounts) -> Amounts:
    """Return what a step takes on a node where its job was `granted` this much."""
    cpus = min(request.tasks_per_node * request.cpus_per_task, granted[CPUS]) if request.exact else granted[CPUS]
    memory = granted[MEMORY]
    if request.memory_bytes is not None:
        memory = request.memory_bytes
    elif request.memory_per_cpu_bytes is not None:
        memory = min(request.memory_per_cpu_bytes * cpus, memory)
    return {CPUS: cpus, MEMORY: memory, GPUS: granted[GPUS] if request.gpus is None else request.gpus}


def _tasks_that_fit(request: StepRequest, granted: Amounts, free: Amounts, release: Release) -> dict[str, float]:
    """Count the step's tasks that fit on one node, by each resource alone."""
    wanted = amounts_taken(request, granted)
    fit = {name: math.inf if wanted[name] <= max(free[name], 0) + _ROUNDING else 0 for name in RESOURCES}
    per_task = {CPUS: request.cpus_per_task} if request.exact else {}
    if request.memory_per_cpu_bytes:
        per_task[MEMORY] = request.memory_per_cpu_bytes * request.cpus_per_task
    for name, amount in per_task.items():
        fit[name] = (free[name] + _ROUNDING) // amount
        if free[name] >= granted[name]:  # then no other step is to blame, even if the request is too large
            fit[name] = max(fit[name], request.tasks_per_node)
    if request.overlap:
        fit[CPUS] = math.inf
    if request.overlap and not release.overlap_shares_only_cpus:
        # It shares everything, yet Slurm still wants one task's memory per CPU to be free.
        fit[GPUS] = math.inf
        if MEMORY not in per_task or fit[MEMORY] >= 1:
            fit[MEMORY] = math.inf
    return fit


def blocking_steps(
    job: Mapping[str, Amounts], running: Sequence[Holder], request: StepRequest, release: Release
) -> dict[str, list[str]]:
    """Return the steps that hold each resource that `request` lacks. Empty if it can start. `job` is by node."""
    holders = [step for step in running if release.overlap_shares_only_cpus or not step.overlap]
    free = {node: dict(granted) for node, granted in job.items()}
    for step in holders:
        for node, held in step.held.items():
            for resource in RESOURCES:
                free[node][resource] -= held[resource]
    fit = {node: _tasks_that_fit(request, granted, free[node], release) for node, granted in job.items()}
    room = {node: min(tasks.values()) for node, tasks in fit.items()}
    # Slurm puts more tasks on one node if another has room for fewer.
    chosen = sorted(room, key=lambda node: (node not in request.node_names, -room[node]))[: request.nodes]
    if all(room[node] >= 1 for node in chosen) and sum(room[node] for node in chosen) >= request.tasks:
        return {}
    blocking: dict[str, list[str]] = {}
    for resource in RESOURCES:
        short = {node for node in job if fit[node][resource] < request.tasks_per_node}
        for step in holders:
            if any(held[resource] for node, held in step.held.items() if node in short):
                blocking.setdefault(resource, []).append(step.name)
    return blocking


def flags_to_share(short_of: Sequence[str], request: StepRequest, release: Release) -> list[str]:
    """Return the options that let the step start beside those that block it."""
    flags = [] if request.overlap else ["--overlap"]
    if MEMORY in short_of and (release.overlap_shares_only_cpus or request.memory_per_cpu_bytes is not None):
        flags.append("--mem=0")
    if release.overlap_shares_only_cpus and GPUS in short_of:
        flags.append("--gres=none")
    return flags


def explain_wait(
    short_of: Sequence[str], flags: Sequence[str], request: StepRequest, release: Release, who_holds: str
) -> Finding:
    """Word why a step waits, and the fix. `who_holds` starts the message, as in "step 0 holds"."""
    *others, last = (_NAMES[resource] for resource in short_of)
    what = f"{', '.join(others)} and {last}" if others else last
    needs_no_gpu = release.overlap_shares_only_cpus and GPUS in short_of
    fix = f"add {' '.join(flags)} to {'the srun that needs no GPU' if needs_no_gpu else 'it'}"
    if request.exclusive:
        fix += " in place of --exclusive"
    if not release.overlap_shares_only_cpus:
        fix += ", or give each step its own part: " + " ".join(_OWN_PART[resource] for resource in short_of)
    elif list(short_of) != [CPUS]:
        fix += "; before Slurm 22.05, --overlap shares only CPUs"
    if needs_no_gpu and request.inherits_gpus:
        fix += ". That srun must also lose the job's SLURM_*GPU* variables, as under `slurmkit side`"
    return Finding("blocked_step", f"{who_holds} the {what} that it needs", fix)
