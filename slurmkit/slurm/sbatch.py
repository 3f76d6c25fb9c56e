"""Submitting jobs with sbatch, and cancelling them, on this machine's own cluster."""

from __future__ import annotations

import re
import subprocess
import time
from collections.abc import Mapping, Sequence

from slurmkit.errors import SlurmCommandError
from slurmkit.escaping import quoted
from slurmkit.slurm.commands import OWN_CLUSTER, TIMEOUT_SECONDS, failed, not_started, run, timed_out


def _run_sbatch(arguments: Sequence[str], env: Mapping[str, str]) -> str:
    """Not by `run`: at MaxJobCount sbatch retries for two minutes, and only its stderr tells that from a hang."""
    try:
        process = subprocess.Popen(
            ["sbatch", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise not_started("sbatch", error) from None
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with process:
        while True:
            try:
                stdout, stderr = process.communicate(timeout=0.1)
                break
            except subprocess.TimeoutExpired as waiting:
                stdout, stderr = b"", waiting.stderr or b""
            if b"sleeping and retrying" in stderr:
                process.kill()
                break
            if time.monotonic() > deadline:
                process.kill()
                raise timed_out("sbatch", TIMEOUT_SECONDS)
    if process.returncode:
        raise failed("sbatch", process.returncode, stdout, stderr)
    return stdout.decode(errors="replace")


def submit(arguments: Sequence[str], env: Mapping[str, str]) -> str:
    """Returns the job's id."""
    kept = {name: value for name, value in env.items() if name not in (*OWN_CLUSTER, "SBATCH_CLUSTERS")}
    printed = _run_sbatch(["--parsable", *arguments], kept)
    # A site's wrapper or filter may print lines of its own.
    if not (found := re.findall(r"^(\d+)(?:;.*)?$", printed, re.M)):
        raise SlurmCommandError(f"sbatch printed no job id, but {quoted(printed)}")
    return str(found[-1])


def cancel(job_ids: Sequence[str]) -> None:
    if job_ids:
        run(["scancel", "--quiet", *job_ids], variables=OWN_CLUSTER)
