"""Steps that do not fit their job, that get other tasks, CPUs or threads than meant, or that wait for each other."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from slurmkit.findings import Finding
from slurmkit.lint.catalog import HasPosition, finding
from slurmkit.lint.parse.script import MPI_LAUNCHERS, JobScript, SrunCall, is_hidden
from slurmkit.model import step_model
from slurmkit.model.shape import Shape
from slurmkit.model.step_model import CPUS, GPUS, MEMORY, Amounts, Holder
from slurmkit.model.step_request import StepRequest, count, read_request
from slurmkit.notation import whole_number
from slurmkit.notation.gres import gpus_per_node
from slurmkit.notation.options import MEMORY_OPTIONS, TASK_COUNT_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.shell import Command
from slurmkit.notation.sizes import MIB
from slurmkit.site.job_shape import job_shape

MOST_THREADS_PER_CORE = 8  # as on POWER
_THREAD_FLAGS = re.compile(r"--(?:(?:num[-_]?|n)?threads|runThreadN|cpus|cores)(?:=(.*))?")
_BUILDERS = ("make", "gmake", "ninja", "cmake")
_BUILD_JOBS = re.compile(r" (?:-j ?|--jobs[= ]|--parallel )(\d{1,9})\b")
_ANOTHER_JOB = ("jobid", "het-group", "multi-prog")
TASK_COUNT_VARIABLE = re.compile(r"\$\{?SLURM_(NTASKS|NPROCS)\}?")


def exact_nodes(shape: Shape) -> int | None:
    return shape.nodes if shape.nodes == shape.most_nodes else None


def job_tasks(script: JobScript) -> int | None:
    """Return the tasks that an srun with no count inherits, or None if the job names no count."""
    return script.shape.tasks if {"ntasks", "ntasks-per-node"} & set(script.job) else None


def on_largest_cores(cpus: int, shape: Shape) -> int:
    """Return what `cpus` on one node can grow to, since Slurm grants whole cores and lint does not know their size."""
    if shape.limits_its_threads:  # each CPU that it asks for may then bring a core
        return cpus * MOST_THREADS_PER_CORE
    return replace(shape, cpus_per_node=cpus, cpus_per_core=MOST_THREADS_PER_CORE).cpus_on_whole_cores


def _job_cpus(script: JobScript) -> tuple[int, int] | None:
    """Return the most CPUs that the job gets on cores of one thread, and on the largest. None if the site decides."""
    shape = script.shape
    is_sized = job_tasks(script) or {"cpus-per-task", "cpus-per-gpu"} & set(script.job)
    if not is_sized or "exclusive" in script.job or not (shape.most_cpus and shape.most_nodes):
        return None
    on_cores = shape.most_cpus + (MOST_THREADS_PER_CORE - 1) * shape.most_nodes
    if shape.limits_its_threads:
        on_cores = on_largest_cores(shape.most_cpus, shape)
    if shape.most_cpus_per_node:
        on_cores = min(on_cores, on_largest_cores(shape.most_cpus_per_node, shape) * shape.most_nodes)
    return shape.most_cpus, on_cores


def plain_steps(script: JobScript) -> list[SrunCall]:
    """Return the steps that run in this job, and take from it what their options do not say."""
    resizes = any(re.fullmatch(r"SLURM_(NTASKS.*|NPROCS|NNODES|JOB_NUM_NODES)", name) for name in script.variables)
    if not script.knows_job or resizes or any(command.program == "salloc" for command in script.shell.commands):
        return []
    return [step for step in script.steps if not any(option in step.options for option in _ANOTHER_JOB)]


def _too_large(step: SrunCall, wanted: str, has: str, unless: str | None = None) -> Finding:
    message = f"this step asks for {wanted}, but the job asks for {has}, so the step cannot start"
    if unless:
        message += f" unless {unless}"
    fix = "ask for more in the #SBATCH lines, or for less here"
    return finding("step_larger_than_job", step.command, message, fix, is_sure=not unless)


def _too_many_cpus(step: SrunCall, script: JobScript) -> Finding | None:
    tasks, job_cpus = count(step.options, "ntasks"), _job_cpus(script)
    if not job_cpus or "overcommit" in step.options or (not tasks and "ntasks" in step.options):
        return None
    (asked, on_cores), inherited_tasks = job_cpus, job_tasks(script) or 1
    cpus = (tasks or inherited_tasks) * (count(step.options, "cpus-per-task") or 1)
    if cpus <= asked:
        return None
    unless = None
    if cpus <= on_cores:
        unless = "the site gives whole nodes, or its cores have enough threads"
    elif not {"cpus-per-task", "cpus-per-gpu"} & set(script.job) and (tasks or 0) <= inherited_tasks:
        unless = "the site gives whole nodes"  # whose guides leave -c out of the job, and give it to srun
    return _too_large(step, f"{cpus} CPUs", str(script.shape.cpus), unless)


def _larger_than_job(step: SrunCall, script: JobScript) -> Finding | None:
    job, shape, nodes = script.job, script.shape, count(step.options, "nodes")
    if nodes and shape.most_nodes and nodes > shape.most_nodes and ("nodes" in job or "ntasks" in job):
        return _too_large(step, f"{nodes} nodes", f"at most {shape.most_nodes}")
    is_known = not any(map(is_hidden, [*job.values(), *step.options.values()]))
    if shape.most_nodes == 1 and "exclusive" not in job and is_known:
        has, wants = shape.most_gpus_per_node, gpus_per_node(step.options, 1, 1)
        if has and wants and wants > has:
            return _too_large(step, f"{wants} GPUs", str(has))
    return _too_many_cpus(step, script)


def steps_larger_than_job(script: JobScript) -> Iterator[Finding]:
    return filter(None, (_larger_than_job(step, script) for step in plain_steps(script)))


def more_ranks_than_tasks(script: JobScript) -> Iterator[Finding]:
    tasks = job_tasks(script) if script.knows_job else None
    for command in script.shell.commands:
        text = " ".join(command.words)
        if not tasks or command.program not in MPI_LAUNCHERS or re.search("oversubscribe|host|machinefile", text, re.I):
            continue
        if (ranks := re.search(r" --?np? (\d{1,9}) ", text)) and int(ranks[1]) > tasks:
            message = f"Open MPI refuses to start {ranks[1]} ranks in a job with --ntasks={tasks}"
            fix = f"ask for --ntasks={ranks[1]}, or leave the count out here"
            yield finding("step_larger_than_job", command, message, fix, is_sure=False)


def step_task_counts(script: JobScript) -> Iterator[Finding]:
    tasks, nodes = job_tasks(script), exact_nodes(script.shape)
    if not tasks or not nodes:
        return
    is_inherited = "ntasks" in script.job or script.release.step_keeps_implied_task_count
    for step in plain_steps(script):
        if "ntasks" in step.options or any(is_hidden(step.options.get(name, "")) for name in ("nodes", "nodelist")):
            continue
        step_nodes, per_node = count(step.options, "nodes") or nodes, count(step.options, "ntasks-per-node")
        if per_node and (is_inherited or "nodes" not in step.options) and per_node * step_nodes < tasks:
            message = f"this step inherits the job's {tasks} tasks, and Slurm ignores its --ntasks-per-node={per_node}"
            yield finding("step_task_count", step.command, message, f"add --ntasks={per_node * step_nodes}")
        elif step_nodes < nodes and is_inherited and not set(TASK_COUNT_OPTIONS) & set(step.options):
            message = f"this step has {step_nodes} of the job's {nodes} nodes, but inherits all {tasks} of its tasks"
            yield finding("step_task_count", step.command, message, f"add --ntasks={tasks // nodes * step_nodes}")


def tasks_per_gpu_with_cpus(script: JobScript) -> Iterator[Finding]:
    release, job = script.release, script.job
    if not release.srun_may_refuse_tasks_per_gpu or "SLURM_TRES_PER_TASK" in script.shell.code:
        return
    if {"ntasks-per-gpu", "cpus-per-task"} <= set(job) and (steps := plain_steps(script)):
        message = f"on Slurm {release}, srun fails in a job that has both --ntasks-per-gpu and --cpus-per-task"
        fix = "put `unset SLURM_TRES_PER_TASK` before the first srun"
        yield finding(
            "tasks_per_gpu_with_cpus", steps[0].command, message, fix, is_sure=release.srun_refuses_tasks_per_gpu
        )


def cpus_per_task_not_inherited(script: JobScript, steps: list[SrunCall]) -> Iterator[Finding]:
    """Find exact steps that lose the job's --cpus-per-task. `steps` have the options that the site's policy adds."""
    cpus = count(script.job, "cpus-per-task") or 1
    if not script.release.srun_ignores_job_cpus_per_task or cpus <= 2 or "SRUN_CPUS_PER_TASK" in script.variables:
        return
    for step in steps:
        if {"exact", "exclusive"} & set(step.options) and not {"cpus-per-task", "cpus-per-gpu"} & set(step.options):
            message = f"on Slurm {script.release}, srun does not inherit the job's {cpus} CPUs a task, and takes one"
            yield finding("cpus_per_task_not_inherited", step.command, message, f"add --cpus-per-task={cpus}")


def thread_counts(script: JobScript) -> Iterator[tuple[HasPosition, str]]:
    """Yield each place where the script tells a program how many threads to start, with what it says."""
    yield from ((one, one.value) for one in script.shell.assignments if one.name == "OMP_NUM_THREADS")
    for command in script.shell.commands:
        if command.only_prints or command.program in ("sbatch", "snakemake"):
            continue
        for word, typed, following in zip(command.words, command.typed, [*command.words[1:], ""]):
            if flag := _THREAD_FLAGS.fullmatch(word):
                yield typed, flag[1] or following


def too_many_threads(script: JobScript) -> Iterator[Finding]:
    cpus, _ = (script.knows_job and _job_cpus(script)) or (0, 0)
    for place, text in thread_counts(script):
        if cpus and (threads := whole_number(text) or 0) > cpus:
            # A site may count each core as one CPU, however many threads it has.
            fits_cores = threads <= MOST_THREADS_PER_CORE * cpus
            message = f"{threads} threads will take turns on the job's few CPUs, unless the site gives whole nodes"
            message += ", or its cores have enough threads" if fits_cores else ""
            fix = f"ask for --cpus-per-task={threads}, and write $SLURM_CPUS_PER_TASK here"
            is_sure = bool({"cpus-per-task", "cpus-per-gpu"} & set(script.job)) and not fits_cores
            yield finding("too_many_threads", place, message, fix, is_sure=is_sure)


def too_many_build_jobs(script: JobScript) -> Iterator[Finding]:
    cpus, _ = (script.knows_job and _job_cpus(script)) or (0, 0)
    for command in script.shell.commands if cpus else ():
        found = command.program in _BUILDERS and _BUILD_JOBS.search(" ".join(command.words))
        if found and int(found[1]) > cpus:
            message = f"{found[1]} compilers will take turns on the job's {cpus} CPUs, and share its memory"
            yield finding(
                "too_many_threads", command, message, "write $SLURM_CPUS_ON_NODE for the count", is_sure=False
            )


def tasks_for_threads(script: JobScript) -> Iterator[Finding]:
    tasks = job_tasks(script) or 1
    if tasks == 1 or not any(not set(TASK_COUNT_OPTIONS) & set(step.options) for step in plain_steps(script)):
        return
    for place, text in thread_counts(script):
        if TASK_COUNT_VARIABLE.fullmatch(text):
            message = f"srun starts {tasks} copies of the program, and each of them starts {tasks} threads"
            fix = f"ask for --ntasks=1 --cpus-per-task={tasks}, and write $SLURM_CPUS_PER_TASK here"
            yield finding("tasks_for_threads", place, message, fix)


Options = Mapping[str, str]
_CPUS_OF_A_LARGE_NODE = 4096
_MOST_STEPS_COMPARED = 8  # each new step is compared with the first few that still run


def _at_least(options: Options) -> dict[str, str]:
    """Replace each value that a variable hides with the one that blocks least."""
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


def _blocked(first: SrunCall, second: SrunCall, job: Options, environ: Options, release: Release) -> Finding | None:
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
    message = found.message if is_sure else f"{found.message}, unless large cores or an uneven job leave it room"
    return finding("blocked_step", second.command, message, fix, is_sure=is_sure)


def blocked_steps(
    commands: Sequence[Command], steps: Sequence[SrunCall], job: Options, environ: Options, release: Release
) -> Iterator[Finding]:
    """Find steps that are started to run together, of which one waits. `environ` is what the steps inherit."""
    environ = _at_least(environ)
    step_of_command = {id(step.command): step for step in steps}
    waiting_loops = {loop for command in commands if command.program == "wait" for loop in command.scope.loops}
    running: list[SrunCall] = []
    for command in commands:
        if command.program in ("wait", "kill", "scancel"):
            running.clear()
        if not (step := step_of_command.get(id(command))):
            continue
        earlier = [one for one in running if one.command.can_meet(command)]
        # The innermost loop starts it again first, unless that loop waits.
        if command.scope.restarted_by and max(command.scope.restarted_by) not in waiting_loops:
            earlier.append(step)
        if found := next(filter(None, (_blocked(first, step, job, environ, release) for first in earlier)), None):
            yield found
        is_new = all((one.options, one.command.scope) != (step.options, command.scope) for one in running)
        if command.scope.in_background and is_new and len(running) < _MOST_STEPS_COMPARED:
            running.append(step)
