"""Variables that the script expects from Slurm and will not get, or that its steps will not get from it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurmkit.findings import Finding
from slurmkit.lint.catalog import finding
from slurmkit.lint.parse.script import Script
from slurmkit.lint.parse.shell import Expansion
from slurmkit.model.step_request import count
from slurmkit.notation.options import TASK_COUNT_OPTIONS

# Slurm sets each variable only for a job with one of its options. The first is the one to add.
_SET_ONLY_BY = {
    "SLURM_CPUS_PER_TASK": ("cpus-per-task", "tres-per-task"),
    "SLURM_NTASKS": TASK_COUNT_OPTIONS,
    "SLURM_NPROCS": TASK_COUNT_OPTIONS,
    "SLURM_NTASKS_PER_NODE": ("ntasks-per-node",),
    "SLURM_GPUS": ("gpus",),
    "SLURM_GPUS_PER_NODE": ("gpus-per-node",),
    "SLURM_GPUS_PER_TASK": ("gpus-per-task", "tres-per-task"),
    "SLURM_ARRAY_TASK_ID": ("array",),
    "SLURM_ARRAY_JOB_ID": ("array",),
}
_OTHERS_THAT_SLURM_SETS = """SLURM_JOB_ID SLURM_JOBID SLURM_JOB_NAME SLURM_SUBMIT_DIR SLURM_JOB_NODELIST SLURM_NODELIST
    SLURM_JOB_NUM_NODES SLURM_NNODES SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE SLURM_GPUS_ON_NODE SLURM_PROCID
    SLURM_LOCALID SLURM_NODEID SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_TASKS_PER_NODE SLURM_ARRAY_TASK_COUNT
    SLURMD_NODENAME""".split()
_FROM_PBS = {
    "PBS_O_WORKDIR": "SLURM_SUBMIT_DIR",
    "PBS_JOBID": "SLURM_JOB_ID",
    "PBS_ARRAYID": "SLURM_ARRAY_TASK_ID",
    "PBS_NODEFILE": "SLURM_JOB_NODELIST",
    "SGE_TASK_ID": "SLURM_ARRAY_TASK_ID",
    "NSLOTS": "SLURM_CPUS_ON_NODE",
}


def _skeleton(name: str) -> str:
    """Most misspellings add or drop an underscore or a plural."""
    return re.sub("[_S]", "", name.upper())


_NAMES = [*_OTHERS_THAT_SLURM_SETS, *_SET_ONLY_BY]
_NAME_OF_SKELETON = {_skeleton(name): name for name in reversed(_NAMES)}
_NAME_OF_SKELETON |= {_skeleton(name): "SLURM_ARRAY_TASK_ID" for name in ("SLURM_TASK_ID", "SLURM_ARRAY_ID")}


def _relied_on(script: Script) -> list[Expansion]:
    """The first use of each variable that the script neither sets nor checks."""
    expansions = script.shell.expansions
    safe = {*script.variables, *(one.name for one in expansions if one.is_checked)}
    return list({one.name: one for one in reversed(expansions) if one.name not in safe and not one.is_printed}.values())


def _without_its_option(use: Expansion, script: Script) -> Finding:
    option, tasks = _SET_ONLY_BY[use.name][0], count(script.job, "ntasks") or count(script.job, "ntasks-per-node") or 1
    message = f"${use.name} is empty, since the job has no --{option}"
    if option == "cpus-per-task" and tasks > 1:
        fix = f"for one program with threads, ask for --ntasks=1 --cpus-per-task={tasks}; for MPI, add -c 1"
        return finding("tasks_for_threads", use, f"{message}: it asks for {tasks} tasks, which are processes", fix)
    # The size of an array is often given on the command line.
    return finding("unset_variable", use, message, f"add #SBATCH --{option}=N", is_sure=option != "array")


def unset_variables(script: Script) -> Iterator[Finding]:
    for use in _relied_on(script):
        if use.name in _SET_ONLY_BY:
            if script.knows_job and not any(option in script.job for option in _SET_ONLY_BY[use.name]):
                yield _without_its_option(use, script)
        elif use.name in _FROM_PBS and script.knows_job:
            message = f"${use.name} is another scheduler's, and empty unless your site sets it"
            yield finding("unset_variable", use, message, f"use ${_FROM_PBS[use.name]}", is_sure=False)
        elif use.name not in _NAMES and (meant := _NAME_OF_SKELETON.get(_skeleton(use.name))):
            yield finding("unset_variable", use, f"Slurm sets no ${use.name}", f"write ${meant}")


def environment_not_exported(script: Script) -> Iterator[Finding]:
    exported = script.job.get("export", "ALL")
    if "ALL" in exported.upper().split(",") or "_EXPORT_ENV" in script.shell.code:
        return
    if step := next((step for step in script.steps if "export" not in step.options), None):
        message = f"srun inherits {script.given['export']}, so its tasks lose the script's variables and modules"
        fix = "add `export SLURM_EXPORT_ENV=ALL` above, unless your site's profile does"
        yield finding("environment_not_exported", step.command, message, fix)
