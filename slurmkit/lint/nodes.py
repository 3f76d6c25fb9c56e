"""Nodes that a job asks for and nothing uses. A batch script runs on the first node alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from slurmkit.findings import Finding
from slurmkit.lint.script import Script
from slurmkit.slurm.step_request import count

# Anything that hints at reaching another node: launchers, libraries, solvers with their own MPI, and node lists.
_REACHES_OUT = re.compile(
    r"srun|mpirun|mpiexec|mpprun|\b(ibrun|aprun|jsrun|orterun|prun|charmrun|upcrun|oshrun|ssh|pdsh|clush|mympirun)\b"
    r"|torchrun|torch\.distributed\.(run|launch)|deepspeed|horovodrun|accelerate|\bray\b|dask|parsl|spark|launcher"
    r"|disbatch|pexpect|slurmkit\W+(run|Executor)|import.*\bExecutor|ClusterManagers|SlurmClusterManager|makeCluster"
    r"|\b(fluent|starccm|abaqus|orca|g09|g16|cfx5solve|comsol|ansys\w*|mapdl|molpro|qchem|rungms|foamJob|runParallel)\b"
    r"|node_?list|node_?file|host_?file|machine_?file|hostnames|availableWorkers|[ _-]mpi\b",
    re.I,
)
_HARMLESS = re.compile(
    r"[.:\[]|cd|cp|cat|conda|date|echo|exit|hostname|ls|mkdir|ml|module|mv|printf|pwd|rm|set|sleep|source|ulimit|wait"
)
_SHELL_SCRIPT = re.compile(r"\.(sh|bash|slurm|sbatch|csh)$")
_SETS_UP = re.compile(r"activate|conda|env|profile|bashrc|module|setup|init|vars", re.I)


def _may_launch(script: Script, read_beside: Callable[[str], str | None]) -> bool:
    if _REACHES_OUT.search(script.code):
        return True
    for command in script.commands:
        program, *arguments = command.words
        if re.search(r"[$`]", command.program) or program in ("eval", "make"):
            return True
        if program in ("source", ".") and arguments and _SETS_UP.search(arguments[0]):
            continue
        runs_script = command.program in ("bash", "sh", "source", ".") or _SHELL_SCRIPT.search(program)
        if runs_script or not _HARMLESS.fullmatch(program):
            texts = [text for word in command.words if (text := read_beside(word)) is not None]
            if any(map(_REACHES_OUT.search, texts)) or (runs_script and not texts):
                return True
    return False


def check_nodes(script: Script, read_beside: Callable[[str], str | None]) -> Iterator[Finding]:
    """`read_beside` gives the text of a file that the script names, if it can be found."""
    nodes = count(script.job()[0].options, "nodes") or 1
    if nodes > 1 and script.commands and not _may_launch(script, read_beside):
        yield Finding(
            "unused_nodes",
            f"the job asks for {nodes} nodes, but nothing here starts work on any but the first",
            "ask for --nodes=1, or start the program with srun",
            script.line_of("nodes"),
        )
