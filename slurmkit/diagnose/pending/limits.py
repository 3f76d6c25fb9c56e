"""A job that waits for a limit: whose it is, how much is allowed and used, and by which jobs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.commands import shorten, update
from slurmkit.diagnose.pending import billing
from slurmkit.diagnose.pending.site import as_scheduled
from slurmkit.diagnose.pending.wait import Wait, holds
from slurmkit.diagnose.verdict import Limit
from slurmkit.model import limits as limit_search
from slurmkit.model.job import HOLDING, Job
from slurmkit.model.limits import Association, Cap, Limits, Qos, name_and_kind
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.model.reasons import LimitName, sacctmgr_name
from slurmkit.model.resources import MOST_THREADS, Partition, on_whole_cores
from slurmkit.model.shape import Rates

_OPTIONS = {"cpu": "--ntasks or --cpus-per-task", "mem": "--mem", "node": "--nodes", "gres/gpu": "--gres or --gpus"}


def _quantity(cap: Cap, count: int | None) -> str:
    if count is None:
        return "unlimited time"
    if "Wall" in cap.field:
        return words.span(timedelta(minutes=count))
    if "Mins" in cap.field:
        return words.counted(count, f"{'MiB' if cap.resource == 'mem' else words.resource_noun(cap.resource)}-minute")
    if cap.resource:
        return words.amount(count, cap.resource)
    return words.counted(count, "submitted job" if "Submit" in cap.field else "running job")


def _unit(cap: Cap) -> str | None:
    units = ["MiB"] if cap.resource == "mem" else []
    if "Wall" in cap.field or "Mins" in cap.field:
        units.append("minutes")
    return "-".join(units) or None


def _rule(cap: Cap, owner: Qos | Association) -> str:
    """Word a limit, as in "QOS gpu allows each user 2 GPUs at once (MaxTRESPerUser)"."""
    whom = {"PJ": "a job ", "PN": "a job ", "PU": "each user ", "PA": "each account "}.get(cap.field[-2:], "")
    if isinstance(owner, Qos):
        subject, whom = f"QOS {owner.name} allows", whom or "all its jobs together "
    elif owner.user:
        place = f"account {owner.account}" + (f" and partition {owner.partition}" if owner.partition else "")
        subject = f"in {place}, {owner.user} {'may give' if whom else 'is allowed'}"
    elif cap.field.startswith("Grp"):
        subject = f"account {owner.account} is allowed"
    else:
        subject, whom = f"account {owner.account} allows", whom or "each user "
    if cap.field == "MinTRESPJ":
        subject, whom = f"QOS {name_and_kind(owner)[0]} requires", "a job to ask for at least "
    extent = " in all" if cap.is_budget else " at once"
    if cap.is_per_job:
        extent = " on a node" if cap.field.endswith("PN") else ""
    return f"{subject} {whom}{_quantity(cap, cap.allowed)}{extent} ({sacctmgr_name(cap.field)})"


def _smaller_request(job: Job, cap: Cap, room: int, knows_cores: bool) -> list[NextStep]:
    """The change to the job that fits it into `room` of the limit."""
    count = job.requested.tres.get(cap.resource) or 1
    if cap.requested:
        count = math.ceil(count * (cap.on_whole_cores(job.requested).requested or 0) / cap.requested)
    if "Wall" in cap.field or "Mins" in cap.field:
        minutes = room // count
        return [Next.SHORTEN(command=shorten(job, minutes))] if minutes > 0 else []
    if not cap.resource or room <= 0:
        return []
    if cap.resource == "billing" and cap.field != "MinTRESPJ":
        return billing.cheaper_request(
            job.requested, room * (job.requested.nodes if cap.field.endswith("PN") else 1), knows_cores
        )
    bound = "at least" if cap.field == "MinTRESPJ" else "at most"
    option = _OPTIONS.get(cap.resource.partition(":")[0])
    if cap.resource == "cpu" and cap.field != "MinTRESPJ":
        room -= room % job.requested.cpus_per_core
        if not room:
            return []
    where, nodes = "", job.requested.nodes
    if cap.field.endswith("PN"):
        where = " on a node"
    elif nodes > 1 and cap.resource != "node":
        where = f" in all, over its {nodes} nodes"
        if room >= nodes and bound == "at most":
            where = f" in all, which is {_quantity(cap, room // nodes)} on each of its {nodes} nodes"
    if cap.resource == "cpu" and bound == "at most" and room > 1 and not knows_cores:
        where += ", counting each thread of its cores"
    amount = f"{bound} {_quantity(cap, room)}{where}"
    return [Next.FIT_LIMIT(amount=amount, options=option) if option else Next.FIT_OTHER_LIMIT(amount=amount)]


def _may_be_too_small(job: Job, cap: Cap) -> bool:
    """Whether the job alone would break the limit on the largest cores that the limit's use allows."""
    counts_cores = cap.resource == "cpu" and "Mins" not in cap.field
    threads = math.gcd(cap.used, MOST_THREADS) if counts_cores else MOST_THREADS
    return cap.on_whole_cores(replace(job.requested, cpus_per_core=threads)).is_too_small


def _as_charged(job: Job, cluster: Cluster) -> Job:
    """The job with its partition's billing weights, and without an --exclusive that is only the partition's."""
    if not (partition := next(iter(cluster.partitions_of(job)), None)):
        return job
    rates = Rates(partition.billing_weights, "MAX_TRES" in cluster.setting("PriorityFlags").upper())
    return replace(job, requested=replace(as_scheduled(job.requested, partition, cluster), rates=rates))


def _with_cores(job: Job, cap: Cap, cluster: Cluster) -> Job | None:
    """The job with the size of its nodes' cores, where the verdict needs that more than the list of other jobs."""
    lists_no_jobs = cap.is_per_job or not cap.used
    if not cap.follows_cpus(job.requested) or not (lists_no_jobs or _may_be_too_small(job, cap)):
        return None
    nodes = [node for node in cluster.nodes_if_spare().values() if not node.partitions.isdisjoint(job.partitions)]
    request = on_whole_cores(job.requested, nodes, cluster.select_parameters)
    return replace(job, requested=request) if nodes and not request.limits_its_threads else None


def _judge(job: Job, cap: Cap, owner: Qos | Association, knows_cores: bool) -> Wait:
    rule, asked, used = _rule(cap, owner), _quantity(cap, cap.requested), _quantity(cap, cap.used)
    room, charged = cap.allowed - cap.used - cap.promised, cap.on_whole_cores(job.requested)
    if cap.is_budget and cap.used >= cap.allowed:
        outlook = "Waiting helps only if this site lets past usage decay, or resets it."
        verdict = Wait("limit", f"{rule}, and has used {used}", None, outlook)
        verdict.next_steps = [Next.ASK_FOR_MORE()]
    elif cap.is_too_small:
        verdict = Wait("limit", f"{rule}, and it asks for {asked}", True)
        verdict.next_steps = _smaller_request(job, cap, room if cap.is_budget else cap.allowed, knows_cores)
    elif cap.is_budget:
        outlook = "Waiting helps only if running jobs end early, or if this site lets past usage decay."
        verdict = Wait("limit", f"{rule}, has used {used}, and this job may take {asked}", None, outlook)
        verdict.next_steps = _smaller_request(job, cap, room, knows_cores)
    elif charged.is_too_small:
        rounded, threads = _quantity(cap, charged.requested), job.requested.cpus_per_core
        because = f"{rule}. It asks for {asked}, but Slurm counts whole cores, which makes {rounded}"
        verdict = Wait("limit", f"{because} with {threads} threads each", True)
        verdict.next_steps = _smaller_request(job, cap, cap.allowed, knows_cores)
    elif cap.is_broken or (cap.used and not cap.is_per_job):
        use = f"other jobs use {used}; this job asks for {asked}"
        if not cap.resource:
            use = f"there {'is' if cap.used == 1 else 'are'} {cap.used} already"
        verdict = Wait("limit", f"{rule}, and {use}", False, "It can start when enough of those jobs have ended.")
        if not knows_cores and _may_be_too_small(job, cap):
            verdict.never_starts = None
            verdict.outlook = "Slurm counts whole cores, and if those pass the limit, waiting will not help."
        if cap.resource and not cap.is_broken:
            verdict.evidence.append("Slurm counts whole cores, or whole nodes, so it charges more than a job asks for.")
        if charged.is_broken:
            verdict.next_steps = _smaller_request(job, cap, room, knows_cores)
    elif job.requested.exclusive:
        verdict = Wait("limit", f"{rule}, and with --exclusive it is charged for whole nodes", True)
        verdict.next_steps = [Next.NOT_EXCLUSIVE()]
    else:
        outlook = "Either the limit has just been raised, or Slurm charges it more, as for whole cores or nodes."
        verdict = Wait("limit", f"{rule}, although it asks for only {asked}", None, outlook)
    verdict.next_steps.append(Next.OTHER_ACCOUNTS(user=job.user))
    return verdict


def _out_of_sight(job: Job, name: LimitName | None, chain: Sequence[Association], cluster: Cluster) -> Wait:
    limit = f"the limit {sacctmgr_name(name.field)}" if name else "a limit"
    account = job.account or "its account"
    if not (name and name.is_of_qos) and not any(not one.user for one in chain) and "limits" not in cluster.gaps:
        because = f"of {limit} of account {account} or one above it, which this site's PrivateData hides from you"
        steps = [Next.ASK_COORDINATOR()]
    else:
        because = f"of {limit} of its {'QOS' if name and name.is_of_qos else 'account or QOS'}, which is not in sight"
        steps = [Next.ASK_AGAIN()]
    verdict = Wait("limit", because, True if name and name.field.endswith(("PJ", "PN")) else None)
    verdict.limit = Limit(sacctmgr_name(name.field) if name else job.why.text, None, None, None, None, None, None, None)
    verdict.next_steps = [*steps, Next.OTHER_ACCOUNTS(user=job.user)]
    return verdict


def _find_cap(
    job: Job,
    siblings: Sequence[Job],
    qos: Sequence[Qos],
    chain: Sequence[Association],
    cluster: Cluster,
) -> Cap | None:
    """Find the limit that holds the job back. `qos` has those of its partitions first."""
    name = job.why.limit
    cap = limit_search.blocking_cap(limit_search.caps_in_force(job, siblings, qos, chain), name)
    if len(qos) > 1:
        swapped = limit_search.blocking_cap(limit_search.caps_in_force(job, siblings, qos[::-1], chain), name)
        if swapped != cap and (not cap or not cap.is_broken or cluster.overrides_partition_qos(qos[-1].name)):
            return swapped if swapped and (swapped.is_broken or not cap) else cap
    return cap


def _read_limits(
    job: Job, partitions: Mapping[str, Partition], cluster: Cluster
) -> tuple[Limits, list[Qos], list[Association]]:
    """Read the limits, the job's QOS with those of its partitions first, and its chain of associations."""
    of_partitions = [partitions[name].qos for name in job.partitions if name in partitions and partitions[name].qos]
    names = list(dict.fromkeys(of_partitions + job.qos_names))
    limits = cluster.limits(job.user, names)
    qos = [limits.qos[name] for name in names if name in limits.qos]
    return limits, qos, limit_search.association_chain(job, limits)


def _are_enforced(cluster: Cluster) -> bool:
    return bool(re.search("limits|safe|all", cluster.setting("AccountingStorageEnforce"), re.I))


def caps_on_each_job(job: Job, cluster: Cluster) -> list[Cap]:
    if not (_are_enforced(cluster) and cluster.has_spare_requests(1)):
        return []
    _, qos, chain = _read_limits(job, cluster.partitions, cluster)
    return [cap for cap in limit_search.caps_in_force(job, [], qos, chain) if cap.is_per_job]


def limit_ahead(job: Job, cluster: Cluster) -> tuple[str, list[NextStep]] | None:
    """A limit that the job breaks even with no other job there, which Slurm has yet to check, and how to meet it."""
    if not (_are_enforced(cluster) and cluster.partitions_of(job) and cluster.has_spare_requests(1)) or job.has_choices:
        return None
    _, qos, chain = _read_limits(job, cluster.partitions, cluster)
    cap = limit_search.first_too_small(limit_search.caps_in_force(job, [], qos, chain))
    swapped = limit_search.first_too_small(limit_search.caps_in_force(job, [], qos[::-1], chain))
    if swapped != cap and cluster.overrides_partition_qos(qos[-1].name):
        cap = swapped
    if not cap:
        return None
    rule = f"{_rule(cap, limit_search.set_on(cap, chain))}, and it asks for {_quantity(cap, cap.requested)}"
    return rule, _smaller_request(_as_charged(job, cluster), cap, cap.allowed, knows_cores=False)


def judge_limit(job: Job, siblings: Sequence[Job], cluster: Cluster) -> Wait:
    """Explain the limit that the job waits for. `siblings` are the other components of a heterogeneous job."""
    named = job.why.limit
    partitions = cluster.partitions if not named or named.is_of_qos else {}
    partition_qos = {name: partition.qos for name, partition in partitions.items() if partition.qos}
    limits, qos, chain = _read_limits(job, partitions, cluster)
    if not (cap := _find_cap(job, siblings, qos, chain, cluster)):
        return _out_of_sight(job, named, chain, cluster)
    if cap.resource == "billing" or job.requested.exclusive:
        job = _as_charged(job, cluster)
    with_cores = _with_cores(job, cap, cluster)
    job = with_cores or job
    if (
        not cap.on_whole_cores(job.requested).is_broken
        and isinstance(cap.holder, Association)
        and len(chain) == 1
        and cap.field.startswith("Grp")
    ):
        return _out_of_sight(job, named, chain, cluster)  # a hidden account's may be tighter

    owner = limit_search.set_on(cap, chain)
    verdict = _judge(job, cap, owner, knows_cores=bool(with_cores))
    if isinstance(owner, Qos) and owner.name not in job.qos_names:
        having_it = [name for name in job.partitions if partition_qos.get(name) == owner.name]
        verdict.evidence.append(f"QOS {owner.name} applies to every job in partition {words.listed(having_it)}.")
    elif isinstance(owner, Association) and owner.account != job.account:
        verdict.evidence.append(f"Account {owner.account} is above the job's account, {job.account}.")
    if cap.resource == "billing":
        verdict.evidence += billing.describe(job.requested)
    users = []
    if not cap.is_per_job and not with_cores:
        states = [*HOLDING, "PENDING"] if "Submit" in cap.field else HOLDING
        queue = cluster.queue(states, "user", "state", "partition", "account", "qos", "granted", "end_time")
        users = limit_search.jobs_using(cap, job, limits, partition_qos, queue)
        verbs = (
            f"uses {words.amount(count, cap.resource)}" if cap.resource else f"is {other.state.lower()}"
            for other, count in users
        )
        sentences = [holds(other, verb, cluster.now) for (other, _), verb in zip(users, verbs)]
        verdict.evidence += words.first_few(sentences, "job")
        if cap.field.startswith("Grp") or cap.field.endswith("PA"):
            verdict.evidence += cluster.say_if_jobs_are_hidden()
    verdict.limit = Limit(
        sacctmgr_name(cap.field),
        *name_and_kind(owner),
        resource=cap.resource or None,
        unit=_unit(cap),
        allowed=cap.allowed,
        used=None if cap.is_per_job else cap.used,
        requested=cap.requested,
        jobs=[other.display_id for other, _ in users],
    )
    return verdict


def judge_array_limit(job: Job, parts: Sequence[Job]) -> Wait:
    """Explain a wait for the % of --array. `parts` are the records of the job's array."""
    allowed = job.array_throttle
    running = [part.display_id for part in parts if part.state in HOLDING]
    because = f"its array may run only {words.counted(allowed or 0, 'task')} at once (the % in --array)"
    verdict = Wait("limit", because, False, "Each task starts when an earlier one has ended.")
    verdict.limit = Limit("ArrayTaskThrottle", job.user, "user", None, None, allowed, len(running), 1, running)
    verdict.evidence = [f"Running now: {words.listed(running)}."] if running else []
    command = update(str(job.array_job_id), f"ArrayTaskThrottle={2 * (allowed or 1)}")
    verdict.next_steps = [Next.WIDEN_ARRAY(command=command)]
    return verdict
