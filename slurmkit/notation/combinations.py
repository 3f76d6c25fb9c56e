"""Options that sbatch refuses together, or refuses without another, by release."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from slurmkit.notation.gres import count_gres_gpus, count_typed_gpus
from slurmkit.notation.option_table import MEMORY_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.values import leading_number

Options = Mapping[str, str]


class Clash(NamedTuple):
    options: tuple[str, ...]
    reason: str
    fix: str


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
    ("cpus-per-task", "cpus-per-gpu", None, _always),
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
    ("nodes", "gpus", None),
    ("gpus-per-node", "gpus", None),
    ("gpus-per-task", "gpus", None),
    ("gpus-per-task", "gpus-per-node", None),
    ("gpus-per-socket", "gpus", None),
    ("gpus-per-socket", "gpus-per-node", None),
    ("ntasks-per-gpu", "ntasks-per-tres", None),
    ("ntasks-per-tres", "ntasks-per-gpu", None),
]


def _number(options: Options, name: str) -> int:
    value = options.get(name, "")
    number = count_typed_gpus(value) if name.startswith("gpus") else leading_number(value) or 0
    if name == "nodes":  # sbatch drops the nodes that would get no task
        return min(number, _number(options, "ntasks") or number)
    return number


def _missing_partners(options: Options) -> Iterator[Clash]:
    if _number(options, "gpus-per-socket") and not {"sockets-per-node", "extra-node-info"} & set(options):
        yield Clash(("gpus-per-socket",), "--gpus-per-socket needs --sockets-per-node", "add --sockets-per-node=1")


def clashes(options: Options, release: Release) -> Iterator[Clash]:
    """Among the options of one component, whose values are valid."""
    for one, other, since, applies in _PAIRS:
        if one in options and other in options and release.is_within(since, None) and applies(options):
            yield Clash((one, other), f"--{one} and --{other} cannot go together", "keep one of them")
    for part, whole, since in _AT_MOST:
        if 0 < _number(options, whole) < _number(options, part) and release.is_within(since, None):
            reason = f"--{part}={_number(options, part)} is more than --{whole}={_number(options, whole)}"
            yield Clash((part, whole), reason, f"lower --{part}, or raise --{whole}")
    yield from _missing_partners(options)
