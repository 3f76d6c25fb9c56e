"""Whether a request fits some nodes, and which part of it does not.

Only what Slurm certainly needs is checked. So a shortfall is sure, while a fit may still fail on sockets or topology.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.notation.features import may_serve, node_counts
from slurmkit.slurm.capacity import NodeCapacity
from slurmkit.slurm.job_details import NodeRequest

MOST_CHANGES = 3


class Room(NamedTuple):
    """What one node has, or has free."""

    name: str
    features: frozenset[str]
    cpus: int
    mib: int
    gres: Mapping[str, int]
    is_idle: bool
    installed_gres: Mapping[str, int]


class Change(NamedTuple):
    option: str
    """Such as "with --mem=500M" or "without --exclusive"."""
    request: NodeRequest


class Shortfall(NamedTuple):
    wanted: str
    """Follows "it asks for"."""
    best: str
    """The most that the nodes give of it. Empty if they give none."""
    change: Change | None


def whole(node: NodeCapacity, most_cpus: int | None = None) -> Room:
    return Room(
        node.name,
        node.features,
        min(node.cpus, most_cpus or node.cpus),
        node.mib,
        node.gres,
        is_idle=True,
        installed_gres=node.gres,
    )


def free(node: NodeCapacity) -> Room:
    gres = {name: count - node.used_gres.get(name, 0) for name, count in node.gres.items()}
    cpus, mib = max(node.cpus - node.used_cpus, 0), max(node.mib - node.used_mib, 0)
    return Room(node.name, node.features, cpus, mib, gres, is_idle=not node.used_cpus, installed_gres=node.gres)


def _with_cpus_per_node(request: NodeRequest, cpus: int) -> Change | None:
    tasks_per_node, tasks = (max(n // request.cpus_per_task, 1) for n in (request.cpus_per_node, request.cpus))
    if not (each := cpus // tasks_per_node):
        return None
    smaller = replace(request, cpus_per_task=each, cpus_per_node=each * tasks_per_node, cpus=each * tasks)
    return Change(f"with --cpus-per-task={each}", smaller)


def _with_memory(request: NodeRequest, mib: int) -> Change | None:
    if request.mib_per_node:
        return Change(f"with --mem={mib}M", replace(request, mib_per_node=mib)) if mib else None
    each = mib // request.cpus_on_whole_cores
    return Change(f"with --mem-per-cpu={each}M", replace(request, mib_per_cpu=each)) if each else None


def _with_gres(request: NodeRequest, name: str, count: int) -> Change | None:
    if not count or request.gres:
        return None
    fewer = {
        other: min(wanted, count) if other in (name, name.partition(":")[0]) else wanted
        for other, wanted in request.gres_per_node.items()
    }
    return Change(f"with --gres={name}:{count}", replace(request, gres_per_node=fewer))


class _Need(NamedTuple):
    """Something that each of the job's nodes must have."""

    resource: str
    wanted: int
    measure: Callable[[Room], int]
    lower: Callable[[int], Change | None]


def _needs(request: NodeRequest) -> Iterator[_Need]:
    def of_gres(name: str, count: int) -> _Need:
        return _Need(name, count, lambda room: room.gres.get(name, 0), lambda best: _with_gres(request, name, best))

    # A type comes before its GRES, since it is the narrower.
    yield from (of_gres(name, count) for name, count in sorted(request.gres_per_node.items(), reverse=True))
    yield _Need("cpu", request.cpus_per_node, lambda room: room.cpus, lambda best: _with_cpus_per_node(request, best))
    yield _Need("mem", request.mib_on_a_node, lambda room: room.mib, lambda best: _with_memory(request, best))


def _binding(request: NodeRequest, rooms: Sequence[Room], measure: Callable[[Room], int]) -> int:
    """The most that enough nodes have, among them each that the job names."""
    named = [measure(room) for room in rooms if room.name in request.required]
    if len(request.required) > request.nodes:  # a list to choose from
        named = []
    return min([sorted(map(measure, rooms), reverse=True)[request.nodes - 1], *named])


def _in_all(request: NodeRequest, amounts: Iterable[int]) -> int:
    return sum(sorted(amounts, reverse=True)[: request.most_nodes])


def _cpus_with_memory(request: NodeRequest, room: Room) -> int:
    if not request.mib_per_cpu:
        return room.cpus
    cores = room.mib // (request.mib_per_cpu * request.cpus_per_core)
    return min(room.cpus, cores * request.cpus_per_core)


def _short_in_all(request: NodeRequest, rooms: Sequence[Room]) -> Shortfall | None:
    for name, count in sorted(request.gres.items(), reverse=True):
        # Newer releases show one node for a job that gave no --nodes, and spread its GPUs over several all the same.
        if _in_all(request, (room.installed_gres.get(name, 0) for room in rooms)) < count:
            request = replace(request, most_nodes=None)
        if (best := _in_all(request, (room.gres.get(name, 0) for room in rooms))) < count:
            return Shortfall(f"{words.amount(count, name)} in all", words.amount(best, name), None)
    each = request.cpus_per_task
    usable = (_cpus_with_memory(request, room) for room in rooms)
    if (tasks := _in_all(request, (cpus // each for cpus in usable))) >= request.cpus // each:
        return None
    wanted = f"{words.amount(request.cpus, 'cpu')} in all"
    if _in_all(request, (room.cpus // each for room in rooms)) > tasks:
        wanted += f", with {words.amount(request.mib_per_cpu, 'mem')} each"
    change = Change(f"with --ntasks={tasks}", replace(request, cpus=tasks * each)) if tasks else None
    return Shortfall(wanted, words.amount(tasks * each, "cpu"), change)


def shortfall(request: NodeRequest, rooms: Iterable[Room]) -> Shortfall | None:
    excluded, required = set(request.excluded), set(request.required)
    pool = [room for room in rooms if room.name not in excluded]
    if len(required) > request.nodes:
        pool = [room for room in pool if room.name in required]
    elif missing := sorted(required - {room.name for room in pool}):
        return Shortfall(words.listed(missing), "", Change("without --nodelist", replace(request, required=())))
    if len(pool) < request.nodes:
        fewer = replace(request, nodes=len(pool), most_nodes=len(pool), cpus=request.cpus_per_node * len(pool))
        change = Change(f"with --nodes={len(pool)}", fewer) if pool and not required else None
        wanted = words.counted(request.nodes, "node") + (" besides those that it excludes" if excluded else "")
        return Shortfall(wanted, words.counted(len(pool), "node") if pool else "", change)

    where = "a node" if request.nodes == 1 else f"each of {request.nodes} nodes"
    if required and len(required) == request.nodes:
        where = words.listed(request.required)
    if request.constraint:
        serves = {features: may_serve(request.constraint, features) for features in {room.features for room in pool}}
        if not _binding(request, pool, lambda room: serves[room.features]):
            change = Change("without --constraint", replace(request, constraint=""))
            return Shortfall(f"the features {request.constraint} on {where}", "", change)
        pool = [room for room in pool if serves[room.features]]
        where += f" with the features {request.constraint}"
    if request.exclusive:
        if not _binding(request, pool, lambda room: room.is_idle):
            change = Change("without --exclusive", replace(request, exclusive=False))
            return Shortfall(f"all of {where} (--exclusive)", "", change)
        pool = [room for room in pool if room.is_idle]
    if request.wants_all_memory and not _binding(request, pool, lambda room: room.is_idle):
        return Shortfall(f"all the memory of {where} (--mem=0)", "", None)
    for need in _needs(request):
        if (best := _binding(request, pool, need.measure)) < need.wanted:
            most = words.amount(best, need.resource) if best else ""
            return Shortfall(f"{words.amount(need.wanted, need.resource)} on {where}", most, need.lower(best))
        having = [room for room in pool if need.measure(room) >= need.wanted]
        if len(having) < len(pool) and need.resource not in ("cpu", "mem") and "beside" not in where:
            where += f", beside {words.amount(need.wanted, need.resource)}"
        pool = having
    for features, count in node_counts(request.constraint).items():
        if (best := sum(may_serve(features, room.features) for room in pool)) < count:
            wanted = f"{words.counted(count, 'node')} with the features {features}"
            return Shortfall(wanted, words.counted(best, "node") if best else "", None)
    return _short_in_all(request, pool)


def could_be_one(request: NodeRequest, room: Room) -> bool:
    """Whether the node could be one of the job's."""
    constraint = "|".join(node_counts(request.constraint)) or request.constraint
    alone = replace(request, nodes=1, cpus=request.cpus_per_node, gres={}, required=(), constraint=constraint)
    return not shortfall(alone, [room])


def changes_that_fit(request: NodeRequest, rooms: Sequence[Room]) -> list[str]:
    """Options that together make the request fit. Empty if no few do."""
    if not shortfall(request, rooms):
        return []
    if request.required and not shortfall(replace(request, required=()), rooms):
        return ["without --nodelist"]
    if request.constraint and not shortfall(replace(request, constraint=""), rooms):
        return ["without --constraint"]
    options: list[str] = []
    while short := shortfall(request, rooms):
        if not short.change or len(options) == MOST_CHANGES:
            return []
        options.append(short.change.option)
        request = short.change.request
    return options
