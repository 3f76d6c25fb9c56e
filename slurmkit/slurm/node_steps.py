"""Long-lived steps of the current job, one to a node."""

from __future__ import annotations

import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurmkit.context.allocation import Allocation
from slurmkit.context.place import het_suffixes
from slurmkit.context.variables import Variables
from slurmkit.errors import SlurmCommandError
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.slurm.commands import run

END_SECONDS = 10
_OF_THE_WHOLE_JOB = re.compile(
    r"SLURM_(JOB_(NAME|NODELIST|NUM_NODES|CPUS_PER_NODE|ACCOUNT|QOS)|ARRAY_\w+|SUBMIT_\w+|RESTART_COUNT)"
)


def node_addresses(nodes: Sequence[str]) -> list[str]:
    """The NodeAddr of these nodes, or of all."""
    return run(
        ["sinfo", "--noheader", "--Node", "--format=%o", *([f"--nodes={','.join(nodes)}"] * bool(nodes))]
    ).split()


def job_of_each_node(job: Allocation, environ: Mapping[str, str]) -> dict[str, list[str]]:
    """srun's options that name the job, or the component of a heterogeneous one, that has each node."""
    variables, found = Variables(environ), {node: [f"--jobid={job.job_id}"] for node in job.nodes}
    for group, suffix in reversed(list(enumerate(het_suffixes(variables)))):
        for node in expand_hostlist(variables.text(f"SLURM_JOB_NODELIST{suffix}")):
            found[node] = [f"--jobid={job.job_id}", f"--het-group={group}"]
    return found


def whole_job_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Those that a step from `start` lacks, or has for its one node only. A task's own srun needs them."""
    is_heterogeneous = bool(het_suffixes(Variables(environ)))  # then they would describe another component
    return {
        name: value for name, value in environ.items() if _OF_THE_WHOLE_JOB.fullmatch(name) and not is_heterogeneous
    }


def start(
    job: Sequence[str], node: str, command: Sequence[str], log: Path, env: Mapping[str, str], directory: str
) -> subprocess.Popen[bytes]:
    """One task that has all of the job's part of `node`, and blocks no other step. `env` must name no job."""
    argv = ["srun", *job, f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--job-name=slurmkit-workers"]
    # --mem=0 is the job's memory on that node. --export undoes a job's --export=NONE, which srun would inherit.
    argv += ["--overlap", "--whole", "--mem=0", "--cpu-bind=none", "--mpi=none", "--export=ALL", f"--chdir={directory}"]
    try:
        with log.open("wb") as file:
            # In a session of its own, as Ctrl-C is for the driver to handle.
            return subprocess.Popen(
                [*argv, *command], stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, start_new_session=True
            )
    except OSError as error:
        raise SlurmCommandError(f"srun could not be started: {error}") from None


def end(sruns: Sequence[subprocess.Popen[bytes]]) -> None:
    for srun in sruns:
        srun.terminate()  # srun kills its step
    deadline = time.monotonic() + END_SECONDS
    for srun in sruns:
        try:
            srun.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            srun.kill()
            srun.wait()
