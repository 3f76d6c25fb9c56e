"""The whole job, from its variables."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

from slurmkit.context import Variables, het_suffixes, job_id_in
from slurmkit.errors import BadValueError
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.times import from_epoch


@dataclass(frozen=True)
class Allocation:
    job_id: int
    nodes: dict[str, int]
    """The job's CPUs on each node, in Slurm's order."""
    end_time: datetime | None = None
    """In UTC, as it was at launch. None before Slurm 23.02."""

    @property
    def total_cpus(self) -> int:
        return sum(self.nodes.values())


def _cpus_by_node(variables: Variables, suffix: str) -> list[tuple[str, int]]:
    nodes, counts = f"SLURM_JOB_NODELIST{suffix}", f"SLURM_JOB_CPUS_PER_NODE{suffix}"
    runs = variables.runs(counts)
    try:
        names = expand_hostlist(variables.text(nodes) or variables.text(f"SLURM_NODELIST{suffix}"))
    except BadValueError:
        variables.ignore(nodes, "it is not a usable hostlist, such as n[09-10],a1")
        return []
    cpus = [count for count, repeats in runs for _ in range(repeats)]
    # A job that srun made from inside another job keeps that one's counts. Its step shows a lone node's real one.
    if len(names) == 1 and not suffix and not variables.text("SLURM_THREADS_PER_CORE"):
        on_node = variables.number("SLURM_CPUS_ON_NODE") if variables.text("SLURM_STEP_NODELIST") == names[0] else None
        if on_node and (len(cpus) != 1 or cpus[0] < on_node):
            cpus = [on_node]
    if len(names) != len(cpus):
        variables.ignore(counts, f"it does not have one entry for each node in {nodes}")
        return []
    return list(zip(names, cpus))


def _end_time(variables: Variables) -> datetime | None:
    seconds = variables.number("SLURM_JOB_END_TIME", least=0)
    try:
        return from_epoch(seconds)
    except (OSError, OverflowError, ValueError):
        variables.ignore("SLURM_JOB_END_TIME", "it is not a time")
        return None


def read_allocation(variables: Variables) -> Allocation | None:
    job_id = job_id_in(variables)
    if not job_id:
        return None
    nodes: dict[str, int] = {}
    for suffix in het_suffixes(variables) or [""]:
        component = _cpus_by_node(variables, suffix)
        if not component:
            return None
        for name, cpus in component:
            nodes[name] = nodes.get(name, 0) + cpus
    return Allocation(job_id, nodes, _end_time(variables))


def variables_after_shrinking(environ: Mapping[str, str], kept: Collection[str], gpus: int) -> dict[str, str | None]:
    """The changes that make a job's variables true of the nodes and GPUs that it has kept. None unsets one."""
    variables = Variables(environ)
    before = _cpus_by_node(variables, "")
    stays = [node in kept for node, _ in before]
    if all(stays):
        return {}
    nodes = dict(itertools.compress(before, stays))
    tasks = [count for count, repeats in variables.runs("SLURM_TASKS_PER_NODE") for _ in range(repeats)]
    tasks = list(itertools.compress(tasks, stays)) if len(tasks) == len(stays) else []
    changes = {
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(nodes)),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(len(nodes))),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(sum(tasks)) if tasks else None),
        "SLURM_JOB_CPUS_PER_NODE": ",".join(map(str, nodes.values())),
        "SLURM_TASKS_PER_NODE": ",".join(map(str, tasks)) or None,
        "SLURM_GPUS": str(gpus) if gpus else None,  # without it, a step asks for all that the job had
    }
    return {name: value for name, value in changes.items() if name in environ}


def allocation() -> Allocation | None:
    """The job that srun would use from here, with every component of a heterogeneous one. Never raises.

    None outside a job, and where the variables that list its nodes are missing, as over ssh.
    """
    return read_allocation(Variables(os.environ))
