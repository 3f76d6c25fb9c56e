"""The verdict on a pending job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.pending.dependencies import judge_dependency
from slurmkit.diagnose.pending.limits import judge_array_limit, judge_limit, limit_ahead
from slurmkit.diagnose.pending.partitions import refusal
from slurmkit.diagnose.pending.placement import judge_placement
from slurmkit.diagnose.pending.priority import judge_licenses, judge_priority
from slurmkit.diagnose.pending.reasons import family_of, plain_entry
from slurmkit.diagnose.pending.wording import BY_HOPE, NEVER, release, update, waits
from slurmkit.diagnose.verdict import Verdict
from slurmkit.slurm.job_details import JobDetails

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


def _judge_hold(job: JobDetails) -> Verdict:
    keys = [key for key in _HOLDS if key in job.reason] + [_STATES_OF_HOLDS.get(job.job.state, "")]
    verdict = waits(job, "held", _HOLDS.get(keys[0], "it is held"), True, "It will not start until it is released.")
    if "user env" in job.reason:
        verdict.next_steps.append(
            "Check your shell profile (~/.bash_profile, ~/.bashrc) and your home directory: "
            "`bash -l -c env` must work, with no prompt and no exit."
        )
    elif "launch" in job.reason or "MaxRequeue" in job.reason:
        verdict.evidence.append(
            "A launch fails when the site's prolog fails, when a node is faulty, or when the user's login environment "
            "cannot be loaded. slurmd's log says which."
        )
    if job.reason == "JobHeldAdmin":
        verdict.next_steps.append(f"Ask the admins why. Only they can release it, with {release(job.name)}.")
    else:
        verdict.next_steps.append(f"Release it: {release(job.name)}.")
    return verdict


def _judge_begin_time(job: JobDetails, cluster: Cluster) -> Verdict:
    begin = job.moment("EligibleTime") or job.job.start_time
    at = f"before {words.moment(begin, cluster.now)}" if begin else "yet"
    cause = "as it has just been requeued" if job.job.restarts else "as its --begin or scrontab entry says"
    verdict = waits(job, "begin_time", f"it may not start {at}, {cause}", False, "It joins the queue then.")
    name = job.fields.get("Reservation")
    if begin and name and any(one.name == name and one.end <= begin for one in cluster.reservations):
        verdict = waits(job, "begin_time", f"it may not start {at}, when its reservation {name} will be over", True)
    verdict.next_steps = [f"To let it start now: {update(job.name, 'StartTime=now')}."]
    return verdict


def _judge_plainly(job: JobDetails, kind: str, because: str, never_starts: bool | None, step: str) -> Verdict:
    names = {
        "user": job.job.user,
        "account": job.fields.get("Account"),
        "qos": job.fields.get("QOS"),
        "set_account": update(job.name, "Account=NAME"),
        "set_qos": update(job.name, "QOS=NAME"),
    }
    verdict = waits(job, kind, because.format(**names), never_starts)
    verdict.next_steps = [step.format(**names)] if step else []
    return verdict


def kind_of(reason: str) -> str:
    """By Slurm's word alone."""
    if entry := plain_entry(reason):
        return entry[0]
    family = family_of(reason)
    return "limit" if family == "array_limit" else family or "unknown"


def _by_reason(job: JobDetails, parts: Sequence[JobDetails], cluster: Cluster) -> Verdict | None:
    family = family_of(job.reason)
    # With no accounting, some releases give this reason to any job for a moment.
    is_spurious = job.reason == "InvalidAccount" and "Account" not in job.fields
    if (entry := plain_entry(job.reason)) and not is_spurious:
        return _judge_plainly(job, *entry)
    if family == "held":
        return _judge_hold(job)
    if family == "begin_time":
        return _judge_begin_time(job, cluster)
    if family == "array_limit":
        return judge_array_limit(job, parts)
    if family == "limit":
        return judge_limit(job, [part for part in parts if job.job.het_job_id and part is not job], cluster)
    judges = {
        "dependency": judge_dependency,
        "priority": judge_priority,
        "licenses": judge_licenses,
    }
    if family in judges:
        return judges[family](job, cluster)
    return judge_placement(job, family, cluster) if family or is_spurious or job.reason == "None" else None


def _add_next_obstacle(job: JobDetails, verdict: Verdict, cluster: Cluster) -> None:
    """Slurm looks at a job's partition and limits only once its dependencies are met and its time has come."""
    groups = cluster.groups_of(job.job.user)
    known = cluster.partitions_of(job)
    refusals = [found for partition in known if (found := refusal(job, partition, groups))]
    if len(refusals) == len(job.partitions):
        verdict.summary += f" But partition {known[0].name} {refusals[0].rule}, so it will then wait for that."
        verdict.next_steps += [refusals[0].fix] if refusals[0].fix else []
        may_be_lifted = "QOS" in job.fields or "Reservation" in job.fields
        if not verdict.never_starts:
            verdict.never_starts = None if may_be_lifted else True
    elif limit := limit_ahead(job, cluster):
        rule, steps = limit
        verdict.summary += f" But {rule}, so it will then wait for that."
        verdict.next_steps += steps
        verdict.never_starts = True


def judge_pending(job: JobDetails, parts: Sequence[JobDetails], cluster: Cluster) -> Verdict:
    """`parts` are the records of the job's array that were read with it."""
    known_gaps = set(cluster.gaps)
    if not (verdict := _by_reason(job, parts, cluster)):
        summary = f'Job {job.name} is pending, and all that Slurm says is "{job.reason}".'
        if job.reason == "None":
            summary = f"Job {job.name} is pending, and Slurm's scheduler has not yet given a reason."
        verdict = Verdict("unknown", summary, next_steps=["Ask again in a minute, when the scheduler has run."])
    if verdict.kind in ("dependency", "begin_time", "held"):
        _add_next_obstacle(job, verdict, cluster)
    if verdict.kind == "limit" and verdict.never_starts and job.has_choices:
        verdict.never_starts = None
        verdict.summary = verdict.summary.replace(NEVER, "It may still start in another of its partitions or QOS.")
    if job.is_held and not verdict.never_starts:
        verdict = _judge_hold(job)
    elif job.is_held and verdict.kind != "held":
        verdict.evidence.append("Slurm has also held it.")
        verdict.next_steps.append(f"After a change, release it: {release(job.name)}.")
    verdict.evidence += [text for part, text in cluster.gaps.items() if part not in known_gaps | {"accounting records"}]
    verdict.evidence.append(f"Slurm's reason is {job.reason}.")
    return verdict


def judge_heterogeneous(job: JobDetails, parts: Sequence[JobDetails], cluster: Cluster) -> Verdict:
    """Its components start together, so the verdict is on the one that holds up the rest."""
    telling = next(
        (one for one in (job, *parts) if family_of(one.reason) not in (None, "priority", *_ABOUT_NODES)), None
    )
    if not telling and any(family_of(one.reason) in _ABOUT_NODES for one in parts):
        seen = [(judge_placement(one, family_of(one.reason), cluster, only_if_seen=True), one) for one in parts]
        hopes = [(BY_HOPE.index(verdict.never_starts), one) for verdict, one in seen if verdict]
        with_reason = next(one for one in parts if family_of(one.reason) in _ABOUT_NODES)
        telling = max(hopes, key=lambda pair: pair[0])[1] if hopes else with_reason
        # Slurm's reason for this component may only echo another's.
        if family_of(telling.reason) not in _ABOUT_NODES:
            telling = replace(telling, job=replace(telling.job, reason="None"))
    verdict = judge_pending(telling or job, parts, cluster)
    verdict.evidence.insert(0, f"The components of job {job.job.het_job_id} start together.")
    return verdict
