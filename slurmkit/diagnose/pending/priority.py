"""A job that waits for its turn, or for licenses."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.commands import typed, update
from slurmkit.diagnose.pending import reservations
from slurmkit.diagnose.pending.wait import Wait, estimate, holds
from slurmkit.model.job import HOLDING, Job
from slurmkit.model.next_steps import Next
from slurmkit.notation import whole_number
from slurmkit.notation.hostlist import expand_hostlist

_COMPETING = ("priority", "resources", "unavailable_nodes")


def _tiers_of_rivals(job: Job, nodes: set[str], cluster: Cluster) -> dict[str, int]:
    """Return the tier of each partition that shares nodes with the job's."""
    sharing = (one for one in cluster.partitions.values() if not nodes.isdisjoint(expand_hostlist(one.nodes)))
    return dict.fromkeys(job.partitions, 0) | {partition.name: partition.tier for partition in sharing}


def jobs_ahead(job: Job, tiers: dict[str, int], queue: Sequence[Job]) -> list[Job]:
    """Return the jobs that Slurm tries first, in its order: by their partitions' tiers, priority and age."""
    tier_of = {
        names: max((tiers[name] for name in names.split(",") if name in tiers), default=None)
        for names in {job.partition, *(other.partition for other in queue)}
    }
    own_rank = (-(tier_of[job.partition] or 0), -(job.priority or 0), job.leading_id)
    ranked = [
        ((-tier, -(other.priority or 0), other.leading_id), other)
        for other in queue
        if (tier := tier_of[other.partition]) is not None and (not other.reason or other.why.family in _COMPETING)
    ]
    return [other for rank, other in sorted(ranked, key=lambda pair: pair[0]) if rank < own_rank]


def _task_count(job: Job) -> int:
    return len(job.task_ids) or 1


def judge_priority(job: Job, cluster: Cluster) -> Wait:
    queue = cluster.queue(["PENDING"], "user", "reason", "partition", "priority")
    known = cluster.partitions_of(job)
    nodes = {name for partition in known for name in expand_hostlist(partition.nodes)}
    ahead = jobs_ahead(job, _tiers_of_rivals(job, nodes, cluster), queue)
    count, hidden = sum(map(_task_count, ahead)), cluster.say_if_jobs_are_hidden()
    many = "other jobs are"
    if count:
        at_least = "at least " if cluster.hides("jobs") else ""
        many = f"{at_least}{words.counted(count, 'job')} {'is' if count == 1 else 'are'}"
    because = f"{many} ahead of it for the nodes of partition {words.listed(job.partitions)}"
    verdict = Wait("priority", because, False, estimate(job, cluster.now))
    verdict.evidence = [f"Its priority is {job.priority}.", *hidden]
    nearest = sorted(ahead, key=lambda one: one.partition != job.partition)
    sentences = [f"Job {one.display_id} of {one.user} is ahead, with priority {one.priority}." for one in nearest]
    verdict.evidence += words.first_few(sentences, "job")
    needed = set(job.requested.required) or nodes
    in_the_way = reservations.in_the_way(job, cluster.reservations, needed, cluster.now)
    if blocking := next((one for one in in_the_way if one.nodes >= needed), None):
        verdict.evidence.insert(0, f"It also runs into {reservations.describe(blocking, cluster.now)}.")
        verdict.next_steps = reservations.ways_around(job, blocking, cluster.now)
    else:
        verdict.next_steps = [Next.BACKFILL(command=update(job.display_id, "TimeLimit=MINUTES"))]
        # No request is left to read the nodes.
        if (mib := job.requested.mib_on_a_node) and any(map(cluster.schedules_memory, known)):
            command = typed("sinfo", "-N", "-p", job.partition, "-O", "nodelist,memory,allocmem")
            verdict.next_steps.append(Next.SHOW_FREE(memory=words.amount(mib, "mem"), command=command))
    if job.account and cluster.setting("PriorityType").endswith("multifactor"):  # elsewhere the commands fail
        verdict.next_steps.append(Next.SHOW_PRIORITY(job=job.job_id))
    return verdict


def _license_counts(text: str) -> dict[str, int]:
    items = (item.replace("*", ":").partition(":") for item in text.replace("|", ",").replace(";", ",").split(","))
    return {name: whole_number(count) or 1 for name, _, count in items if name}


def judge_licenses(job: Job, cluster: Cluster) -> Wait:
    wanted = _license_counts(job.licenses)
    known = {name: cluster.licenses[name] for name in wanted if name in cluster.licenses}
    left = {name: one.total - one.used - one.reserved - one.used_elsewhere for name, one in known.items()}
    if not (short := [name for name in known if left[name] < wanted[name]]):
        because = f"it asks for the licenses {job.licenses}, which are kept for other jobs"
        return Wait("licenses", because, False, estimate(job, cluster.now))
    impossible = [name for name in short if known[name].total < wanted[name]]
    name = (impossible or short)[0]
    asks, (total, used, reserved, elsewhere) = (
        f"it asks for {words.amount(wanted[name], f'license/{name}')}",
        known[name],
    )
    if impossible and "|" not in job.licenses:
        return Wait("licenses", f"{asks}, and the cluster has {total}", True)
    uses = ((used, "in use"), (reserved, "reserved"), (elsewhere, "in use outside Slurm"))
    taken = [f"{count} {how}" for count, how in uses if count]
    because = f"{asks}, and the cluster has {total}, with {words.listed(taken) or 'none free'}"
    verdict = Wait("licenses", because, False, "It can start when enough are free.")
    queue = cluster.queue(HOLDING, "user", "state", "licenses", "end_time")
    held = ((other, _license_counts(other.licenses).get(name)) for other in queue if name in other.licenses)
    sentences = [holds(other, f"uses {count}", cluster.now) for other, count in held if count]
    verdict.evidence = words.first_few(sentences, "job") + cluster.say_if_jobs_are_hidden()
    if left[name] > 0:
        fewer = ",".join(f"{one}:{left[name] if one == name else count}" for one, count in wanted.items())
        verdict.next_steps = [Next.FIT_WHAT_IS_FREE(options=f"with --licenses={fewer}")]
    if elsewhere:
        verdict.next_steps.append(Next.ASK_LICENSE_HOLDERS())
        verdict.never_starts = None if total - elsewhere < wanted[name] else False
    return verdict
