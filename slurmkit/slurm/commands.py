"""Running one of Slurm's commands: an argument list, a time limit, and one kind of error."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from slurmkit.errors import SlurmCommandError, printable

TIMEOUT_SECONDS = 30.0
# A user's own filters and formats would change what we parse.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SCANCEL_", "SLURM_TIME_FORMAT", "SLURM_JSON", "SLURM_YAML")


def run(
    argv: Sequence[str],
    *,
    timeout: float = TIMEOUT_SECONDS,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    time_format: str | None = None,
) -> str:
    """What the command printed. Bytes that are not UTF-8 come back as surrogates, and line ends are left alone."""
    kept = {k: v for k, v in (os.environ if env is None else env).items() if not k.startswith(_PREFERENCES)}
    if time_format:
        kept["SLURM_TIME_FORMAT"] = time_format
    try:
        done = subprocess.run(
            argv, input=os.fsencode(stdin), capture_output=True, timeout=timeout, env=kept, check=False
        )
    except FileNotFoundError:
        raise SlurmCommandError(f"{argv[0]} is not on PATH; run this on a machine with Slurm's commands") from None
    except subprocess.TimeoutExpired:
        raise SlurmCommandError(f"{argv[0]} did not answer in {timeout:g} s; try `scontrol ping`") from None
    except OSError as error:
        raise SlurmCommandError(f"{argv[0]} could not be started: {error.strerror}") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
        raise SlurmCommandError(f"{argv[0]} failed: {printable('; '.join(said)) or f'exit {done.returncode}'}")
    return done.stdout.decode(errors="surrogateescape")


def installed_version() -> tuple[int, int]:
    """The release of the commands on PATH, such as (24, 11). Does not contact the controller."""
    # With no slurm.conf to read, srun retries for a minute even to print this. The daemons need none.
    try:
        printed = run(["srun", "--version"], timeout=10)
    except SlurmCommandError:
        if not (daemon := shutil.which("slurmd") or shutil.which("slurmctld")):
            raise
        printed = run([daemon, "-V"], timeout=10)
    if not (match := re.search(r"(\d+)\.(\d+)", printed)):
        raise SlurmCommandError(f"`srun --version` printed no version: {printable(printed.strip())}")
    return int(match[1]), int(match[2])
