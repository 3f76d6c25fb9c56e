"""Steps that are started to run together, but of which one will wait for the other."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from slurmkit.findings import Finding
from slurmkit.lint.rules import finding
from slurmkit.lint.script import Step, is_hidden
from slurmkit.lint.shell import Command
from slurmkit.model import step_model
from slurmkit.model.step_model import CPUS, GPUS, MEMORY, Amounts, Holder
from slurmkit.model.step_request import StepRequest, count, read_request, tasks_per_node
from slurmkit.notation import whole_number
from slurmkit.notation.gres import gpus_per_node
from slurmkit.notation.option_table import MEMORY_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import parse_slurm_memory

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


def _node_counts(job: Options) -> set[int]:
    """The fewest and the most nodes that the job can get."""
    if nodes := count(job, "nodes"):
        return {nodes, whole_number(job["nodes"].partition("-")[2]) or nodes}
    return {1, count(job, "ntasks") or 1}


def _granted(job: Options, nodes: int, first: StepRequest) -> Amounts:
    """On each node. Where the site decides how many CPUs that is, assume enough for `first` to leave some."""
    tasks = tasks_per_node(job, nodes)
    cpus, gpus = tasks * (count(job, "cpus-per-task") or 1), gpus_per_node(job, nodes, tasks) or 0
    if "exclusive" in job or "ntasks" not in job or "cpus-per-gpu" in job:
        cpus = max(cpus, _CPUS_OF_A_LARGE_NODE)
    elif first.tasks_per_node * first.cpus_per_task < cpus:
        cpus += cpus % 2  # whole cores
    sizes = [parse_slurm_memory(job.get(name, "")) or 0 for name in ("mem", "mem-per-cpu", "mem-per-gpu")]
    return {CPUS: cpus, MEMORY: max(sizes[0], sizes[1] * cpus, sizes[2] * gpus), GPUS: gpus}


def _blocked(first: Step, second: Step, job: Options, environ: Options, release: Release) -> Finding | None:
    """Only if `second` waits on however many nodes the job gets."""
    names_a_job = "jobid" in first.options or "jobid" in second.options
    if names_a_job or first.options.get("het-group") != second.options.get("het-group"):
        return None
    for nodes in sorted(_node_counts(job)):
        holding = read_request(_at_least(first.options), environ, release, nodes)
        request = read_request(_at_least(second.options), environ, release, nodes)
        if nodes > 1 and (holding.nodes < nodes or {"nodelist", "exclude", "relative"} & set(first.options)):
            return None  # which nodes it leaves free is Slurm's choice
        # The first step is on every node, so one node stands for all.
        granted = _granted(job, nodes, holding)
        # Where the script names no memory or GPUs, the site decides how much the job has, so none counts as held.
        held = {
            name: amount if granted[name] else 0 for name, amount in step_model.amounts_taken(holding, granted).items()
        }
        holder = Holder("first", {"node": held}, holding.overlap)
        request = dataclasses.replace(request, nodes=1, tasks=request.tasks_per_node, node_names=frozenset())
        if not (short_of := list(step_model.blocking_steps({"node": granted}, [holder], request, release))):
            return None
    flags = step_model.flags_to_share(short_of, request, release)
    if not granted[MEMORY] and request.memory_bytes is None:
        flags.append("--mem=0")  # with a site's DefMemPerCPU, a step that only overlaps finds no memory free
    which = "its run in the loop's last pass" if first is second else f"the step on line {first.command.line}"
    # From 22.05, Slurm refuses an overlapping step that finds no room, instead of letting it wait.
    is_refused = request.overlap and not release.overlap_shares_only_cpus
    who_holds = f"on Slurm {release} this step {'fails beside' if is_refused else 'waits for'} {which}, which holds"
    found = step_model.explain_wait(short_of, flags, request, release, who_holds)
    fix = f"{found.fix}. If one of the two is a helper, start that with `slurmkit side -- COMMAND` instead"
    return finding("blocked_step", second.command, found.message, fix)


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
