"""What an srun asks for, from its options and the variables that it inherits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from slurmkit.errors import BadValueError
from slurmkit.notation import whole_number
from slurmkit.notation.gres import gpus_per_node
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.options import GPU_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import parse_slurm_memory
from slurmkit.notation.srun_variables import inherited_options


@dataclass(frozen=True)
class StepRequest:
    """What a step asks for. None is as much as the job has."""

    overlap: bool
    exact: bool
    exclusive: bool  # srun refuses --overlap beside it
    nodes: int
    node_names: frozenset[str]
    tasks: int
    cpus_per_task: int
    memory_bytes: int | None  # on each node
    memory_per_cpu_bytes: int | None
    gpus: int | None  # on each node
    inherits_gpus: bool  # variables ask for GPUs, and --gres=none would clash with them

    @property
    def tasks_per_node(self) -> int:
        return math.ceil(self.tasks / self.nodes)


def count(options: Mapping[str, str], name: str) -> int | None:
    """Return the number in an option, or the least of a range such as --nodes=2-4."""
    return whole_number(options.get(name, "").partition("-")[0]) or None


def _node_names(nodelist: str) -> frozenset[str]:
    try:
        return frozenset() if "/" in nodelist else frozenset(expand_hostlist(nodelist))  # with a /, it names a file
    except BadValueError:
        return frozenset()


def _is_exact(options: Mapping[str, str], release: Release) -> bool:
    implied = release.cpus_per_task_implies_exact and "cpus-per-task" in options
    implied |= release.cpus_per_gpu_implies_exact and "cpus-per-gpu" in options
    return "exact" in options or "exclusive" in options or (implied and "whole" not in options)


def _nodes_and_tasks(
    given: Mapping[str, str], options: Mapping[str, str], release: Release, job_nodes: int
) -> tuple[int, int]:
    """Return a step's nodes and tasks. Unlike a job, it spreads over all the nodes that it has a task for.

    That is because it inherits the job's --nodes, which neither --ntasks-per-node nor --nodelist lowers.
    """
    tasks, per_node = count(options, "ntasks"), count(options, "ntasks-per-node")
    nodes = min(count(given, "nodes") or job_nodes, tasks or job_nodes, job_nodes)
    return nodes, tasks or nodes * (per_node or 1)


def read_request(given: Mapping[str, str], environ: Mapping[str, str], release: Release, job_nodes: int) -> StepRequest:
    """Return what an srun asks for, with the options that it is `given` and those that it finds in `environ`."""
    inherited = inherited_options(given, environ, release)
    inherits_gpus = any(name in inherited for name in (*GPU_OPTIONS, "cpus-per-gpu", "mem-per-gpu"))
    if any(name in given for name in GPU_OPTIONS):
        inherited = {name: value for name, value in inherited.items() if name not in (*GPU_OPTIONS, "tres-per-task")}
    options = {**inherited, **given}

    names = _node_names(options.get("nodelist", ""))
    nodes, tasks = _nodes_and_tasks(given, options, release, job_nodes)
    tasks_here = math.ceil(tasks / nodes)
    gpus = gpus_per_node(options, nodes, tasks_here)
    cpus_per_task = count(options, "cpus-per-task") or 1
    if gpus and (cpus_per_gpu := count(options, "cpus-per-gpu")):
        cpus_per_task = math.ceil(cpus_per_gpu * gpus / tasks_here)
    memory_per_gpu = parse_slurm_memory(options.get("mem-per-gpu", ""))
    return StepRequest(
        overlap=any(name in options for name in ("overlap", "external-launcher", "interactive")),
        exact=_is_exact(options, release),
        exclusive="exclusive" in options,
        nodes=nodes,
        node_names=names,
        tasks=tasks,
        cpus_per_task=cpus_per_task,
        memory_bytes=memory_per_gpu * gpus if memory_per_gpu and gpus else parse_slurm_memory(options.get("mem", "")),
        memory_per_cpu_bytes=parse_slurm_memory(options.get("mem-per-cpu", "")),
        gpus=gpus,
        inherits_gpus=inherits_gpus,
    )
