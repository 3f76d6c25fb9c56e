"""The steps that hold a pool's workers in the current job, one to a node."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurmkit.context import Variables, het_suffixes
from slurmkit.context.allocation import Allocation
from slurmkit.errors import SlurmCommandError
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.slurm import srun

_OF_THE_WHOLE_JOB = re.compile(
    r"SLURM_(JOB_(NAME|NODELIST|NUM_NODES|CPUS_PER_NODE|ACCOUNT|QOS)|ARRAY_\w+|SUBMIT_\w+|RESTART_COUNT)"
)


def job_of_each_node(job: Allocation, environ: Mapping[str, str]) -> dict[str, list[str]]:
    """srun's options that name the job, or the component of a heterogeneous one, that has each node."""
    variables, found = Variables(environ), {node: srun.job_options(job.job_id) for node in job.nodes}
    for group, suffix in reversed(list(enumerate(het_suffixes(variables)))):
        for node in expand_hostlist(variables.text(f"SLURM_JOB_NODELIST{suffix}")):
            found[node] = srun.job_options(job.job_id, group)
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
    """One task that has all of the job's part of `node`. `env` must name no job."""
    options = [*job, *srun.OWN_PROGRAM, "--job-name=slurmkit-workers", "--whole", f"--chdir={directory}"]
    try:
        with log.open("wb") as file:
            return srun.start(srun.overlapping([node], options, command), env, stdin=subprocess.DEVNULL, output=file)
    except OSError as error:
        raise SlurmCommandError(f"cannot write the step's log: {error}") from None
