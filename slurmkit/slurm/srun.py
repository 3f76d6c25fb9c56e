"""slurmkit's own steps. Each has one task on a node, and runs beside the job's steps without blocking them."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import IO

from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE
from slurmkit.slurm.commands import not_started

# For a program of ours, whatever the job's and the site's defaults are. --export undoes a job's --export=NONE.
OWN_PROGRAM = ("--cpu-bind=none", "--mpi=none", "--export=ALL")


def job_options(job_id: int, het_group: int | None = None) -> list[str]:
    """Return the options that name a job, or one component of a heterogeneous job."""
    return [f"--jobid={job_id}"] if het_group is None else [f"--jobid={job_id}", f"--het-group={het_group}"]


def overlapping(nodes: Sequence[str], options: Sequence[str], command: Sequence[str]) -> list[str]:
    """The command line. With no `nodes`, Slurm chooses one. --mem=0 may use the job's memory, and reserves none."""
    count = len(nodes) or 1
    named = [f"--nodelist={','.join(nodes)}"] if nodes else []
    return ["srun", "--overlap", "--mem=0", f"--nodes={count}", f"--ntasks={count}", *named, *options, *command]


def start(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    stdin: int,
    output: int | IO[bytes] | None,
    errors: IO[bytes] | None = None,
) -> subprocess.Popen[bytes]:
    """Start an srun.

    `environ` must name no job. Without `errors`, they join `output`. The caller keeps the time, and calls `stop`.
    """
    # A user's preferences, such as SLURM_WAIT or a task prolog, are for their own steps.
    kept = {name: value for name, value in environ.items() if name not in OPTION_OF_VARIABLE}
    try:
        # In a session of its own, since Ctrl-C is for the caller to handle.
        stderr = errors or (None if output is None else subprocess.STDOUT)
        return subprocess.Popen(argv, env=kept, stdin=stdin, stdout=output, stderr=stderr, start_new_session=True)
    except OSError as error:
        raise not_started("srun", error) from None


def still_running(sruns: Sequence[subprocess.Popen[bytes]], seconds: float) -> list[subprocess.Popen[bytes]]:
    deadline = time.monotonic() + seconds
    for srun in sruns:
        with contextlib.suppress(subprocess.TimeoutExpired):
            srun.wait(max(deadline - time.monotonic(), 0))
    return [srun for srun in sruns if srun.returncode is None]


def stop(sruns: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    """End the sruns, gently at first.

    Tasks that read a pipe may end by themselves, as a step that succeeded. Each stage waits up to `seconds`.
    """
    for srun in sruns:
        if srun.stdin:
            srun.stdin.close()
    still_running([srun for srun in sruns if srun.stdin], seconds)
    for srun in sruns:
        srun.terminate()  # srun kills its step
    for srun in still_running(sruns, seconds):
        srun.kill()
        srun.wait()
