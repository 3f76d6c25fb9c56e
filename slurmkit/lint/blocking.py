"""Steps that are started to run together, but of which one will wait for the other."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from slurmkit.findings import Finding
from slurmkit.lint.catalog import finding
from slurmkit.lint.parse.script import Step, is_hidden
from slurmkit.lint.parse.shell import Command
from slurmkit.lint.rules.steps import on_largest_cores
from slurmkit.model import step_model
from slurmkit.model.shape import Shape
from slurmkit.model.step_model import CPUS, GPUS, MEMORY, Amounts, Holder
from slurmkit.model.step_request import StepRequest, read_request
from slurmkit.notation.options import MEMORY_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB
from slurmkit.site.job_shape import job_shape

Options = Mapping[str, str]
_CPUS_OF_A_LARGE_NODE = 4096
_MOST_STEPS_COMPARED = 8  # each new step is compared with the first few that still run


def _at_least(options: Options) -> dict[str, str]:
    """Where a variable hides a value, assume the one that blocks least."""
    known = dict(options)
    for name, value in options.items():
        if is_hidden(value):
            known[name] = "0" if name in MEMORY_OPTIONS or "MEM_PER" in name else "1"
    return known


def _amounts(shape: Shape, cpus: int, gpus: int) -> Amounts:
    return {CPUS: cpus, MEMORY: (shape.mib_per_node or shape.mib_per_cpu * cpus) * MIB, GPUS: gpus}


def _granted(job: Options, first: StepRequest, nodes: int, release: Release) -> tuple[Amounts, Amounts]:
    """Return what the job has on a node: as it asks, and at most, with large cores and tasks spread unevenly."""
    shape = job_shape({**job, "nodes": str(nodes)}, release)
    cpus, gpus = shape.cpus_per_node, shape.gres_per_node.get("gpu", 0)
    if "exclusive" in job or not {"ntasks", "cpus-per-gpu"} & set(job) or not shape.most_cpus_per_node:
        # The site decides, so assume enough for `first` to leave some.
        cpus = most_cpus = max(cpus, _CPUS_OF_A_LARGE_NODE)
    elif first.tasks * first.cpus_per_task >= shape.cpus and not release.exact_step_shares_cores:
        most_cpus = cpus  # `first` takes all the job's cores, whatever their size
    else:
        most_cpus = on_largest_cores(shape.most_cpus_per_node, shape)
    return _amounts(shape, cpus, gpus), _amounts(shape, most_cpus, gpus)


def _short_of(first: StepRequest, second: StepRequest, granted: Amounts, release: Release) -> list[str]:
    """Return the resources that `second` waits for. `first` is on every node, so one node stands for all."""
    # Where the script names no memory or GPUs, the site decides how much the job has, so none counts as held.
    held = {name: amount if granted[name] else 0 for name, amount in step_model.amounts_taken(first, granted).items()}
    holder = Holder("first", {"node": held}, first.overlap)
    second = dataclasses.replace(second, nodes=1, tasks=second.tasks_per_node, node_names=frozenset())
    return list(step_model.blocking_steps({"node": granted}, [holder], second, release))


def _blocked(first: Step, second: Step, job: Options, environ: Options, release: Release) -> Finding | None:
    """Return a finding if `second` waits for `first`, on however many nodes the job gets."""
    names_a_job = "jobid" in first.options or "jobid" in second.options
    if names_a_job or first.options.get("het-group") != second.options.get("het-group"):
        return None
    shape, is_sure = job_shape(job, release), True
    for nodes in sorted({shape.nodes, shape.most_nodes or shape.nodes}):
        holding = read_request(_at_least(first.options), environ, release, nodes)
        request = read_request(_at_least(second.options), environ, release, nodes)
        if nodes > 1 and (holding.nodes < nodes or {"nodelist", "exclude", "relative"} & set(first.options)):
            return None  # which nodes it leaves free is Slurm's choice
        granted, at_most = _granted(job, holding, nodes, release)
        if not (short_of := _short_of(holding, request, granted, release)):
            return None
        is_sure = is_sure and bool(_short_of(holding, request, at_most, release))
    flags = step_model.flags_to_share(short_of, request, release)
    if not granted[MEMORY] and request.memory_bytes is None:
        flags.append("--mem=0")  # with a site's DefMemPerCPU, a step that only overlaps finds no memory free
    which = "its run in the loop's last pass" if first is second else f"the step on line {first.command.line}"
    # From 22.05, Slurm refuses an overlapping step that finds no room, instead of letting it wait.
    is_refused = request.overlap and not release.overlap_shares_only_cpus
    who_holds = f"on Slurm {release} this step {'fails beside' if is_refused else 'waits for'} {which}, which holds"
    found = step_model.explain_wait(short_of, flags, request, release, who_holds)
    fix = f"{found.fix}. If one of the two is a helper, start that with `slurmkit side -- COMMAND` instead"
    message = found.message if is_sure else f"{found.message}, unless the job's whole cores leave it room"
    return finding("blocked_step", second.command, message, fix, is_sure=is_sure)


def _can_meet(one: Command, other: Command) -> bool:
    branches = one.scope.branches.items()
    in_rival_branches = any(other.scope.branches.get(owner, branch) != branch for owner, branch in branches)
    return one.scope.function == other.scope.function and not in_rival_branches


def blocked_steps(
    commands: Sequence[Command], steps: Sequence[Step], job: Options, environ: Options, release: Release
) -> Iterator[Finding]:
    """`environ` is what the steps inherit."""
    environ = _at_least(environ)
    step_of_command = {id(step.command): step for step in steps}
    waiting_loops = {loop for command in commands if command.program == "wait" for loop in command.scope.loops}
    running: list[Step] = []
    for command in commands:
        if command.program in ("wait", "kill", "scancel"):
            running.clear()
        if not (step := step_of_command.get(id(command))):
            continue
        earlier = [one for one in running if _can_meet(one.command, command)]
        # The innermost loop starts it again first, unless that loop waits.
        if command.scope.restarted_by and max(command.scope.restarted_by) not in waiting_loops:
            earlier.append(step)
        if found := next(filter(None, (_blocked(first, step, job, environ, release) for first in earlier)), None):
            yield found
        is_new = all((one.options, one.command.scope) != (step.options, command.scope) for one in running)
        if command.scope.in_background and is_new and len(running) < _MOST_STEPS_COMPARED:
            running.append(step)
