"""Whether a request fits some nodes, and which part of it does not.

Only what Slurm certainly needs is checked. So a shortfall is sure, while a fit may still fail on sockets or topology.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.model.resources import Node
from slurmkit.model.shape import Shape
from slurmkit.notation.features import may_serve, node_counts

MOST_CHANGES = 3


class NodeOffer(NamedTuple):
    """What one node has, or has free."""

    name: str
    features: frozenset[str]
    cpus: int
    mib: int
    gres: Mapping[str, int]
    is_idle: bool
    installed_gres: Mapping[str, int]
    has_all_its_memory: bool = True


class Change(NamedTuple):
    option: str
    """Such as "with --mem=500M" or "without --exclusive"."""
    request: Shape


class Shortfall(NamedTuple):
    wanted: str
    """Follows "it asks for"."""
    best: str
    """The most that the nodes give of it. Empty if they give none."""
    change: Change | None


def whole(node: Node, most_cpus: int | None = None) -> NodeOffer:
    return NodeOffer(
        node.name,
        node.features,
        min(node.cpus, most_cpus or node.cpus),
        node.mib,
        node.gres,
        is_idle=True,
        installed_gres=node.gres,
    )


def free(node: Node) -> NodeOffer:
    gres = {name: count - node.used_gres.get(name, 0) for name, count in node.gres.items()}
    cpus, mib = max(node.cpus - node.used_cpus, 0), max(node.mib - node.used_mib, 0)
    return NodeOffer(node.name, node.features, cpus, mib, gres, not node.used_cpus, node.gres, not node.used_mib)


def _with_cpus_per_node(request: Shape, cpus: int) -> Change | None:
    tasks_per_node, tasks = (max(n // request.cpus_per_task, 1) for n in (request.cpus_per_node, request.cpus))
    if not (each := cpus // tasks_per_node):
        if request.nodes > 1 or request.tasks_per_node or not (fewer := cpus // request.cpus_per_task):
            return None
        cpus = fewer * request.cpus_per_task
        return Change(f"with --ntasks={fewer}", replace(request, cpus_per_node=cpus, cpus=cpus))
    smaller = replace(request, cpus_per_task=each, cpus_per_node=each * tasks_per_node, cpus=each * tasks)
    return Change(f"with --cpus-per-task={each}", smaller)


def _with_memory(request: Shape, mib: int) -> Change | None:
    if request.mib_per_node:
        return Change(f"with --mem={mib}M", replace(request, mib_per_node=mib, wants_all_memory=False)) if mib else None
    each = mib // request.cpus_on_whole_cores
    return Change(f"with --mem-per-cpu={each}M", replace(request, mib_per_cpu=each)) if each else None


def _with_gres(request: Shape, name: str, count: int) -> Change | None:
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
    measure: Callable[[NodeOffer], int]
    lower: Callable[[int], Change | None]


def _needs(request: Shape) -> Iterator[_Need]:
    def of_gres(name: str, count: int) -> _Need:
        return _Need(name, count, lambda offer: offer.gres.get(name, 0), lambda best: _with_gres(request, name, best))

    # A type comes before its GRES, since it is the narrower.
    yield from (of_gres(name, count) for name, count in sorted(request.gres_per_node.items(), reverse=True))
    yield _Need("cpu", request.cpus_per_node, lambda offer: offer.cpus, lambda best: _with_cpus_per_node(request, best))
    yield _Need("mem", request.mib_on_a_node, lambda offer: offer.mib, lambda best: _with_memory(request, best))


def _binding(request: Shape, offers: Sequence[NodeOffer], measure: Callable[[NodeOffer], int]) -> int:
    """The most that enough nodes have, among them each that the job names."""
    named = [measure(offer) for offer in offers if offer.name in request.required]
    if len(request.required) > request.nodes:  # a list to choose from
        named = []
    return min([sorted(map(measure, offers), reverse=True)[request.nodes - 1], *named])


def _in_all(request: Shape, amounts: Iterable[int]) -> int:
    return sum(sorted(amounts, reverse=True)[: request.most_nodes])


def _cpus_with_memory(request: Shape, offer: NodeOffer) -> int:
    if not request.mib_per_cpu:
        return offer.cpus
    cores = offer.mib // (request.mib_per_cpu * request.cpus_per_core)
    return min(offer.cpus, cores * request.cpus_per_core)


def _short_in_all(request: Shape, offers: Sequence[NodeOffer]) -> Shortfall | None:
    for name, count in sorted(request.gres.items(), reverse=True):
        # Newer releases show one node for a job that gave no --nodes, and spread its GPUs over several all the same.
        if _in_all(request, (offer.installed_gres.get(name, 0) for offer in offers)) < count:
            request = replace(request, most_nodes=None)
        if (best := _in_all(request, (offer.gres.get(name, 0) for offer in offers))) < count:
            return Shortfall(f"{words.amount(count, name)} in all", words.amount(best, name), None)
    each = request.cpus_per_task
    usable = (_cpus_with_memory(request, offer) for offer in offers)
    if (tasks := _in_all(request, (cpus // each for cpus in usable))) >= request.cpus // each:
        return None
    wanted = f"{words.amount(request.cpus, 'cpu')} in all"
    if _in_all(request, (offer.cpus // each for offer in offers)) > tasks:
        wanted += f", with {words.amount(request.mib_per_cpu, 'mem')} each"
    change = Change(f"with --ntasks={tasks}", replace(request, cpus=tasks * each)) if tasks else None
    return Shortfall(wanted, words.amount(tasks * each, "cpu"), change)


def shortfall(request: Shape, offers: Iterable[NodeOffer]) -> Shortfall | None:
    excluded, required = set(request.excluded), set(request.required)
    pool = [offer for offer in offers if offer.name not in excluded]
    if len(required) > request.nodes:
        pool = [offer for offer in pool if offer.name in required]
    elif missing := sorted(required - {offer.name for offer in pool}):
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
        serves = {features: may_serve(request.constraint, features) for features in {offer.features for offer in pool}}
        if not _binding(request, pool, lambda offer: serves[offer.features]):
            change = Change("without --constraint", replace(request, constraint=""))
            return Shortfall(f"the features {request.constraint} on {where}", "", change)
        pool = [offer for offer in pool if serves[offer.features]]
        where += f" with the features {request.constraint}"
    if request.exclusive:
        if not _binding(request, pool, lambda offer: offer.is_idle):
            change = Change("without --exclusive", replace(request, exclusive=False))
            return Shortfall(f"all of {where} (--exclusive)", "", change)
        pool = [offer for offer in pool if offer.is_idle]
    if request.wants_all_memory and not _binding(request, pool, lambda offer: offer.has_all_its_memory):
        change = _with_memory(replace(request, mib_per_node=1), _binding(request, pool, lambda offer: offer.mib))
        return Shortfall(f"all the memory of {where}", "", change)
    names_a_gres = False
    for need in _needs(request):
        if (best := _binding(request, pool, need.measure)) < need.wanted:
            most = words.amount(best, need.resource) if best else ""
            return Shortfall(f"{words.amount(need.wanted, need.resource)} on {where}", most, need.lower(best))
        having = [offer for offer in pool if need.measure(offer) >= need.wanted]
        if len(having) < len(pool) and need.resource not in ("cpu", "mem") and not names_a_gres:
            names_a_gres = True
            where += f", beside {words.amount(need.wanted, need.resource)}"
        pool = having
    for features, count in node_counts(request.constraint).items():
        if (best := sum(may_serve(features, offer.features) for offer in pool)) < count:
            wanted = f"{words.counted(count, 'node')} with the features {features}"
            return Shortfall(wanted, words.counted(best, "node") if best else "", None)
    return _short_in_all(request, pool)


def could_be_one(request: Shape, offer: NodeOffer) -> bool:
    """Whether the node could be one of the job's."""
    constraint = "|".join(node_counts(request.constraint)) or request.constraint
    alone = replace(request, nodes=1, cpus=request.cpus_per_node, gres={}, required=(), constraint=constraint)
    return not shortfall(alone, [offer])


def changes_that_fit(request: Shape, offers: Sequence[NodeOffer]) -> list[str]:
    """Find options that together make the request fit. Empty if no few do."""
    if not shortfall(request, offers):
        return []
    if request.required and not shortfall(replace(request, required=()), offers):
        return ["without --nodelist"]
    if request.constraint and not shortfall(replace(request, constraint=""), offers):
        return ["without --constraint"]
    options: list[str] = []
    while short := shortfall(request, offers):
        if not short.change or len(options) == MOST_CHANGES:
            return []
        options.append(short.change.option)
        request = short.change.request
    return options
