"""Telling a limit that no worker's job will ever get past from one that is only full of other jobs."""

from __future__ import annotations

import itertools
import math
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from slurmkit.errors import SlurmCommandError
from slurmkit.escaping import printable
from slurmkit.model import limits as limit_search
from slurmkit.model.job import Job
from slurmkit.model.limits import Amounts, Association, Cap, Limits, Qos
from slurmkit.model.reasons import LimitName, limit_named_by, sacctmgr_name
from slurmkit.model.resources import on_whole_cores
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.worker_jobs import details_of
from slurmkit.slurm import sacct
from slurmkit.slurm.conf import settings_of
from slurmkit.slurm.controller import connect

RECHECK_SECONDS = 600.0  # a budget may run out while a job waits, or a limit be lowered
_ARGUMENTS = {"cpu": "threads_per_worker", "mem": "memory_per_worker", "gres/gpu": "gpus_per_worker"}
_ELSEWHERE = "choose another --account, --qos or --partition among the sbatch options"


@dataclass(frozen=True)
class UsersLimits:
    """What the controller says of this user's limits."""

    limits: Limits
    partition_qos: Mapping[str, str]
    qos_flags: Mapping[str, Collection[str]]
    config: Mapping[str, str]
    drivers_jobs: Sequence[Job]  # one for each component of the job in which the driver runs

    def renews(self, cap: Cap) -> bool:
        """Whether the past use of this budget decays, or is reset."""
        if isinstance(cap.holder, Qos) and "NoDecay" in self.qos_flags.get(cap.holder.name, ()):
            return False
        decays = bool(re.search("[1-9]", self.config.get("prioritydecayhalflife", "")))
        return decays or self.config.get("priorityusageresetperiod", "NONE").upper() not in ("NONE", "NOW")

    @property
    def checks_budgets_ahead(self) -> bool:
        return bool(re.search("safe|all", self.config.get("accountingstorageenforce", ""), re.I))


def _rule(holder: Qos | Association, field: str, resource: str, allowed: int) -> str:
    """Word a limit, as in "QOS small has MaxTRESPerUser=cpu=2"."""
    name, kind = limit_search.name_and_kind(holder)
    owner = f"{'QOS' if kind == 'qos' else kind} {name}"
    if isinstance(holder, Association) and holder.user:
        owner += f" in account {holder.account}"
    unit = "M" if resource == "mem" and "Mins" not in field else ""
    return printable(f"{owner} has {sacctmgr_name(field)}={f'{resource}=' if resource else ''}{allowed}{unit}")


def _how_to_fit(cap: Cap) -> str:
    if "Wall" in cap.field or "Mins" in cap.field:
        change = "Give a shorter --time"
    else:
        argument = _ARGUMENTS.get(cap.resource.partition(":")[0], "what the sbatch options ask for")
        change = f"{'Raise' if cap.field == 'MinTRESPJ' else 'Lower'} {argument}"
    return f"{change if cap.allowed else 'Ask the admins to raise it'}, or {_ELSEWHERE}"


def _filled_by_the_driver(rule: str) -> str:
    return (
        f"{rule}, and the driver's own job leaves no room for a worker's. "
        f"Use where='allocation' or 'local', start the driver outside a job, or {_ELSEWHERE}"
    )


def _why_budget_is_out(cap: Cap, rule: str, accounting: UsersLimits) -> str | None:
    needed = (accounting.checks_budgets_ahead and cap.requested) or 1
    if needed > cap.allowed:
        return f"{rule}, which is too little for a worker's job. {_how_to_fit(cap)}"
    if cap.used + needed <= cap.allowed or accounting.renews(cap):
        return None
    fix = _how_to_fit(cap) if cap.used < cap.allowed else f"Ask the admins for more, or {_ELSEWHERE}"
    return f"{rule}, of which {cap.used} are used up, and this site does not renew them. {fix}"


def _why_lasting(job: Job, cap: Cap, is_named: bool, accounting: UsersLimits) -> str | None:
    """Why this limit never lets the job start. `is_named` says that it is the one that Slurm's reason is about."""
    chain = limit_search.association_chain(job, accounting.limits)
    rule = _rule(limit_search.set_on(cap, chain), cap.field, cap.resource, cap.allowed)
    # Slurm may shorten a job to fit a limit on time, so only its word shows that such a limit holds the job back.
    if not is_named and ("Wall" in cap.field or "Mins" in cap.field):
        return None
    if cap.is_budget:
        return _why_budget_is_out(cap, rule, accounting)
    if cap.is_too_small:
        asked = "unlimited time" if cap.requested is None else cap.requested
        return f"{rule}, and a worker's job alone counts as {asked}. {_how_to_fit(cap)}"
    held = 0
    if not cap.is_per_job and "Mins" not in cap.field and "Submit" not in cap.field:
        using = limit_search.jobs_using(cap, job, accounting.limits, accounting.partition_qos, accounting.drivers_jobs)
        held = sum(count for _, count in using)
    if held and cap.requested and held + cap.requested > cap.allowed:
        return _filled_by_the_driver(rule)
    # A pending job's record does not show what it will be charged. But no other job is there to be blamed.
    if is_named and cap.resource and (cap.is_per_job or cap.used <= held):
        if job.requested.exclusive:
            return f"{rule}, and an exclusive job counts as a whole node. Drop --exclusive, or {_ELSEWHERE}"
        if held + (rounded := cap.on_whole_cores(job.requested).requested or 0) > cap.allowed:
            too_large = f"{rule}, and on whole cores a worker's job counts as {rounded}. {_how_to_fit(cap)}"
            return _filled_by_the_driver(rule) if held else too_large
    return None


def _choices(job: Job) -> Iterator[Job]:
    """The job as it would be in each of its partitions and QOS."""
    for partition, qos in itertools.product(job.partitions, job.qos_names or [""]):
        yield job.changed(partition=partition, qos=qos)


def _why_closed(job: Job, name: LimitName, accounting: UsersLimits) -> str | None:
    """Say why a job of one partition and one QOS never starts, if that is so."""
    limits, own_qos = accounting.limits, job.qos
    names = [accounting.partition_qos.get(job.partition, ""), own_qos]
    if "OverPartQOS" in accounting.qos_flags.get(own_qos, ()):
        names.reverse()
    qos = [limits.qos[each] for each in dict.fromkeys(names) if each in limits.qos]
    chain = limit_search.association_chain(job, limits)
    caps = limit_search.caps_in_force(job, [], qos, chain)
    blocking = limit_search.blocking_cap(caps, name)
    may_be_hidden = not name.is_of_qos and name.field.startswith("Grp") and len(chain) < 2  # by PrivateData
    for cap in caps:
        is_named = cap is blocking and cap.is_named_by(name) and (cap.is_broken or not may_be_hidden)
        if why := _why_lasting(job, cap, is_named, accounting):
            return why
    return None


def why_never_starts(job: Job, name: LimitName, accounting: UsersLimits) -> str | None:
    """The limit and the fix, for a job that waits for the limit `name`. None if it may yet start somewhere."""
    whys = [_why_closed(choice, name, accounting) for choice in _choices(job)]
    return whys[0] if all(whys) else None


def _holders(limits: Limits, is_of_qos: bool, user_id: int) -> Iterator[tuple[Qos | Association, Amounts]]:
    """Yield all that a job of this user's could count against, whichever its account and QOS."""
    own = [association for association in limits.associations if association.user]
    if is_of_qos:
        for qos in limits.qos.values():
            of_accounts = [qos.by_account.get(association.account, {}) for association in own]
            yield from ((qos, amounts) for amounts in (qos.amounts, qos.by_user_id.get(user_id, {}), *of_accounts))
    else:
        above = [account for association in own for account in limit_search.accounts_from(association.account, limits)]
        yield from ((association, association.amounts) for association in (*own, *above))


def why_never_accepted(name: LimitName, accounting: UsersLimits, user_id: int) -> str | None:
    """Say why a limit on submitted jobs never admits one.

    With no job to tell whose it is, all that are full must last.
    """
    drivers: list[str] = []  # the QOS or accounts of the driver's job
    for job in accounting.drivers_jobs:
        if name.is_of_qos:
            drivers += {job.qos, accounting.partition_qos.get(job.partition, "")}
        else:
            above = limit_search.accounts_from(job.account or "", accounting.limits)
            drivers += {job.account or "", *(each.account for each in above)}
    whys = []
    for holder, amounts in _holders(accounting.limits, name.is_of_qos, user_id):
        allowed, used = amounts.get((name.field, ""), (None, None))
        if allowed is None or (used or 0) < allowed:
            continue
        if allowed > drivers.count(holder.name if isinstance(holder, Qos) else holder.account):
            return None
        rule = _rule(holder, name.field, "", allowed)
        whys.append(_filled_by_the_driver(rule) if allowed else f"{rule}. Ask the admins to raise it, or {_ELSEWHERE}")
    return whys[0] if whys else None


def _components(job_id: int) -> list[Job]:
    """The id of an array's last task also lists the other tasks, which may end sooner."""
    parts = connect().jobs(str(job_id), layouts=False, details=True)
    return [part for part in parts if job_id in (part.job_id, part.het_job_id)]


def _with_cores(job: Job, name: LimitName) -> Job:
    """The job with the size of its nodes' cores, if the limit may count those."""
    if name.resources not in ("cpu", "billing", "mem"):
        return job
    nodes = [node for node in connect().nodes() if not node.partitions.isdisjoint(job.partitions)]
    return job.changed(
        requested=on_whole_cores(job.requested, nodes, settings_of(None).get("SelectTypeParameters") or "")
    )


class LimitChecks:
    """Asks the controller about limits, at most once in RECHECK_SECONDS for each. Call it from background threads."""

    def __init__(self, drivers_job_id: int | None) -> None:
        self._drivers_job_id = drivers_job_id
        self._passed: dict[LimitName, float] = {}  # when each was last found to be only full

    def _is_due(self, name: LimitName) -> bool:
        return time.monotonic() - self._passed.get(name, -math.inf) > RECHECK_SECONDS

    def _read(self, user: str, name: LimitName, job: Job | None) -> UsersLimits:
        partition_qos = {each.name: each.qos for each in connect().partitions() if each.qos}
        of_partitions = {partition_qos[each] for each in job.partitions if each in partition_qos} if job else set()
        qos_names = sorted({*of_partitions, *job.qos_names}) if job else None
        is_budget = name.field in limit_search.BUDGETS
        flags_matter = len(qos_names or ()) > 1 or (is_budget and name.is_of_qos)
        return UsersLimits(
            limits=connect().limits(user, qos_names),
            partition_qos=partition_qos,
            qos_flags={each: sacct.qos_flags(each) for each in qos_names or () if flags_matter},
            config=connect().config() if is_budget else {},
            drivers_jobs=_components(self._drivers_job_id) if self._drivers_job_id else [],
        )

    def of_pending(self, entries: Mapping[str, Job]) -> dict[str, str]:
        """Why each of these jobs that a limit bars for good will never start."""
        waiting: dict[LimitName, list[str]] = {}
        for job_id, entry in entries.items():
            if entry.state == "PENDING" and (name := entry.why.limit) and self._is_due(name):
                waiting.setdefault(name, []).append(job_id)
        whys = {}
        for name, job_ids in waiting.items():
            is_new, self._passed[name] = name not in self._passed, time.monotonic()
            with suppress(SlurmCommandError):
                # All of a set's jobs ask for the same, so one stands for them all.
                if job := details_of(job_ids[-1]):
                    if why := why_never_starts(_with_cores(job, name), name, self._read(job.user, name, job)):
                        del self._passed[name]
                        whys.update(dict.fromkeys(job_ids, why))
                    elif is_new and name.field in limit_search.BUDGETS:
                        logger.warning(
                            f"workers' jobs wait until there is room in the budget {name.field}, which can take days. "
                            f"Ask the admins for more, or {_ELSEWHERE}"
                        )
        return whys

    def of_refusal(self, reasons: Sequence[str]) -> str | None:
        """Why sbatch, which has named these limits, will never accept a worker's job."""
        for name in filter(self._is_due, filter(None, map(limit_named_by, reasons))):
            self._passed[name] = time.monotonic()
            with suppress(SlurmCommandError):
                if why := why_never_accepted(name, self._read(psutil.Process().username(), name, None), os.getuid()):
                    del self._passed[name]
                    return why
        return None
