"""A step that runs beside a job's own steps: one task a node, holding no memory and no GPU."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence

from slurmkit.context.clean_env import clean_env
from slurmkit.errors import SlurmCommandError
from slurmkit.slurm.records import Job

STEP_NAME = "slurmkit-probe"
BLOCKS_NOTHING_FROM = (22, 5)  # before it, even an overlapping step keeps later steps waiting


def srun_argv(job: Job, nodes: Sequence[str], command: Sequence[str]) -> list[str]:
    component = [f"--het-group={job.het_job_offset}"] if job.het_job_id else []
    return [
        "srun",
        f"--jobid={job.het_job_id or job.job_id}",
        *component,
        f"--job-name={STEP_NAME}",
        *(f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"),
        *("--overlap", "--gres=none", "--mem=0", "--cpu-bind=none", "--mpi=none"),
        # One node's failure must not end the others' tasks.
        *("--kill-on-bad-exit=0", "--wait=0", "--no-kill"),
        *("--chdir=/", "--export=ALL", "--quiet"),
        *command,
    ]


def start(job: Job, nodes: Sequence[str], command: Sequence[str]) -> subprocess.Popen[bytes]:
    """The caller reads `stdout`, which has stderr too, keeps the time, and calls `stop`."""
    try:
        return subprocess.Popen(
            srun_argv(job, nodes, command),
            env=clean_env(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=os.name == "posix",  # Ctrl-C is ours: srun would only print the tasks' states
        )
    except OSError as error:
        raise SlurmCommandError(f"srun could not be started: {error.strerror}") from None


def stop(srun: subprocess.Popen[bytes]) -> None:
    """Close the tasks' input, so that they can end as a step that succeeded. Then insist."""
    assert srun.stdin
    for end in (srun.stdin.close, srun.terminate, srun.kill):
        end()
        try:
            srun.wait(3)
            return
        except subprocess.TimeoutExpired:
            continue
