"""Steps that are started to run together, but of which one will wait for the other."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from slurmkit.lint import Finding
from slurmkit.lint.script import Command
from slurmkit.site import Version
from slurmkit.site.simulate import requested_gpus

Options = Mapping[str, str]


@dataclass(frozen=True)
class Step:
    command: Command
    options: Options


def _number(options: Options, name: str) -> int | None:
    """None if the option is not there, or if a variable gives its value."""
    match = re.fullmatch(r"(\d{1,9})(-\d+)?", options.get(name, ""))
    return int(match[1]) if match else None


def _leaves_nodes_free(step: Options, job: Options) -> bool:
    nodes = _number(job, "nodes")
    if nodes == 1 or (nodes is None and _number(job, "ntasks") in (None, 1)):
        return False
    if {"nodelist", "exclude", "relative"} & set(step) or (nodes is None and {"nodes", "ntasks"} & set(step)):
        return True
    return any(name in step and (_number(step, name) or 0) < (nodes or 0) for name in ("nodes", "ntasks"))


def _holds_all_cpus(step: Options, job: Options, version: Version) -> bool:
    implied = version >= (22, 5) and "cpus-per-task" in step
    implied |= version >= (23, 11) and bool({"cpus-per-task", "cpus-per-gpu"} & {*step, *job})
    if "whole" in step or not (implied or {"exact", "exclusive"} & set(step)):
        return True
    if (
        "exclusive" in job
        or "ntasks" not in job
        or any("$" in step.get(name, "") for name in ("ntasks", "cpus-per-task"))
    ):
        return False
    job_each = _number(job, "cpus-per-task") or 1
    each = _number(step, "cpus-per-task") or (1 if (22, 5) <= version < (23, 11) else job_each)
    job_tasks = _number(job, "ntasks") or 1
    return (_number(step, "ntasks") or job_tasks) * each >= job_tasks * job_each


def _holds_all_memory(step: Options, other: Options, job: Options) -> bool:
    inherits = [not {"mem", "mem-per-cpu", "mem-per-gpu"} & set(one) for one in (step, other)]
    return job.get("mem", "0") != "0" and any(inherits) and "0" not in (step.get("mem"), other.get("mem"))


def _holds_all_gpus(step: Options, other: Options, job: Options) -> bool:
    granted, asked = requested_gpus(job), requested_gpus(step)
    if not granted or requested_gpus(other) == 0 or any("$" in v for k, v in step.items() if k.startswith("g")):
        return False
    if "gpus-per-task" in job:
        return asked is None and "ntasks" not in step
    return asked is None or asked >= granted


def _blocked_by(step: Options, other: Options, job: Options, version: Version) -> list[str]:
    """What `step`, which starts first, keeps from `other`."""
    if step.get("het-group") != other.get("het-group") or "jobid" in step or _leaves_nodes_free(step, job):
        return []
    overlaps = ["overlap" in step, "overlap" in other]
    if version >= (22, 5) and any(overlaps):
        # Slurm checks memory per CPU against what is free, even for an overlapping step.
        starved = not overlaps[0] and "mem-per-cpu" in job and "mem" not in other
        return ["memory"] if starved and _holds_all_cpus(step, job, version) else []
    held = {
        "CPUs": not all(overlaps) and _holds_all_cpus(step, job, version),
        "memory": _holds_all_memory(step, other, job),
        "GPUs": _holds_all_gpus(step, other, job),
    }
    return [name for name, blocks in held.items() if blocks]


def _finding(first: Step, second: Step, held: list[str], version: Version) -> Finding:
    narrow = {"CPUs": "--exact -n N", "memory": "--mem=SIZE", "GPUs": "--gres=gpu:N"}
    share = "start a helper with `slurmkit side -- COMMAND`"
    if version >= (22, 5):
        share = f"add --overlap --mem=0 to share, or {share}"
    which = "its run in the loop's last pass" if first is second else f"the step on line {first.command.line}"
    return Finding(
        second.command.line,
        "blocked_step",
        f"on Slurm {version} this step waits for {which}, which holds all of the job's {' and '.join(held)}",
        f"give each step its own part with {' '.join(narrow[name] for name in held)}; or {share}",
    )


def _exclusive_branches(one: Command, other: Command) -> bool:
    return any(other.branches.get(owner, branch) != branch for owner, branch in one.branches.items())


def check_steps(
    commands: Sequence[Command], steps: Mapping[int, Options], job: Options, version: Version
) -> Iterator[Finding]:
    """`steps` has the options of each srun, by its index in `commands`."""
    waiting_loops = {loop for command in commands if command.program == "wait" for loop in command.loops}
    running: list[Step] = []
    for index, command in enumerate(commands):
        if command.program in ("wait", "kill", "scancel"):
            running.clear()
        if index not in steps:
            continue
        step = Step(command, steps[index])
        earlier = [s for s in running if s.command.function == command.function]
        earlier = [s for s in earlier if not _exclusive_branches(s.command, command)]
        # The innermost loop starts it again first, unless that loop waits.
        if command.loops and max(command.loops) not in waiting_loops:
            earlier.append(step)
        for first in earlier:
            if held := _blocked_by(first.options, step.options, job, version):
                yield _finding(first, step, held, version)
                break
        if command.in_background and all(
            (s.options, s.command.branches) != (step.options, command.branches) for s in running
        ):
            running.append(step)
