"""How work gets to a job's other nodes. A batch script runs on the first node alone."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

from slurmkit.findings import Finding
from slurmkit.lint.catalog import finding
from slurmkit.lint.parse.script import MPI_LAUNCHERS, JobScript, is_hidden
from slurmkit.lint.rules.steps import TASK_COUNT_VARIABLE, job_tasks, plain_steps, thread_counts
from slurmkit.model.step_request import count
from slurmkit.notation import whole_number

ReadBeside = Callable[[str], "str | None"]
# Anything that hints at reaching another node: launchers, libraries, solvers with their own MPI, and node lists.
# It is slow to compile, and a job of one task has no use for it.
_REACHES_OUT = (
    r"(?i)srun|mpirun|mpiexec|mpprun|\b(ibrun|aprun|jsrun|orterun|prun|charmrun|upcrun|oshrun|ssh|pdsh|clush|mympirun)\b"
    r"|torchrun|torch\.distributed\.(run|launch)|deepspeed|horovodrun|accelerate|\bray\b|dask|parsl|spark|launcher"
    r"|disbatch|pexpect|slurmkit\W+(run|Executor)|import.{0,200}\bExecutor|ClusterManager|makeCluster"
    r"|\b(fluent|starccm|abaqus|orca|g09|g16|cfx5solve|comsol|ansys\w*|mapdl|molpro|qchem|rungms|foamJob|runParallel)\b"
    r"|node_?list|node_?file|host_?file|machine_?file|hostnames|availableWorkers|(?<![a-z])mpi(?![a-z])"
)
_HARMLESS = re.compile(
    r"[.:\[]|cd|cp|cat|conda|date|echo|exit|hostname|ls|mkdir|ml|module|mv|printf|pwd|rm|set|sleep|source|ulimit|wait"
)
_SHELL_SCRIPT = re.compile(r"\.(sh|bash|slurm|sbatch|csh)$")
_TORCH_LAUNCHER = re.compile(r"(\S*/)?(torchrun|python[\d.]* (-u )?-m torch\.distributed\.(run|launch))( |$)")
_WORKERS = re.compile(r"--nproc[-_]per[-_]node[= ](\S+)")
_POOL = re.compile(
    r"^[^#\n]*(slurmkit\.(Executor|dask_client)\(|from slurmkit import .*\b(Executor|dask_client)\b)", re.M
)
_FOR_ONE_RANK = re.compile(r"where\W{1,4}local|PROCID|NODEID|[Gg]et_rank|\branks?\(|\.rank\b")
_RUNS_IN_AN_ENVIRONMENT = ("uv", "poetry", "pixi", "conda", "apptainer", "singularity")
_STARTS_IT_ELSEWHERE = re.compile(r"srun|mpirun|mpiexec|ssh|pdsh|clush")
_NOTEBOOK = re.compile(r"jupyter|papermill|marimo|rserver|rstudio|\.ipynb|python[\d.]* +(-\w +)*-m ")
_CPUS_OF_A_COMMON_NODE = 64
_RECIPES = "slurmkit's docs/distributed.md has recipes"


def may_launch(script: JobScript, read_beside: ReadBeside) -> bool:
    if re.search(_REACHES_OUT, script.shell.code) or _NOTEBOOK.search(script.shell.code):
        return True
    texts: dict[str, str | None] = {}
    for command in script.shell.commands:
        program = command.words[0]
        if is_hidden(command.program) or program in ("eval", "make"):
            return True
        if program in ("source", ".") and not command.sources_own_code:
            continue
        runs_script = command.program in ("bash", "sh", "source", ".") or _SHELL_SCRIPT.search(program)
        if runs_script or not _HARMLESS.fullmatch(program):
            new = {word: read_beside(word) for word in command.words if word not in texts}
            texts |= new
            if any(re.search(_REACHES_OUT, text) for text in new.values() if text):
                return True
            if runs_script and all(texts[word] is None for word in command.words):
                return True
    return False


def _does_work(script: JobScript) -> bool:
    return any(not _HARMLESS.fullmatch(command.words[0]) for command in script.shell.commands)


def _may_start_its_own_ranks(script: JobScript) -> bool:
    """Tell whether a job of many tasks runs a solver from a module, with no sign that they are meant as threads."""
    programs = [command.words[0] for command in script.shell.commands]
    is_the_users = any(re.match(r"\./|python|Rscript|R$|julia", program) for program in programs)
    names_its_tasks = any(one.name == "SLURM_NTASKS" and not one.is_printed for one in script.shell.expansions)
    are_threads = any(text != "1" and "CPUS_PER_TASK" not in text for _, text in thread_counts(script))
    has_ranks = (names_its_tasks or (job_tasks(script) or 0) > script.shape.nodes) and not are_threads
    return has_ranks and not is_the_users and not {"module", "ml"}.isdisjoint(programs)


def _passes_on_its_size(script: JobScript) -> bool:
    """Tell whether a program is told both the job's nodes and its tasks, which suggests that it starts ranks."""
    size = {str(script.shape.nodes), str(job_tasks(script))}
    return len(size) == 2 and any(size <= set(command.words[1:]) for command in script.shell.commands)


def unused_nodes(script: JobScript, read_beside: ReadBeside) -> Iterator[Finding]:
    """Find a job of several nodes that uses only the first.

    `read_beside` gives the text of a file that the script names, if it can be found.
    """
    nodes = script.shape.nodes
    if nodes > 1 and script.shell.commands and not may_launch(script, read_beside):
        message = f"the job asks for {nodes} nodes, but nothing here starts work on any but the first"
        fix = "ask for --nodes=1. To use every node, a Python pool needs slurmkit.Executor, and an MPI program srun"
        if (job_tasks(script) or 0) > nodes:
            fix = (
                "put srun before a program that has ranks, and `srun slurmkit exec --distributed --` before PyTorch; "
                f"{_RECIPES}. A Python pool needs slurmkit.Executor, and anything else --nodes=1"
            )
        place = script.place_of("nodes", "ntasks-per-node")
        is_sure = not _may_start_its_own_ranks(script) and not _passes_on_its_size(script)
        yield finding("unused_nodes", place, message, fix, is_sure=is_sure)


def tasks_may_spread(script: JobScript, read_beside: ReadBeside) -> Iterator[Finding]:
    tasks = count(script.job, "ntasks") or 1
    if tasks == 1 or not script.knows_job or {"nodes", "ntasks-per-node", "nodelist"} & set(script.job):
        return
    if _does_work(script) and not may_launch(script, read_beside):
        cpus = script.shape.cpus
        are_threads = any(
            text == str(tasks) or TASK_COUNT_VARIABLE.fullmatch(text) for _, text in thread_counts(script)
        )
        message = (
            f"Slurm may put these {tasks} tasks on several nodes, but nothing here starts work on any but the first"
        )
        fix = f"ask for --nodes=1 --ntasks=1 --cpus-per-task={cpus}, or use slurmkit.Executor for a Python pool"
        is_sure = are_threads or cpus > _CPUS_OF_A_COMMON_NODE
        yield finding("tasks_may_spread", script.given["ntasks"], message, fix, is_sure=is_sure)


def _is_torch_launcher(words: list[str]) -> bool:
    starts = range(len(words)) if os.path.basename(words[0]) in _RUNS_IN_AN_ENVIRONMENT else [0]
    return any(_TORCH_LAUNCHER.match(" ".join(words[start : start + 4])) for start in starts)


def one_node_launchers(script: JobScript) -> Iterator[Finding]:
    nodes = script.shape.nodes
    if nodes == 1 or _STARTS_IT_ELSEWHERE.search(script.shell.code):
        return
    for command in script.shell.commands:
        if _is_torch_launcher(command.words):
            message = f"this launcher starts workers on its own node only, and the job has {nodes}"
            fix = f"start it on each with `srun --ntasks={nodes} --ntasks-per-node=1`, or ask for --nodes=1; {_RECIPES}"
            yield finding("one_node_launcher", command, message, fix)


def _starts_several_workers(words: list[str]) -> bool:
    found = _WORKERS.search(" ".join(words))
    return bool(found and found[1] != "1") and not re.search(r"--nnodes[= ]\S*(TASKS|NPROCS)", " ".join(words))


def workers_without_cpus(script: JobScript) -> Iterator[Finding]:
    cpus = script.shape.cpus_per_node
    if (
        not script.knows_job
        or {"exclusive", "mincpus"} & set(script.job)
        or (script.shape.nodes > 1 and "ntasks" in script.job)
    ):
        return
    for command in script.shell.commands:
        found = not command.only_prints and _WORKERS.search(" ".join(command.words))
        if found and (workers := whole_number(found[1]) or 0) > cpus:
            message = f"{workers} workers will take turns on {cpus} of the node's CPUs, unless the site adds more"
            yield finding(
                "too_many_threads",
                command,
                message,
                "ask for a few CPUs for each, with --cpus-per-gpu=4",
                is_sure=False,
            )


def _makes_a_pool(words: list[str], read_beside: ReadBeside) -> bool:
    """Tell whether a program makes a pool that is not meant for one rank alone."""
    line = " ".join(words)
    if re.search(r"(^|/|-m )slurmkit run ", line):
        return not _FOR_ONE_RANK.search(line)
    text = next((read_beside(word) for word in words if word.endswith(".py")), None) or ""
    return bool(_POOL.search(text)) and not _FOR_ONE_RANK.search(text)


def launchers_per_task(script: JobScript, read_beside: ReadBeside) -> Iterator[Finding]:
    for step in plain_steps(script):
        if any(is_hidden(step.options.get(name, "")) for name in ("ntasks", "ntasks-per-node", "nodes")):
            continue
        nodes = count(step.options, "nodes") or script.shape.most_nodes or 1
        per_node = count(step.options, "ntasks-per-node")
        tasks = count(step.options, "ntasks") or (per_node * nodes if per_node else job_tasks(script)) or nodes
        if os.path.basename(step.program[0]) in MPI_LAUNCHERS and tasks > 1:
            message = f"srun starts {tasks} copies of {step.program[0]}, and each starts the whole program"
            yield finding("launcher_per_task", step.command, message, "use srun or the MPI launcher, and not both")
        elif tasks > nodes and _is_torch_launcher(step.program) and _starts_several_workers(step.program):
            message = f"srun starts {tasks // nodes} launchers on each node, and each starts all of its workers"
            fix = f"add --ntasks={nodes} --ntasks-per-node=1 to this srun; {_RECIPES}"
            yield finding("launcher_per_task", step.command, message, fix)
        elif tasks > 1 and _makes_a_pool(step.program, read_beside):
            message = f"srun starts {tasks} copies of this program, and each does all the work with a pool of its own"
            yield finding("launcher_per_task", step.command, message, "take out srun. One pool uses the whole job")
