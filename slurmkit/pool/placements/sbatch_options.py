"""The sbatch options of worker jobs: those that the pool gives, and those that a user may not."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.notation import whole_number
from slurmkit.notation.gres import gpus_per_node
from slurmkit.notation.options import parse_command_line
from slurmkit.notation.releases import RELEASES
from slurmkit.notation.sizes import MIB
from slurmkit.pool.signals import WARNING_SIGNALS

_RESERVED = {
    "array": "give max_workers instead",
    "clusters": "workers must run on the driver's cluster",
    "error": "what tasks print goes to the driver",
    "output": "what tasks print goes to the driver",
    "quiet": "the pool needs the job id that sbatch prints",
    "requeue": "the pool runs lost tasks again by itself, up to `retries` times",
    "test-only": "no worker would start",
    "wait": "the pool waits by itself",
    "wrap": "the pool writes the script",
}


def check_options(words: Sequence[str]) -> int | None:
    """Refuse a user's options that the pool must set itself. Returns their --cpus-per-task, if any."""
    for word in words:
        if re.match(r"--[^=]*\s|-\w\s", word):
            raise BadValueError(f"sbatch option {quoted(word)} is two words; give each as an item of its own")
    # An abbreviation that fits one option in some release is refused in all, so the answer needs no cluster.
    readings = [parse_command_line("sbatch", words, release, unknown_takes_value=True) for release in RELEASES]
    for line, *others in readings:
        if line.argv or others:  # sbatch would take it for the script, or start another component
            word = line.argv[0] if line.argv else ":"
            raise BadValueError(f"sbatch option {quoted(word)} is not an option; write it like '--partition=short'")
        for name in line.options:
            if name in _RESERVED:
                raise BadValueError(f"sbatch option '--{name}' cannot be used: {_RESERVED[name]}")
    return whole_number(readings[-1][0].options.get("cpus-per-task", ""))


def resource_options(cpus: int, memory_bytes: int | None) -> list[str]:
    memory = [f"--mem={math.ceil(memory_bytes / MIB)}M"] if memory_bytes else []
    return ["--job-name=slurmkit-worker", "--nodes=1", "--ntasks=1", f"--cpus-per-task={cpus}", *memory]


def gpu_options(words: Sequence[str], gpus_per_worker: float | None) -> list[str]:
    """Return the GPU options to follow a user's, unless those ask for GPUs, as they must to choose a type."""
    given = _given(words)
    if not gpus_per_worker or gpus_per_node(given, nodes=1, tasks_per_node=1):
        return []
    others = [given["gres"]] if given.get("gres", "none") != "none" else []
    return [f"--gres={','.join([*others, f'gpu:{math.ceil(gpus_per_worker)}'])}"]


def sets_memory(words: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Whether a job's memory will be other than the site's default for its CPUs."""
    variables = {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_EXCLUSIVE"}
    return bool({"mem", "mem-per-cpu", "mem-per-gpu", "exclusive"} & _given(words).keys() or variables & environ.keys())


def _given(words: Sequence[str]) -> Mapping[str, str]:
    return parse_command_line("sbatch", words, RELEASES[-1], unknown_takes_value=True)[0].options


class RequestedWarning(NamedTuple):
    """The parts of --signal=FLAGS:TEXT."""

    flags: str
    text: str
    number: int


def requested_warning(words: Sequence[str], environ: Mapping[str, str]) -> RequestedWarning | None:
    """The warning that sbatch would ask for. None too for a signal that is no warning, such as TERM."""
    flags, _, text = _given(words).get("signal", environ.get("SBATCH_SIGNAL", "")).upper().rpartition(":")
    name = text.partition("@")[0].removeprefix("SIG")
    numbers = [number for number in WARNING_SIGNALS if name in (number.name[3:], f"{number:d}")]
    return RequestedWarning(flags, text, numbers[0]) if numbers else None


def signal_options(words: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """Return the --signal to follow a user's options. Without B:, Slurm warns only steps, and the agent is a script."""
    warning = requested_warning(words, environ)
    return [f"--signal=B{warning.flags}:{warning.text}"] if warning and "B" not in warning.flags else []
