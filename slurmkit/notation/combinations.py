"""Options that sbatch refuses together, or refuses without another, by release."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping

from slurmkit.notation.gpu_counts import Clash, gpu_clashes
from slurmkit.notation.gres import count_gres_gpus
from slurmkit.notation.option_table import MEMORY_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.values import leading_number

Options = Mapping[str, str]


def _always(options: Options) -> bool:
    return True


def _gres_has_gpus(options: Options) -> bool:
    return count_gres_gpus(options["gres"]) > 0


def _tres_has_cpus(options: Options) -> bool:
    return "cpu" in options["tres-per-task"]


def _tres_has_gpus(options: Options) -> bool:
    return "gpu" in options["tres-per-task"]


# Each row is: two options, the first release that refuses them together, and what else must be so.
_PAIRS: list[tuple[str, str, str | None, Callable[[Options], bool]]] = [
    *((one, other, None, _always) for one, other in itertools.combinations(MEMORY_OPTIONS, 2)),
    *(("ntasks-per-gpu", other, None, _always) for other in ("gpus-per-task", "gpus-per-socket", "ntasks-per-node")),
    *(("ntasks-per-tres", other, None, _always) for other in ("gpus-per-task", "gpus-per-socket", "ntasks-per-node")),
    ("bb", "bbf", None, _always),
    ("core-spec", "thread-spec", "21.08", _always),
    ("cpus-per-task", "cpus-per-gpu", "21.08", _always),
    ("exclusive", "oversubscribe", "23.02", _always),
    ("ntasks-per-gpu", "tres-per-task", "23.02", _always),
    ("ntasks-per-tres", "tres-per-task", "23.02", _always),
    ("cpus-per-task", "tres-per-task", "23.11", _tres_has_cpus),
    ("cpus-per-gpu", "tres-per-task", "23.11", _tres_has_cpus),
    ("gpus-per-task", "tres-per-task", "23.11", _tres_has_gpus),
    ("nodes", "distribution", "23.11", lambda options: options["distribution"].lower().startswith("arbitrary")),
    ("gres", "gpus-per-node", "26.05", _gres_has_gpus),
]
# Each row is: an option, one whose number it may not pass, and the first release that minds.
_AT_MOST = [
    ("ntasks-per-core", "threads-per-core", "23.02"),
    ("ntasks-per-gpu", "ntasks-per-tres", None),
    ("ntasks-per-tres", "ntasks-per-gpu", None),
]


def clashes(options: Options, release: Release) -> Iterator[Clash]:
    """Among the options of one component, whose values are valid."""
    for one, other, since, applies in _PAIRS:
        if one in options and other in options and release.is_within(since, None) and applies(options):
            yield Clash((one, other), f"--{one} and --{other} cannot go together", "keep one of them")
    for part, whole, since in _AT_MOST:
        least, most = (leading_number(options.get(name, "")) or 0 for name in (part, whole))
        if 0 < most < least and release.is_within(since, None):
            reason = f"--{part}={least} is more than --{whole}={most}"
            yield Clash((part, whole), reason, f"lower --{part}, or raise --{whole}")
    if "batch" in options and "constraint" not in options:
        yield Clash(("batch",), "--batch chooses among the features of --constraint", "add --constraint")
    yield from gpu_clashes(options, release)
