"""Options that sbatch refuses together, or refuses without another, by release."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from slurmkit.errors import BadValueError
from slurmkit.notation.gpu_counts import Clash, gpu_clashes
from slurmkit.notation.gres import count_gres_gpus
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.option_table import MEMORY_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.times import parse_duration, whole_minutes
from slurmkit.notation.value_syntax import names_file_or_feature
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


def _minutes(text: str) -> int:
    """0 for no limit."""
    duration = parse_duration(text)
    return whole_minutes(duration) if duration else 0


def _time_clashes(options: Options) -> Iterator[Clash]:
    most, least = _minutes(options.get("time", "")), _minutes(options.get("time-min", ""))
    if 0 < most < least:
        yield Clash(("time-min", "time"), "--time-min is longer than --time", "lower --time-min, or raise --time")


def _node_names(text: str) -> set[str]:
    try:
        return set() if names_file_or_feature(text) else set(expand_hostlist(text))
    except BadValueError:
        return set()


def _node_list_clashes(options: Options, release: Release) -> Iterator[Clash]:
    wanted = _node_names(options.get("nodelist", ""))
    if wanted and (both := wanted & _node_names(options.get("exclude", ""))):
        yield Clash(("nodelist", "exclude"), f"{min(both)} is in both --nodelist and --exclude", "keep it in one")
    most = re.fullmatch(r"(?:\d+-)?([1-9]\d{0,8})", options.get("nodes", ""))
    if most and len(wanted) > int(most[1]) and not release.nodelist_may_be_longer_than_job:
        reason = f"--nodelist names {len(wanted)} nodes, and on Slurm {release} the job must have them all"
        yield Clash(("nodelist", "nodes"), reason, f"write --nodes={len(wanted)}, or --exclude the unwanted nodes")


def clashes_across(components: Sequence[Options]) -> Iterator[tuple[int, Clash]]:
    """In a heterogeneous job, each with the index of the component at fault."""
    has_mem = False
    for index, options in enumerate(components):
        if "array" in options and len(components) > 1:
            yield index, Clash(("array",), "a heterogeneous job cannot be an array", "submit it once for each task")
        for name in ("mem-per-cpu", "mem-per-gpu"):
            if has_mem and name in options:
                reason = f"sbatch carries an earlier component's --mem over, and it cannot go with --{name}"
                yield index, Clash((name,), reason, "write --mem here too")
        has_mem = has_mem or "mem" in options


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
    yield from _time_clashes(options)
    yield from _node_list_clashes(options, release)
    yield from gpu_clashes(options, release)
