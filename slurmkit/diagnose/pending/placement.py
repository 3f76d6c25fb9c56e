"""A job that Slurm cannot place: is it the partition, the request, a node that is down, a reservation, or the load?

Slurm's reason does not tell. It says ReqNodeNotAvail of a node that is only busy, and names nodes that the job does
not need. So the request is tried against fewer and fewer nodes, and the first set that fails gives the verdict.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.commands import update
from slurmkit.diagnose.pending import fit, partitions, reservations
from slurmkit.diagnose.pending.site import as_scheduled
from slurmkit.diagnose.pending.wait import Wait, estimate, hopelessness
from slurmkit.model.job import Job
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.model.resources import Node, Partition, Reservation, on_whole_cores
from slurmkit.model.shape import Shape
from slurmkit.notation.hostlist import expand_hostlist

_UNTIL_ADMINS_ACT = "It can start when the admins bring {} back."


class PartitionNodes:
    """One partition's nodes as they are for one job. `own` is the reservation that the job asked for."""

    def __init__(self, job: Job, partition: Partition, own: Reservation | None, cluster: Cluster) -> None:
        self.partition, self._user = partition, job.user
        names = [name for name in expand_hostlist(partition.nodes) if not own or name in own.nodes]
        self.all = [cluster.nodes[name] for name in names if name in cluster.nodes]
        self.are_all_in_sight = len(self.all) == len(names)  # older releases hide cloud nodes that are off
        self.up = [node for node in self.all if not node.trouble]
        self.in_the_way = [] if own else reservations.in_the_way(job, cluster.reservations, names, cluster.now)
        self.upcoming = [one for one in self.in_the_way if one.start > cluster.now]
        reserved = {name for reservation in self.in_the_way for name in reservation.nodes}
        self.usable = [node for node in self.up if node.name not in reserved]
        request = as_scheduled(job.requested, partition, cluster)
        self.request = on_whole_cores(request, self.all, cluster.select_parameters)
        self._counts_memory = cluster.schedules_memory(partition)

    def is_another_users(self, node: Node) -> bool:
        return node.owner not in ("", self._user)

    def whole(self, nodes: Sequence[Node]) -> list[fit.NodeOffer]:
        return [fit.whole(node, self.partition.max_cpus_per_node) for node in nodes]

    def free(self, nodes: Sequence[Node]) -> list[fit.NodeOffer]:
        offers = []
        for node in nodes:
            is_taken = self.is_another_users(node) or (self.partition.gives_whole_nodes and node.used_cpus)
            # Where memory is not scheduled, Slurm may add it up all the same.
            offer = fit.free(node if self._counts_memory else node._replace(used_mib=0))
            offers.append(offer._replace(cpus=0) if is_taken else offer)
        return offers


def _asks(short: fit.Shortfall, where: str, is_free: bool) -> str:
    if is_free:
        most = f"the most that is free in {where} is {short.best}" if short.best else f"that is not free in {where}"
    else:
        most = f"the most that {where} can give is {short.best}" if short.best else f"{where} cannot give that"
    return f"it asks for {short.wanted}, and {most}"


def _kept_for_the_system(short: fit.Shortfall, nodes: Sequence[Node]) -> str:
    """Say why the largest node gives fewer CPUs or less memory than it has, in words that follow the shortfall's."""
    if "CPU" in short.best and (kept := max(nodes, key=lambda node: node.cpus).system_cpus):
        return f", since a node keeps {words.amount(kept, 'cpu')} for the system"
    if "memory" in short.best and (largest := max(nodes, key=lambda node: node.mib)).mib < largest.installed_mib:
        return f", since a node keeps {words.memory(largest.installed_mib - largest.mib)} for the system"
    return ""


def _troubles(nodes: Sequence[Node]) -> list[str]:
    """Describe nodes that are out of service, in one sentence for each state and reason."""
    alike = defaultdict(list)
    for node in nodes:
        alike["+".join(sorted(node.trouble)), node.reason].append(node.name)
    return [
        f"{words.listed(names)} {'is' if len(names) == 1 else 'are'} {state}" + (f": {reason}" if reason else "")
        for (state, reason), names in alike.items()
    ]


def _resubmit(request: Shape, offers: Sequence[fit.NodeOffer], step: Next) -> list[NextStep]:
    options = fit.changes_that_fit(request, offers)
    return [step(options=words.listed(options))] if options else []


def _would_serve(request: Shape, nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes that could be one of the job's."""
    named = [node for node in nodes if node.name in request.required]
    return named or [node for node in nodes if fit.could_be_one(request, fit.whole(node))]


def _blocking_reservation(nodes: PartitionNodes) -> Reservation | None:
    """Find a reservation without which the job would fit, or would fit what is free."""
    request = nodes.request
    for offers_of in (nodes.whole, nodes.free):
        if fit.shortfall(request, offers_of(nodes.usable)) and not fit.shortfall(request, offers_of(nodes.up)):
            # Busy nodes will come free. So there, only a reservation that a shorter job could beat is the cause.
            candidates = nodes.in_the_way if offers_of == nodes.whole else nodes.upcoming
            wanted = {node.name for node in _would_serve(request, nodes.up)}
            return next((one for one in candidates if not wanted.isdisjoint(one.nodes)), None)
    return None


def _why_less_is_free(nodes: PartitionNodes, free: Sequence[fit.NodeOffer], short: fit.Shortfall) -> list[str]:
    """The rules by which a node that seems to have room has none."""
    request, sentences = nodes.request, []
    if owned := [node.name for node in _would_serve(request, nodes.usable) if nodes.is_another_users(node)]:
        sentences.append(f"Other users keep {words.listed(owned)} to themselves (--exclusive=user).")
    by_threads = fit.shortfall(replace(request, cpus_per_core=1), free)
    if not by_threads or by_threads.wanted != short.wanted:
        sentences.append("Slurm grants whole cores, and memory by the CPU counts for each of their threads.")
    return sentences


def _too_large(nodes: PartitionNodes, where: str, kind: str) -> Wait | None:
    offers = nodes.whole(nodes.all)
    if not (short := fit.shortfall(nodes.request, offers)):
        return None
    because = _asks(short, where, is_free=False) + _kept_for_the_system(short, nodes.all)
    return Wait(kind, because, True, next_steps=_resubmit(nodes.request, offers, Next.FIT_THE_NODES))


def judge_request(request: Shape, partition_name: str | None, cluster: Cluster) -> Wait | None:
    """Explain a request that no nodes of that partition, or of the default one, can ever meet."""
    default = next((one for one in cluster.partitions.values() if one.is_default), None)
    if not (partition := cluster.partitions.get(partition_name) if partition_name else default):
        return None
    nodes = PartitionNodes(Job(0, requested=request), partition, None, cluster)
    return _too_large(nodes, f"partition {partition.name}", "resources") if nodes.are_all_in_sight else None


def _judge_nodes(job: Job, nodes: PartitionNodes, where: str, kind: str, cluster: Cluster) -> Wait | None:
    """Explain a wait by the partition's nodes.

    None if the job fits what is free. `kind` is for a request that can never fit.
    """
    request = nodes.request
    down = _would_serve(request, [node for node in nodes.all if node.trouble])
    if request.required and len(request.required) >= request.nodes:
        down = [node for node in down if node.name in request.required]
    if verdict := _too_large(nodes, where, kind):
        return verdict
    if fit.shortfall(request, nodes.whole(nodes.up)) and down:
        troubles = _troubles(down)
        because = f"it needs nodes that are out of service. {troubles[0]}"
        verdict = Wait("unavailable_nodes", because, None, _UNTIL_ADMINS_ACT.format("them"))
        verdict.evidence = [f"{trouble}." for trouble in troubles[1 : words.MOST_LISTED]]
        verdict.next_steps = _resubmit(request, nodes.whole(nodes.usable), Next.FIT_WHAT_IS_UP)
        return verdict
    if reservation := _blocking_reservation(nodes):
        outside = nodes.whole([node for node in nodes.all if node.name not in reservation.nodes])
        return reservations.judge_blocked(
            job, reservation, cluster.now, fits_outside=not fit.shortfall(request, outside)
        )
    free = nodes.free(nodes.usable)
    if short := fit.shortfall(request, free):
        verdict = Wait("resources", _asks(short, where, is_free=True), False, estimate(job, cluster.now))
        verdict.evidence = [f"{trouble}." for trouble in _troubles(down)[: words.MOST_LISTED]]
        verdict.evidence += [
            f"Some nodes are in {reservations.describe(one, cluster.now)}." for one in nodes.in_the_way[:2]
        ]
        verdict.evidence += _why_less_is_free(nodes, free, short)
        verdict.next_steps = _resubmit(request, free, Next.FIT_WHAT_IS_FREE)
        return verdict
    return None


def _judge_in(
    job: Job, partition: Partition, family: str | None, own: Reservation | None, cluster: Cluster
) -> Wait | None:
    name = f"partition {partition.name}"
    groups = cluster.groups_of(job.user)
    # Slurm's reason is about only one of several partitions.
    may_be_refused = family == "partition" or len(job.partitions) > 1 or partitions.shuts_out(partition, groups)
    if may_be_refused and (refusal := partitions.refusal(job, partition, groups)):
        refused = Wait("partition", f"{name} {refusal.rule}", True)
        refused.next_steps = [refusal.fix] if refusal.fix else []
        return refused
    if partition.state in ("DOWN", "INACTIVE"):
        return Wait("partition", f"{name} is {partition.state}", None, _UNTIL_ADMINS_ACT.format("it"))
    nodes = PartitionNodes(job, partition, own, cluster)
    if not nodes.are_all_in_sight:
        return None
    kind = "partition" if family == "partition" else "resources"
    verdict = _judge_nodes(job, nodes, f"reservation {own.name}" if own else name, kind, cluster)
    if verdict and own:
        verdict.kind = "reservation" if verdict.kind == "resources" else verdict.kind
        verdict.next_steps.append(reservations.leave(job))
    if family == "partition" and len(job.partitions) == 1 and verdict and not verdict.never_starts:
        return None  # a busy node does not explain why the partition refuses the job
    return verdict


def _other_partitions(job: Job, never_starts: bool | None, cluster: Cluster) -> list[NextStep]:
    groups = cluster.groups_of(job.user)
    with_room: list[Partition] = []
    others: list[Partition] = []
    for partition in cluster.partitions.values():
        if partition.name not in job.partitions and partitions.is_open_to(job, partition, groups):
            nodes = PartitionNodes(job, partition, None, cluster)
            if not fit.shortfall(nodes.request, nodes.whole(nodes.up if never_starts else nodes.usable)):
                has_room = not fit.shortfall(nodes.request, nodes.free(nodes.usable))
                (with_room if has_room else others).append(partition)
    if not (candidates := with_room or ([] if never_starts is False else others)):
        return []
    # No request is left to read the limits of a partition's QOS, so one that has none comes first.
    first, *rest = [one for one in candidates if not one.qos] or candidates[:1]
    verb = "has enough free for it now" if with_room else "would take it"
    if first.qos:
        verb += f", if the limits of its QOS allow the job (see `sacctmgr show qos {first.qos}`)"
    others_too = f" The same goes for {words.listed([one.name for one in rest])}." if rest else ""
    # With no accounting, newer controllers refuse to move a job: "Resource temporarily unavailable".
    step, move = Next.MOVE if job.account else Next.SUBMIT_THERE, update(job.display_id, f"Partition={first.name}")
    return [step(partition=first.name, takes_it=verb, command=move, others=others_too)]


def _by_reason_alone(job: Job, family: str | None, cluster: Cluster) -> Wait | None:
    """Explain a wait by Slurm's reason, where what can be read here shows no obstacle."""
    partition = f"partition {job.partition}"
    if family == "reservation":
        return Wait("reservation", "the nodes that it needs are reserved or in use", None)
    if family == "partition" and job.why.text in ("PartitionDown", "PartitionInactive"):
        return Wait("partition", f"{partition} is down", None, _UNTIL_ADMINS_ACT.format("it"))
    if family == "partition":
        verdict = Wait("partition", f"{partition} does not take this request ({job.why.text})", True)
        verdict.next_steps = [Next.COMPARE_WITH_NODES(job=job.job_id)]
        return verdict
    if job.reason == "BadConstraints":
        return Wait("resources", f"no set of nodes in {partition} can ever meet its request", True)
    if job.reason == "Constraints":
        return Wait("resources", f"no set of nodes in {partition} meets its request as they are now", None)
    is_in_sight = bool(cluster.nodes) and "reservations" not in cluster.gaps
    if family == "unavailable_nodes" and not (is_in_sight and cluster.hides("reservations") is False):
        verdict = Wait("unavailable_nodes", "nodes that it needs are down, reserved or taken", None)
        verdict.evidence = cluster.say_if_hidden("reservations", "the reservations of others")
        if "Reserved for maintenance" in job.why.text:
            verdict.evidence.append("Slurm names a maintenance, which a shorter job may end before.")
            verdict.next_steps = [Next.BACKFILL(command=update(job.display_id, "TimeLimit=MINUTES"))]
        return verdict
    if family in ("resources", "unavailable_nodes"):
        verdict = Wait("resources", "Slurm has found no room for it", False, estimate(job, cluster.now))
        if job.requested.exclusive_to_user:
            verdict.evidence = ["With --exclusive=user, it needs nodes on which no other user has a job."]
        elif is_in_sight:
            verdict.evidence = [
                "By the counts of CPUs, memory and GPUs it fits. Slurm may be keeping those nodes for jobs of higher "
                "priority, or they may not suit its sockets, topology or switches."
            ]
        return verdict
    return None


def _partitions_of(job: Job, cluster: Cluster) -> list[Partition]:
    """Return the job's partitions. If the partitions cannot be read, the nodes still say which they are in."""
    if cluster.partitions:
        return cluster.partitions_of(job)
    members = {
        name: [node.name for node in cluster.nodes.values() if name in node.partitions] for name in job.partitions
    }
    return [Partition(name, False, None, nodes=",".join(nodes)) for name, nodes in members.items() if nodes]


def _most_hopeful(verdicts: Mapping[str, Wait]) -> Wait:
    """Return the verdict of the partition that is likeliest to take the job, with the others' as evidence."""
    best = min(verdicts.values(), key=lambda verdict: hopelessness(verdict.never_starts))
    for name, other in verdicts.items():
        if other is not best:
            where = "Also" if other.kind in ("partition", "resources") else f"In partition {name}"  # those two name it
            outlook = "" if other.never_starts else f" {other.said_outlook}"
            best.evidence.append(f"{where}, {other.because}.{outlook}")
            if best.never_starts:
                best.next_steps += [NextStep(f"For partition {name}: {step}") for step in other.next_steps]
    return best


def judge_placement(job: Job, family: str | None, cluster: Cluster, *, only_if_seen: bool = False) -> Wait | None:
    """Explain why Slurm cannot place the job.

    `family` is that of Slurm's reason. With `only_if_seen`, that reason alone gives no verdict.
    """
    if family == "reservation" and job.why.text != "Reservation":
        return reservations.judge_gone(job)
    asked_for = job.reservation.split(",")
    own = None
    # The nodes are read first, and then the part that the reason is about, while there are requests left.
    has_nodes = bool(cluster.nodes)
    if family in ("reservation", "unavailable_nodes") or (job.reservation and family != "partition"):
        own = next((one for one in cluster.reservations if one.name in asked_for), None)
        if job.reservation and (early := reservations.judge_own(job, own, cluster.now)):
            return early
    found = {one.name: _judge_in(job, one, family, own, cluster) for one in _partitions_of(job, cluster)}
    verdicts = {name: verdict for name, verdict in found.items() if verdict}
    if len(verdicts) == len(job.partitions):
        verdict: Wait | None = _most_hopeful(verdicts)
    elif only_if_seen:
        return None
    else:
        is_taken_by_one = len(job.partitions) > 1 and family == "partition" and found
        verdict = _by_reason_alone(job, "resources" if is_taken_by_one else family, cluster)
        if not verdict or verdict.kind != "partition":
            return verdict  # what cannot be seen here may hold it up in any other partition too
    if verdict and has_nodes and not own and not job.het_job_id:
        verdict.next_steps += _other_partitions(job, verdict.never_starts, cluster)
    return verdict
