"""Steps and programs that get other numbers of tasks, CPUs and threads than their author meant."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from slurmkit.findings import Finding
from slurmkit.lint.rules import HasPlace, finding
from slurmkit.lint.script import MPI_LAUNCHERS, Script, Step, is_hidden
from slurmkit.model.step_request import count, tasks_per_node
from slurmkit.notation import whole_number
from slurmkit.notation.gres import gpus_per_node
from slurmkit.notation.option_table import TASK_COUNT_OPTIONS

Options = Mapping[str, str]
_THREAD_FLAGS = re.compile(r"--(?:(?:num[-_]?|n)?threads|runThreadN|cpus|cores)(?:=(.*))?")
_SIZED_BY_THE_SITE = ("exclusive", "overcommit", "cpus-per-gpu", "mincpus", "tres-per-task", "ntasks-per-gpu")
_ANOTHER_JOB = ("jobid", "het-group", "multi-prog")
TASK_COUNT_VARIABLE = re.compile(r"\$\{?SLURM_(NTASKS|NPROCS)\}?")


def most_nodes(job: Options) -> int | None:
    """None if the options leave it open."""
    if "nodes" in job:
        return whole_number(job["nodes"].rpartition("-")[2]) if re.fullmatch(r"\d+(-\d+)?", job["nodes"]) else None
    if {"nodelist", "nodefile", "gpus"} & set(job):
        return None
    return count(job, "ntasks") or 1


def exact_nodes(job: Options) -> int | None:
    nodes = count(job, "nodes") or 1
    return nodes if nodes == most_nodes(job) else None


def job_tasks(job: Options) -> int | None:
    """What an srun with no count inherits. None if the job names no count."""
    per_node, nodes = count(job, "ntasks-per-node"), exact_nodes(job)
    return count(job, "ntasks") or (per_node * nodes if per_node and nodes else None)


def _job_cpus(job: Options) -> int | None:
    """Those that the job asks for, in whole cores of two threads."""
    tasks = job_tasks(job) or (exact_nodes(job) if "cpus-per-task" in job else None)
    if not tasks or any(option in job for option in _SIZED_BY_THE_SITE):
        return None
    cpus, nodes = tasks * (count(job, "cpus-per-task") or 1), most_nodes(job) or tasks
    return cpus if cpus % (2 * nodes) == 0 else cpus + nodes


def plain_steps(script: Script) -> list[Step]:
    """Those that run in this job, and take from it what their options do not say."""
    resizes = any(re.fullmatch(r"SLURM_(NTASKS.*|NPROCS|NNODES|JOB_NUM_NODES)", name) for name in script.variables)
    if not script.knows_job or resizes or any(command.program == "salloc" for command in script.shell.commands):
        return []
    return [step for step in script.steps if not any(option in step.options for option in _ANOTHER_JOB)]


def _too_large(step: Step, wanted: str, has: str, *, is_sure: bool = True) -> Finding:
    message = f"this step asks for {wanted}, but the job asks for {has}, so the step fails"
    if not is_sure:
        message += " unless the site gives whole nodes"
    fix = "ask for more in the #SBATCH lines, or for less here"
    return finding("step_larger_than_job", step.command, message, fix, is_sure=is_sure)


def _larger_than_job(step: Step, job: Options) -> Finding | None:
    nodes, most = count(step.options, "nodes"), most_nodes(job)
    if nodes and most and nodes > most and ("nodes" in job or "ntasks" in job):
        return _too_large(step, f"{nodes} nodes", f"at most {most}")
    if most == 1 and "exclusive" not in job and not any(map(is_hidden, [*job.values(), *step.options.values()])):
        tasks_here = tasks_per_node(job, 1)
        has, wants = gpus_per_node(job, 1, tasks_here), gpus_per_node(step.options, 1, 1)
        if has and wants and wants > has:
            return _too_large(step, f"{wants} GPUs", str(has))
    tasks, has_cpus = count(step.options, "ntasks"), _job_cpus(job)
    if not has_cpus or "overcommit" in step.options or (not tasks and "ntasks" in step.options):
        return None
    cpus_per_task = count(step.options, "cpus-per-task") or 1
    cpus = (tasks or job_tasks(job) or 1) * cpus_per_task
    if cpus <= has_cpus:
        return None
    asked = (job_tasks(job) or 1) * (count(job, "cpus-per-task") or 1)
    # Where jobs get whole nodes, guides leave -c out of the job and give it to srun.
    is_sure = "cpus-per-task" in job or (tasks or 0) > (job_tasks(job) or 1)
    return _too_large(step, f"{cpus} CPUs", str(asked), is_sure=is_sure)


def steps_larger_than_job(script: Script) -> Iterator[Finding]:
    return filter(None, (_larger_than_job(step, script.job) for step in plain_steps(script)))


def more_ranks_than_tasks(script: Script) -> Iterator[Finding]:
    tasks = job_tasks(script.job) if script.knows_job else None
    for command in script.shell.commands:
        text = " ".join(command.words)
        if not tasks or command.program not in MPI_LAUNCHERS or re.search("oversubscribe|host|machinefile", text, re.I):
            continue
        if (ranks := re.search(r" --?np? (\d{1,9}) ", text)) and int(ranks[1]) > tasks:
            message = f"Open MPI refuses to start {ranks[1]} ranks in a job with --ntasks={tasks}"
            fix = f"ask for --ntasks={ranks[1]}, or leave the count out here"
            yield finding("step_larger_than_job", command, message, fix, is_sure=False)


def step_task_counts(script: Script) -> Iterator[Finding]:
    tasks, nodes = job_tasks(script.job), exact_nodes(script.job)
    if not tasks or not nodes:
        return
    is_inherited = "ntasks" in script.job or script.release.step_keeps_implied_task_count
    for step in plain_steps(script):
        if "ntasks" in step.options or any(is_hidden(step.options.get(name, "")) for name in ("nodes", "nodelist")):
            continue
        step_nodes, per_node = count(step.options, "nodes") or nodes, count(step.options, "ntasks-per-node")
        if per_node and "ntasks" in script.job and per_node * step_nodes < tasks:
            message = f"this step inherits the job's {tasks} tasks, and Slurm ignores its --ntasks-per-node={per_node}"
            yield finding("step_task_count", step.command, message, f"add --ntasks={per_node * step_nodes}")
        elif step_nodes < nodes and is_inherited and not set(TASK_COUNT_OPTIONS) & set(step.options):
            message = f"this step has {step_nodes} of the job's {nodes} nodes, but inherits all {tasks} of its tasks"
            yield finding("step_task_count", step.command, message, f"add --ntasks={tasks // nodes * step_nodes}")


def cpus_per_task_not_inherited(script: Script, steps: list[Step]) -> Iterator[Finding]:
    """`steps` have the options that the site's policy adds."""
    cpus = count(script.job, "cpus-per-task") or 1
    if not script.release.srun_ignores_job_cpus_per_task or cpus <= 2 or "SRUN_CPUS_PER_TASK" in script.variables:
        return
    for step in steps:
        if {"exact", "exclusive"} & set(step.options) and not {"cpus-per-task", "cpus-per-gpu"} & set(step.options):
            message = f"on Slurm {script.release}, srun does not inherit the job's {cpus} CPUs a task, and takes one"
            yield finding("cpus_per_task_not_inherited", step.command, message, f"add --cpus-per-task={cpus}")


def thread_counts(script: Script) -> Iterator[tuple[HasPlace, str]]:
    """Where the script tells a program how many threads to start, and what it says."""
    yield from ((one, one.value) for one in script.shell.assignments if one.name == "OMP_NUM_THREADS")
    for command in script.shell.commands:
        if command.only_prints or command.program in ("sbatch", "snakemake"):
            continue
        for word, typed, following in zip(command.words, command.typed, [*command.words[1:], ""]):
            if flag := _THREAD_FLAGS.fullmatch(word):
                yield typed, flag[1] or following


def too_many_threads(script: Script) -> Iterator[Finding]:
    cpus = _job_cpus(script.job) if script.knows_job else None
    for place, text in thread_counts(script):
        if cpus and (threads := whole_number(text) or 0) > cpus:
            message = f"{threads} threads will take turns on the job's few CPUs, unless the site gives whole nodes"
            fix = f"ask for --cpus-per-task={threads}, and write $SLURM_CPUS_PER_TASK here"
            # A site may count cores as CPUs, each with two threads.
            is_sure = "cpus-per-task" in script.job and threads > 2 * cpus
            yield finding("too_many_threads", place, message, fix, is_sure=is_sure)


def tasks_for_threads(script: Script) -> Iterator[Finding]:
    tasks = job_tasks(script.job) or 1
    if tasks == 1 or not any(not set(TASK_COUNT_OPTIONS) & set(step.options) for step in plain_steps(script)):
        return
    for place, text in thread_counts(script):
        if TASK_COUNT_VARIABLE.fullmatch(text):
            message = f"srun starts {tasks} copies of the program, and each of them starts {tasks} threads"
            fix = f"ask for --ntasks=1 --cpus-per-task={tasks}, and write $SLURM_CPUS_PER_TASK here"
            yield finding("tasks_for_threads", place, message, fix)
