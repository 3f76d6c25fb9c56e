"""The sbatch options of worker jobs: those that the pool gives, and those that a user may not."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted
from slurmkit.notation import whole_number
from slurmkit.notation.gres import as_gres, gpu_items, gpu_types, gpus_per_node
from slurmkit.notation.options import options_of, parse_command_line, read_option
from slurmkit.notation.releases import RELEASES
from slurmkit.notation.sizes import MIB
from slurmkit.pool.request import Size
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
_OF_CPUS = ("cpus-per-task", "cpus-per-gpu")
_OF_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_OF_GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")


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


def gpu_options(words: Sequence[str], gpus_per_worker: float | None, users_words: Iterable[str] = ()) -> list[str]:
    """Return the GPU options to follow `words`, unless those ask for GPUs, as they must to choose a type.

    The type and the other GRES come from `users_words`, which may have asked for another number of GPUs.
    """
    if gpus_per_node(_given(words), nodes=1, tasks_per_node=1):
        return []
    given = {**_given(list(users_words)), **_given(words)}
    items = [item for item in given.get("gres", "").split(",") if item not in ("", "none")]
    types = gpu_types(",".join([*items, *(as_gres(given.get(name, "")) for name in _OF_GPUS[1:4])]))
    ours = [":".join(["gpu", *types[:1], str(math.ceil(gpus_per_worker))])] if gpus_per_worker else []
    gres = [*(item for item in items if not gpu_items(item)), *ours]
    return [f"--gres={','.join(gres)}"] if gres and (ours or "gres" not in _given(words)) else []


def without_sizes(words: Iterable[str], size: Size, own: Size, is_grown: bool) -> list[str]:
    """Leave out the options that give a job what `size` has otherwise than `own`, since some of them exclude ours."""
    has_other_gpus = size.gpus != own.gpus
    names = {*_OF_GPUS, *(() if size.gpus else ["mem-per-gpu"])} if has_other_gpus else set()
    names.update(_OF_CPUS if has_other_gpus or size.cpus != own.cpus else ())
    names.update(_OF_MEMORY if is_grown or size.memory_bytes != own.memory_bytes else ())
    known, rest, kept = options_of("sbatch", RELEASES[-1]), deque(words), []
    while rest:
        taken = [rest.popleft()]
        uses = read_option(taken[0], rest[0] if rest else None, known) if taken[0].startswith("-") else []
        taken += [rest.popleft()] if uses and uses[-1].takes_next_word else []
        if not (uses and uses[-1].option and uses[-1].option.name in names):
            kept += taken
        else:  # as in -Oc4, where only the last letter takes a value
            kept += [f"--{use.option.name}" for use in uses[:-1] if use.option]
    return kept


def partitions(words: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    return list(filter(None, _given(words).get("partition", environ.get("SBATCH_PARTITION", "")).split(",")))


def sets_memory(words: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Whether a job's memory will be other than the site's default for its CPUs."""
    variables = {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_EXCLUSIVE"}
    return bool({*_OF_MEMORY, "exclusive"} & _given(words).keys() or variables & environ.keys())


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
