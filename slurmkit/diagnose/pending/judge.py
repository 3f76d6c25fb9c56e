"""The verdict on a pending job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.commands import release, update
from slurmkit.diagnose.pending.dependencies import judge_dependency
from slurmkit.diagnose.pending.limits import judge_array_limit, judge_limit, limit_ahead
from slurmkit.diagnose.pending.partitions import refusal
from slurmkit.diagnose.pending.placement import judge_placement
from slurmkit.diagnose.pending.priority import judge_licenses, judge_priority
from slurmkit.diagnose.pending.reasons import PlainReason, plain_entry
from slurmkit.diagnose.pending.site import add_defaults
from slurmkit.diagnose.pending.wait import Wait, hopelessness
from slurmkit.diagnose.verdict import Verdict
from slurmkit.model.job import Job
from slurmkit.model.next_steps import Next
from slurmkit.model.reasons import Reason

# The first whose words are in the reason counts.
_HOLDS = {
    "JobHeldUser": "it was submitted with --hold, or held with `scontrol hold` or `uhold`",
    "JobHeldAdmin": "an admin, a rule of the site's or Slurm itself has held it",
    "user env retrieval": "Slurm held it when a node could not load its user's login environment",
    "JobHoldMaxRequeue": "Slurm held it after too many launches had failed (MaxBatchRequeue)",
    "launch failure limit": "Slurm held it after too many launches had failed (MaxBatchRequeue)",
    "launch failed": "Slurm held it when its launch failed on a node",
    "special exit": "it was requeued and held for its exit status (RequeueExitHold), or by `scontrol requeuehold`",
    "held state": "it was requeued and held, as `scontrol requeuehold` does",
}
_ABOUT_NODES = ("resources", "unavailable_nodes", "partition")
_STATES_OF_HOLDS = {"SPECIAL_EXIT": "special exit", "REQUEUE_HOLD": "held state"}


def _judge_hold(job: Job) -> Wait:
    keys = [key for key in _HOLDS if key in job.why.text] + [_STATES_OF_HOLDS.get(job.state, "")]
    verdict = Wait("held", _HOLDS.get(keys[0], "it is held"), True, "It will not start until it is released.")
    if "user env" in job.why.text:
        verdict.next_steps.append(Next.CHECK_PROFILE())
    elif "launch" in job.why.text or "MaxRequeue" in job.why.text:
        verdict.evidence.append(
            "A launch fails when the site's prolog fails, when a node is faulty, or when the user's login environment "
            "cannot be loaded. slurmd's log says which."
        )
    if job.why.text == "JobHeldAdmin":
        verdict.next_steps.append(Next.ADMINS_RELEASE(command=release(job.display_id)))
    else:
        verdict.next_steps.append(Next.RELEASE(command=release(job.display_id)))
    return verdict


def _judge_begin_time(job: Job, cluster: Cluster) -> Wait:
    begin = job.eligible_time or job.start_time
    at = f"before {words.moment(begin, cluster.now)}" if begin else "yet"
    cause = "as it has just been requeued" if job.restarts else "as its --begin or scrontab entry says"
    verdict = Wait("begin_time", f"it may not start {at}, {cause}", False, "It joins the queue then.")
    name = job.reservation
    if begin and name and any(one.name == name and one.end <= begin for one in cluster.reservations):
        verdict = Wait("begin_time", f"it may not start {at}, when its reservation {name} will be over", True)
    verdict.next_steps = [Next.START_NOW(command=update(job.display_id, "StartTime=now"))]
    return verdict


def _judge_plainly(job: Job, entry: PlainReason) -> Wait:
    names = {
        "user": job.user,
        "account": job.account,
        "qos": job.qos,
        "set_account": update(job.display_id, "Account=NAME"),
        "set_qos": update(job.display_id, "QOS=NAME"),
    }
    never_starts = job.why.is_lasting or (None if entry.depends_on_others else False)
    verdict = Wait(entry.kind, entry.because.format(**names), never_starts)
    verdict.next_steps = [entry.next_step(**names)] if entry.next_step else []
    return verdict


def kind_of(reason: Reason) -> str:
    """The kind of verdict that Slurm's reason alone suggests."""
    if entry := plain_entry(reason):
        return entry.kind
    return "limit" if reason.family == "array_limit" else reason.family or "unknown"


def _by_reason(job: Job, parts: Sequence[Job], cluster: Cluster) -> Wait | None:
    family = job.why.family
    # With no accounting, some releases give this reason to any job for a moment.
    is_spurious = job.why.text == "InvalidAccount" and not job.account
    if (entry := plain_entry(job.why)) and not is_spurious:
        return _judge_plainly(job, entry)
    if family == "held":
        return _judge_hold(job)
    if family == "begin_time":
        return _judge_begin_time(job, cluster)
    if family == "array_limit":
        return judge_array_limit(job, parts)
    if family == "limit":
        return judge_limit(job, [part for part in parts if job.het_job_id and part is not job], cluster)
    judges = {
        "dependency": judge_dependency,
        "priority": judge_priority,
        "licenses": judge_licenses,
    }
    if family in judges:
        return judges[family](job, cluster)
    return judge_placement(job, family, cluster) if family or is_spurious or job.why.text == "None" else None


def _add_next_obstacle(job: Job, verdict: Wait, cluster: Cluster) -> None:
    """Add a partition's rule or a limit that Slurm checks only once the job's dependencies are met and it is due."""
    groups = cluster.groups_of(job.user)
    known = cluster.partitions_of(job)
    refusals = [found for partition in known if (found := refusal(job, partition, groups))]
    if len(refusals) == len(job.partitions):
        verdict.next_obstacle = f"partition {known[0].name} {refusals[0].rule}"
        verdict.next_steps += [refusals[0].fix] if refusals[0].fix else []
        verdict.never_starts_then = None if job.qos or job.reservation else True  # those can lift a rule
    elif limit := limit_ahead(job, cluster):
        verdict.next_obstacle, steps = limit
        verdict.next_steps += steps
        verdict.never_starts_then = True


def _may_escape(job: Job, wait: Wait, cluster: Cluster) -> bool:
    """Tell whether another of the job's partitions or QOS may be free of the limit."""
    if not job.has_choices:
        return False
    limit, known = wait.limit, cluster.partitions_of(job)
    if not limit or (limit.owner_kind, limit.owner) != ("qos", job.qos) or len(known) < len(job.partitions):
        return True
    # A partition's own QOS can override the job's, and its nodes may have other cores.
    return any(one.qos for one in known) or (limit.requested or 0) <= (limit.allowed or 0)


def _unknown(job: Job) -> Verdict:
    summary = f'Job {job.display_id} is pending, and all that Slurm says is "{job.why.text}".'
    if not job.reason:
        summary = f"Job {job.display_id} is pending, and Slurm's scheduler has not yet given a reason."
    return Verdict("unknown", summary, next_steps=[Next.ASK_AGAIN()])


def judge_pending(job: Job, parts: Sequence[Job], cluster: Cluster) -> Verdict:
    """The verdict on a job that waits. `parts` are the records of its array that were read with it."""
    known_gaps = set(cluster.gaps)
    wait = _by_reason(job, parts, cluster)
    if wait:
        add_defaults(wait, job, cluster)
    if wait and wait.kind in ("dependency", "begin_time", "held"):
        _add_next_obstacle(job, wait, cluster)
    if wait and len(job.siblings) > 1 and wait.kind not in ("dependency", "begin_time", "held"):
        wait.evidence.append(f"The clusters {words.listed(job.siblings)} of its federation each try to start it.")
        if wait.never_starts is not False:
            wait.never_starts, wait.outlook = None, "That is so on this cluster, and another may start it."
    elif wait and wait.kind == "limit" and wait.never_starts and _may_escape(job, wait, cluster):
        wait.never_starts, wait.outlook = None, "It may still start in another of its partitions or QOS."
    if job.is_held and not (wait and (wait.never_starts or wait.never_starts_then)):
        wait = _judge_hold(job)
    elif job.is_held and wait and wait.kind != "held":
        wait.evidence.append("Slurm has also held it.")
        wait.next_steps.append(Next.RELEASE_AFTER_CHANGE(command=release(job.display_id)))
    verdict = wait.verdict(job) if wait else _unknown(job)
    verdict.evidence += [text for part, text in cluster.gaps.items() if part not in known_gaps | {"accounting records"}]
    verdict.evidence.append(f"Slurm's reason is {job.why.text}.")
    return verdict


def judge_heterogeneous(job: Job, parts: Sequence[Job], cluster: Cluster) -> Verdict:
    """Judge the component that holds up the rest, since they all start together."""
    telling = next((one for one in (job, *parts) if one.why.family not in (None, "priority", *_ABOUT_NODES)), None)
    if not telling and any(one.why.family in _ABOUT_NODES for one in parts):
        seen = [(judge_placement(one, one.why.family, cluster, only_if_seen=True), one) for one in parts]
        hopes = [(hopelessness(verdict.never_starts), one) for verdict, one in seen if verdict]
        with_reason = next(one for one in parts if one.why.family in _ABOUT_NODES)
        telling = max(hopes, key=lambda pair: pair[0])[1] if hopes else with_reason
        # Slurm's reason for this component may only echo another's.
        if telling.why.family not in _ABOUT_NODES:
            telling = replace(telling, reason=None)
    verdict = judge_pending(telling or job, parts, cluster)
    verdict.evidence.insert(0, f"The components of job {job.het_job_id} start together.")
    return verdict
