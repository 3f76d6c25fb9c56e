"""Options that sbatch refuses together or without another, and counts of GPUs that do not add up, by release."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.notation.gres import Gres, as_gres, count_gres_gpus, gpu_items
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.options import GPU_OPTIONS, MEMORY_OPTIONS
from slurmkit.notation.releases import Release
from slurmkit.notation.times import parse_duration, whole_minutes
from slurmkit.notation.values import leading_number, names_file_or_feature

Options = Mapping[str, str]
# Each row is an option, and one whose number must be a multiple of its number.
_MULTIPLES = [
    ("gpus-per-node", "gpus"),
    ("gpus-per-task", "gpus"),
    ("gpus-per-task", "gpus-per-node"),
    ("gpus-per-socket", "gpus-per-node"),
    ("gpus-per-task", "gpus-per-socket"),
]
# Each row is a whole, its part, and the option that must say how many parts the whole has.
_QUOTIENTS = [
    ("gpus", "gpus-per-task", "ntasks"),
    ("gpus-per-node", "gpus-per-task", "ntasks-per-node"),
    ("gpus-per-node", "gpus-per-socket", "sockets-per-node"),
]


class Clash(NamedTuple):
    options: tuple[str, ...]
    reason: str
    fix: str


def _requested(options: Options) -> list[tuple[str, Gres]]:
    """Return each request for GPUs, with the option that makes it."""
    names = filter(options.__contains__, GPU_OPTIONS)
    lists = {name: options[name] if name == "gres" else as_gres(options[name]) for name in names}
    return [(name, item) for name, text in lists.items() for item in gpu_items(text) if item.amount]


def _gpu_counts(options: Options) -> dict[str, int]:
    """Count the GPUs of each option, with --gres as --gpus-per-node. Empty for several types, which count apart."""
    requested = _requested(options)
    counts = {"gpus-per-node" if name == "gres" else name: item.amount for name, item in requested}
    is_one_type = len({item.type for _, item in requested}) == 1
    return counts if is_one_type and len(counts) == len(requested) else {}


def _number(options: Options, name: str) -> int:
    return leading_number(options.get(name, "")) or 0


def _has_task_count(options: Options, release: Release) -> bool:
    """Tell whether the options give a number of tasks, or let sbatch work one out."""
    if {"ntasks", "nodelist", "nodefile", "extra-node-info"} & set(options):
        return True
    if "nodes" not in options:
        return "ntasks-per-node" in options and release.tasks_per_node_implies_one_node
    multiplying = {"ntasks-per-node", "ntasks-per-gpu", "sockets-per-node", "cores-per-socket", "threads-per-core"}
    return bool(multiplying & set(options)) or "cpus-per-task" not in options


def _is_asked_for(options: Options, name: str) -> bool:
    return name in options and not re.search(r"(^|[:=])\s*([-+]?0+[A-Za-z]*)?$", options[name].strip(","))


def _missing_partners(options: Options, release: Release) -> Iterator[Clash]:
    has_tasks = _has_task_count(options, release)
    per_gpu = next((name for name in ("ntasks-per-gpu", "ntasks-per-tres") if name in options), None)
    if _is_asked_for(options, "gpus-per-socket") and not {"sockets-per-node", "extra-node-info"} & set(options):
        yield Clash(("gpus-per-socket",), "--gpus-per-socket needs --sockets-per-node", "add --sockets-per-node=1")
    per_task = options.get("gpus-per-task", "")
    is_counted = _is_asked_for(options, "gpus-per-task") and re.fullmatch(r"(\w+:)?-?\d[.\d,]*", per_task)
    add_tasks = "add --nodes=1" if "ntasks-per-node" in options else "add --ntasks=1"
    if is_counted and "gpus" not in options and not has_tasks:
        yield Clash(("gpus-per-task",), "--gpus-per-task needs a number of tasks", add_tasks)
    if re.match("gres/gpu", options.get("tres-per-task", "")) and "gpus" not in options and not has_tasks:
        yield Clash(("tres-per-task",), "--tres-per-task needs a number of tasks", add_tasks)
    if not release.mem_per_gpu_needs_gpus or any(name in options for name in (*GPU_OPTIONS, "tres-per-task")):
        return
    if per_gpu and not has_tasks and "nodes" not in options:
        yield Clash((per_gpu,), f"--{per_gpu} needs a number of GPUs or of tasks", "add --gpus=1")
    tasks, tasks_per_gpu = _number(options, "ntasks"), _number(options, per_gpu or "")
    if per_gpu and 0 < tasks_per_gpu < tasks and tasks % tasks_per_gpu:  # with fewer tasks, the job gets no GPU
        yield Clash(("ntasks", per_gpu), f"--ntasks is not a multiple of --{per_gpu}", "change one of them")
    for name in ("cpus-per-gpu", "mem-per-gpu") if release.cpus_per_gpu_needs_gpus else ("mem-per-gpu",):
        if _is_asked_for(options, name) and not per_gpu:
            yield Clash((name,), f"--{name} needs a job that asks for GPUs", "add --gpus-per-node=1")


def _wrong_numbers(options: Options, counts: Mapping[str, int]) -> Iterator[Clash]:
    def typed(name: str) -> str:
        return "gres" if name == "gpus-per-node" and name not in options else name

    def shown(name: str) -> str:
        return f"--{typed(name)}={options[typed(name)]}"

    for part, whole in _MULTIPLES:
        if part in counts and whole in counts and counts[whole] % counts[part]:
            reason = f"{shown(whole)} is not a multiple of {shown(part)}"
            yield Clash((typed(part), typed(whole)), reason, "keep one of them")
            return
    for whole, part, quotient in _QUOTIENTS:
        if whole in counts and part in counts and _number(options, quotient) not in (0, counts[whole] // counts[part]):
            reason = f"{shown(whole)} and {shown(part)} do not fit {shown(quotient)}"
            yield Clash((typed(whole), part, quotient), reason, f"write --{quotient}={counts[whole] // counts[part]}")
    nodes = _number(options, "nodes")
    nodes = min(nodes, _number(options, "ntasks") or nodes)  # sbatch drops the nodes that would get no task
    has_both = "gpus" in counts and "gpus-per-node" in counts
    if nodes > counts.get("gpus", nodes):
        reason = f"{shown('gpus')} counts the GPUs of all nodes, and is too few for {shown('nodes')}"
        yield Clash(("gpus", "nodes"), reason, f"write --gpus-per-node={options['gpus']}")
    elif has_both and options.get("nodes", "").isdigit() and nodes != counts["gpus"] // counts["gpus-per-node"]:
        reason = f"{shown('gpus')} and {shown('gpus-per-node')} do not fit {shown('nodes')}"
        yield Clash(("gpus", typed("gpus-per-node"), "nodes"), reason, "keep one of the two GPU options")


def _with_and_without_kind(options: Options) -> Iterator[Clash]:
    with_kind = [(name, item.type) for name, item in _requested(options) if item.type[:1].isalpha()]
    without_kind = [name for name, item in _requested(options) if not item.type]
    if with_kind and without_kind:
        (one, kind), other = with_kind[0], without_kind[0]
        reason = f"--{one} names a kind of GPU, and --{other} asks for GPUs of any kind"
        yield Clash((one, other), reason, f"name {kind} in both, or in neither")


def _gpu_clashes(options: Options, release: Release) -> Iterator[Clash]:
    yield from _with_and_without_kind(options)
    yield from _missing_partners(options, release)
    yield from _wrong_numbers(options, _gpu_counts(options))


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
    """Return a time limit in minutes, or 0 for none."""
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
    """Yield the clashes between a heterogeneous job's components, each with the index of the one at fault."""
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
    """Yield the clashes among the options of one component, whose values are valid."""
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
    yield from _gpu_clashes(options, release)
