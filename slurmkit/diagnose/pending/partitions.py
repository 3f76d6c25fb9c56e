"""What a partition's own rules say of a job."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.diagnose.commands import shorten, update
from slurmkit.model.job import Job
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.model.resources import Partition, obstacle
from slurmkit.notation.times import whole_minutes


class Refusal(NamedTuple):
    rule: str
    """Follows the partition's name."""
    fix: NextStep | None = None


def _over_a_limit(job: Job, partition: Partition) -> Refusal | None:
    request, time = job.requested, job.least_time
    found = obstacle(request, time, partition._replace(state="UP"))
    if partition.max_time and (found.option == "time" if found else job.wants_unlimited_time):
        asked = words.span(time) if time else "unlimited time"
        fix = Next.SHORTEN(command=shorten(job, whole_minutes(partition.max_time)))
        return Refusal(f"allows a job {words.span(partition.max_time)}, and it asks for {asked}", fix)
    if found and found.option == "nodes":
        fix = Next.FEWER_NODES(nodes=found.allowed)
        return Refusal(f"{found}, and it asks for {words.counted(request.nodes, 'node')}", fix)
    if found and (most := partition.max_mib_per_node):
        setting = f"MinMemoryNode={most}" if request.mib_per_node else f"MinMemoryCPU={most // request.cpus_per_node}"
        rule = f"allows {words.amount(most, 'mem')} on a node, and it asks for "
        return Refusal(
            rule + words.amount(request.mib_on_a_node, "mem"),
            Next.LOWER_MEMORY(command=update(job.display_id, setting)),
        )
    if (most := partition.max_mib_per_cpu) and request.mib_on_a_node > most * request.cpus_per_node:
        rule = f"allows {words.amount(most, 'mem')} for each CPU, and it asks for more"
        return Refusal(rule, Next.LESS_FOR_EACH_CPU(mib=most))
    return None


def _not_admitted(job: Job, partition: Partition, groups: Collection[str]) -> Refusal | None:
    if partition.is_root_only:
        return Refusal("takes only jobs that root submits")
    if partition.needs_reservation and not job.reservation:
        return Refusal("takes only jobs with a --reservation")
    own = {"Groups": groups, "Accounts": [(job.account or "")], "Qos": job.qos.split(",")}
    for kind, noun in (("Groups", "group"), ("Accounts", "account"), ("Qos", "QOS")):
        allowed, denied = partition.allowed.get(kind), partition.denied.get(kind, frozenset())
        name = f"{job.user} is not a member" if kind == "Groups" else f"the job has {''.join(own[kind]) or 'none'}"
        if allowed is not None and allowed.isdisjoint(own[kind]):
            fix = Next.ASK_FOR_ACCESS()
            if kind != "Groups":
                setting = f"{'Account' if kind == 'Accounts' else 'QOS'}={min(allowed)}"
                fix = Next.GAIN_ACCESS(noun=noun, command=update(job.display_id, setting))
            return Refusal(f"is only for {noun} {words.listed(sorted(allowed), 'or')}, and {name}", fix)
        if allowed is None and denied.issuperset(own[kind]) and denied:
            return Refusal(f"is closed to {noun} {''.join(own[kind])}")
    return None


def refusal(job: Job, partition: Partition, groups: Collection[str]) -> Refusal | None:
    """Find the partition's rule that shuts the job out.

    `groups` are those of the job's user. A QOS can lift a limit, so this is sure only where Slurm agrees.
    """
    limit, access = _over_a_limit(job, partition), _not_admitted(job, partition, groups)
    is_about_access = re.search(r"NotAllowed|use this partition", job.why.text)
    return (access or limit) if is_about_access else (limit or access)


def shuts_out(partition: Partition, groups: Collection[str]) -> bool:
    """Tell whether the partition admits none of these groups. Newer releases may then give a reason about nodes."""
    return bool(groups) and "root" not in groups and partition.allowed.get("Groups", set(groups)).isdisjoint(groups)


def is_open_to(job: Job, partition: Partition, groups: Collection[str]) -> bool:
    """Whether it is safe to suggest the partition."""
    return partition.state == "UP" and not partition.is_hidden and not refusal(job, partition, groups)
