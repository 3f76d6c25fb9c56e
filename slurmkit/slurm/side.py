"""Running a helper beside a job's steps, so that it blocks none of them and gets no GPU."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from slurmkit.errors import BadValueError, quoted
from slurmkit.notation.devices import VISIBLE_DEVICES

# What srun would take as the step's own request. Beside the GPU options, --gres=none fails or is ignored.
_REQUESTS = re.compile(
    r"SLURM_(GPUS.*|GPU_(BIND|FREQ)|GRES.*|CPUS_PER_(GPU|TASK)|MEM_PER_.*|NTASKS.*|NPROCS|TRES_.*|(CPU|MEM)_BIND.*"
    r"|EXCLUSIVE|EXACT|DISTRIBUTION|STEP_GPUS)|SRUN_CPUS_PER_TASK"
)


def without_gpus(environ: Mapping[str, str]) -> dict[str, str]:
    return {**environ, **dict.fromkeys(VISIBLE_DEVICES, ""), "SLURM_GPUS_ON_NODE": "0"}


def as_step(command: Sequence[str], environ: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """An srun for Slurm 22.05 or later, and its environment. The step runs on this node if that is the job's."""
    node = environ.get("SLURMD_NODENAME")
    place = [f"--nodelist={node}"] if node else []
    # Slurm unsets the GPU variables, which to CUDA means every GPU at a site that does not confine devices.
    emptied = ["env", *(f"{name}=" for name in VISIBLE_DEVICES)]
    options = ["--overlap", "--gres=none", "--mem=0", "--nodes=1", "--ntasks=1", *place]
    kept = {name: value for name, value in environ.items() if not _REQUESTS.fullmatch(name)}
    # Through sh, as env would take a program with = in its name for a variable. srun reads a lone : as a separator.
    quoted_words = " ".join("':'" if word == ":" else f'"${{{n}}}"' for n, word in enumerate(command, start=1))
    words = ["" if word == ":" else word for word in command]
    return ["srun", *options, *emptied, "sh", "-c", f"exec {quoted_words}", "slurmkit side", *words], kept


def become(argv: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that `kill $!` reaches the helper and its exit status is ours."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), environ)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadValueError(f"cannot run {quoted(argv[0])}: {cause}; check its name and PATH") from None
