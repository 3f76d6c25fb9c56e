"""The limits of accounts and QOS: which one a job has met, who holds it, and which jobs use it up."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from slurmkit.model.job import Job
from slurmkit.model.reasons import LimitName
from slurmkit.model.shape import Shape
from slurmkit.notation.times import whole_minutes

BUDGETS = ("GrpTRESMins", "GrpWall")


class Amount(NamedTuple):
    """Memory is in MiB, and time in minutes."""

    allowed: int | None
    used: int | None


# By scontrol's name for the limit, such as GrpTRES, and the resource, which is empty for a limit on jobs or time.
Amounts = dict[tuple[str, str], Amount]


class Association(NamedTuple):
    account: str
    user: str  # empty for the account itself
    partition: str
    parent: str
    amounts: Amounts


class Qos(NamedTuple):
    name: str
    amounts: Amounts
    by_account: dict[str, Amounts]
    by_user_id: dict[int, Amounts]


class Limits(NamedTuple):
    associations: list[Association]
    qos: dict[str, Qos]


@dataclass(frozen=True)
class Cap:
    """One limit on one resource, and what the job asks of it."""

    holder: Qos | Association
    field: str
    resource: str
    allowed: int
    used: int
    requested: int | None  # None for a job with no time limit, where the limit counts time
    promised: int = 0  # minutes that running jobs may yet use

    @property
    def is_per_job(self) -> bool:
        return self.field.endswith(("PJ", "PN"))

    @property
    def is_budget(self) -> bool:
        """Whether its use stays when the jobs have ended."""
        return self.field in BUDGETS

    @property
    def is_too_small(self) -> bool:
        """Whether the job breaks it even with no other job there."""
        requested = math.inf if self.requested is None else self.requested
        return requested < self.allowed if self.field == "MinTRESPJ" else requested > self.allowed

    def follows_cpus(self, request: Shape) -> bool:
        """Whether what the job is charged of this resource grows with its CPUs."""
        return self.resource in ("cpu", "billing") or (self.resource == "mem" and bool(request.mib_per_cpu))

    def on_whole_cores(self, request: Shape) -> Cap:
        """The limit as Slurm charges it, for all the threads of the job's cores. Its pending record lacks those."""
        if not self.requested or not self.follows_cpus(request):
            return self
        growth = request.cpus_charged / (request.tres.get("cpu") or request.cpus)
        if self.resource == "billing" and (billed := request.rates.bill(request.tres)):
            growth = request.billed_for_whole_cores / billed
        return replace(self, requested=round(self.requested * growth))

    @property
    def is_broken(self) -> bool:
        if self.is_too_small or self.is_per_job:
            return self.is_too_small
        return self.used + self.promised + (self.requested or 0) > self.allowed

    def is_named_by(self, name: LimitName) -> bool:
        is_same_field = (self.field, isinstance(self.holder, Qos)) == (name.field, name.is_of_qos)
        return is_same_field and bool(re.fullmatch(name.resources, self.resource))


def _requested(job: Job, field: str, resource: str) -> int | None:
    tres = job.requested.tres
    minutes = whole_minutes(job.time_limit) if job.time_limit else None
    if "Wall" in field:
        return minutes
    if "TRES" not in field:
        return 0 if "Submit" in field else 1  # it is submitted already
    count = tres.get(resource, 0)
    if "Mins" in field and count:
        return minutes and minutes * count
    return count // (tres.get("node") or 1) if field.endswith("PN") else count


def _caps(job: Job, siblings: Sequence[Job], holder: Qos | Association, amounts: Amounts) -> list[Cap]:
    caps = []
    for (field, resource), (allowed, used) in amounts.items():
        if allowed is None or "Accrue" in field:
            continue
        running = amounts.get(("GrpTRESRunMins", resource)) if field == "GrpTRESMins" else None
        promised = (running and running.used) or 0
        requested = _requested(job, field, resource)
        if requested is not None and not field.endswith(("PJ", "PN")):
            requested += sum(_requested(sibling, field, resource) or 0 for sibling in siblings)
        caps.append(Cap(holder, field, resource, allowed, used or 0, requested, promised))
    return caps


def association_chain(job: Job, limits: Limits) -> list[Association]:
    """The job's own association, and then each account above it that is not hidden."""
    name = job.account or ""
    own = {one.partition: one for one in limits.associations if (one.account, one.user) == (name, job.user)}
    return [own[partition] for partition in (*job.partitions, "") if partition in own][:1] + accounts_from(name, limits)


def accounts_from(name: str, limits: Limits) -> list[Association]:
    """Return that account, and then each above it that is not hidden."""
    chain = []
    accounts = {one.account: one for one in limits.associations if not one.user}
    while account := accounts.pop(name, None):
        chain.append(account)
        name = account.parent
    return chain


def caps_in_force(
    job: Job, siblings: Sequence[Job], qos_in_order: Sequence[Qos], chain: Sequence[Association]
) -> list[Cap]:
    """List the limits on a job, in the order in which Slurm checks them.

    A QOS that sets a limit hides the same limit further on. `siblings` are the other components of a heterogeneous job,
    which must fit beside it.
    """
    caps: list[Cap] = []
    hidden: set[tuple[str, str]] = set()
    same_account = [one for one in siblings if one.account == job.account]
    for qos in qos_in_order:
        same_qos = [
            one for one in siblings if qos.name == one.qos or (qos.name != job.qos and one.partitions == job.partitions)
        ]
        of_job = qos.by_account.get(job.account or "", {}) | qos.by_user_id.get(job.user_id, {})
        own = [
            cap for cap in _caps(job, same_qos, qos, qos.amounts | of_job) if (cap.field, cap.resource) not in hidden
        ]
        caps += own
        hidden |= {(cap.field, cap.resource) for cap in own}
    if hidden & {("MaxJobsPU", ""), ("MaxJobsPA", "")}:
        hidden.add(("MaxJobs", ""))
    for association in chain:
        for cap in _caps(job, same_account, association, association.amounts):
            # A user's association shows the maximums that it inherits, and Slurm checks only those.
            if (cap.field, cap.resource) not in hidden and (association.user or cap.field.startswith("Grp")):
                caps.append(cap)
    return caps


def blocking_cap(caps: Sequence[Cap], name: LimitName | None) -> Cap | None:
    """Pick the limit that holds the job back. Slurm may charge more than is asked, so it may be only the tightest."""
    named = [cap for cap in caps if name and cap.is_named_by(name)]
    spent = [cap for cap in named if cap.is_budget and cap.used >= cap.allowed]
    if broken := spent or [cap for cap in named or caps if cap.is_broken]:
        return broken[0]
    return max(named, key=lambda cap: (cap.used + (cap.requested or 0)) / (cap.allowed or 1), default=None)


def first_too_small(caps: Sequence[Cap]) -> Cap | None:
    """Find a limit that the job breaks alone.

    Slurm gives a job with no time limit the longest that it may have, and only some sites check a budget ahead.
    """
    return next((cap for cap in caps if cap.requested is not None and not cap.is_budget and cap.is_too_small), None)


def set_on(cap: Cap, chain: Sequence[Association]) -> Qos | Association:
    """An inherited maximum belongs to the highest account that has it."""
    owner = cap.holder
    if isinstance(owner, Association) and cap.field.startswith("Max"):
        for account in chain[1:]:
            amount = account.amounts.get((cap.field, cap.resource))
            if not amount or amount.allowed != cap.allowed:
                break
            owner = account
    return owner


def name_and_kind(owner: Qos | Association) -> tuple[str, str]:
    if isinstance(owner, Qos):
        return owner.name, "qos"
    return (owner.user, "user") if owner.user else (owner.account, "account")


def _counts_against(cap: Cap, job: Job, limits: Limits, partition_qos: Mapping[str, str]) -> Callable[[Job], bool]:
    holder = cap.holder
    if isinstance(holder, Qos):
        return lambda other: (
            holder.name in (other.qos, partition_qos.get(other.partition))
            and (not cap.field.endswith("PU") or other.user == job.user)
            and (not cap.field.endswith("PA") or other.account == job.account)
        )
    if holder.user:
        same = (one for one in limits.associations if (one.account, one.user) == (holder.account, holder.user))
        with_their_own = {one.partition for one in same}
        return lambda other: (
            (other.account, other.user) == (holder.account, holder.user)
            and holder.partition == (other.partition if other.partition in with_their_own else "")
        )
    below = {holder.account}
    while more := {one.account for one in limits.associations if one.parent in below and not one.user} - below:
        below |= more
    return lambda other: other.account in below


def jobs_using(
    cap: Cap, job: Job, limits: Limits, partition_qos: Mapping[str, str], queue: Sequence[Job]
) -> list[tuple[Job, int]]:
    """List the jobs that count against the limit, each with how much it holds, the largest first."""
    counted = filter(_counts_against(cap, job, limits, partition_qos), queue)
    held = [(other, other.granted.tres.get(cap.resource, 0) if cap.resource else 1) for other in counted]
    return sorted((pair for pair in held if pair[1]), key=lambda pair: -pair[1])
