"""`slurmkit why` without the printing: choose the sources, and make the report."""

from __future__ import annotations

import math
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from slurmkit.diagnose import words
from slurmkit.diagnose.ended.ending import stops_in_output
from slurmkit.diagnose.logged import judge_logged
from slurmkit.diagnose.logs import LogError
from slurmkit.diagnose.logs.logfile import LogFile, OnProgress
from slurmkit.diagnose.requeue import from_logs
from slurmkit.diagnose.requeue.from_logs import ALWAYS, Logs, Period
from slurmkit.diagnose.requeue.report import JobReport, RequeueCounts
from slurmkit.diagnose.verdict import Verdict
from slurmkit.errors import SlurmkitError
from slurmkit.model.job import RUNNING, WAITING, main_part
from slurmkit.model.next_steps import NextStep
from slurmkit.notation.job_ids import parse_job_id, parse_pasted_job_id
from slurmkit.plain_data import plain_data

if TYPE_CHECKING:
    from slurmkit.diagnose.cluster import Cluster, Shared


MOST_JOBS = 10  # that are explained when none is named
RECENT = timedelta(days=1)
_FORGOTTEN = "With no accounting, Slurm forgets a job minutes after its end."


@dataclass
class WhyReport:
    """Why a job waits, hangs, died or was requeued."""

    history: JobReport
    state: str | None
    verdict: Verdict
    cluster: str | None = None  # None for this machine's own

    @property
    def by_key(self) -> dict[str, object]:
        """Its parts by their JSON keys."""
        return {"state": self.state, "verdict": self.verdict, "cluster": self.cluster, **vars(self.history)}

    def to_dict(self) -> dict[str, Any]:
        """Return what `slurmkit why JOB --json` prints."""
        return dict(plain_data(self.by_key))


@dataclass
class OwnJobs:
    reports: list[WhyReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _named_logs(names: Sequence[str], progress: OnProgress) -> Logs:
    return Logs([LogFile(name, progress) for name in dict.fromkeys(names)])


def explain_from_logs(job: str, log_names: Sequence[str], period: Period, progress: OnProgress) -> WhyReport:
    """Answer from those logs alone. Slurm is not asked, since the logs may be another cluster's."""
    logs = _named_logs(log_names, progress)
    if not (logged := from_logs.explain_job(logs, job, period)):
        names = ", ".join(log.name for log in logs.files)
        raise LogError(f"job {job} is not in {names}; check the id, or add older, rotated logs.", *logs.notes)
    return WhyReport(logged.report, *judge_logged(job, logged))


def _not_found(job: str, cluster: Cluster) -> LogError:
    if gap := cluster.gaps.get("controller's record"):
        advice = "try again later" if cluster.release else "give its logs with --log, or run this on the cluster"
        return LogError(f"the controller does not answer, so {advice}.", gap)
    if cluster.keeps_accounts and (gap := cluster.gaps.get("accounting records")):
        return LogError(f"job {job} is not in the queue, and accounting does not answer, so try again later.", gap)
    forgotten = [] if cluster.keeps_accounts else [_FORGOTTEN]
    hidden = cluster.say_if_jobs_are_hidden()
    return LogError(f"job {job} is not in sacct or in the queue.", *forgotten, *hidden, "Check the id, or give --log.")


def _on_its_cluster(verdict: Verdict, name: str) -> Verdict:
    """Send each command that the verdict suggests to that cluster. Here, the same id may be another job's."""
    commands = r"`(scontrol|scancel|sinfo|sprio|sshare|slurmkit (why|steps|top|usage))\b"
    steps = [
        NextStep(re.sub(commands, lambda found: f"{found[0]} -M {shlex.quote(name)}", step))
        for step in verdict.next_steps
    ]
    return replace(verdict, next_steps=steps, evidence=[f"The job is on cluster {name}.", *verdict.evidence])


def explain_on_cluster(
    job: str, clusters: str | None, period: Period, progress: OnProgress, python: str, shared: Shared | None = None
) -> WhyReport:
    """Ask the cluster that has the job. `clusters` is the value of --clusters.

    Requeues come from this machine's logs if the controller's has the job, and otherwise from accounting.
    """
    # Slurm's readers take long to import.
    from slurmkit.diagnose import on_cluster
    from slurmkit.diagnose.cluster import find_job, most_requeues
    from slurmkit.diagnose.logs.discovery import find_logs
    from slurmkit.diagnose.requeue import from_accounting

    cluster, parts, recorded = find_job(job, clusters, shared)
    part = main_part(parts, job)
    is_current = part is not None and part.state in WAITING | RUNNING
    has_history = not is_current or any(one.restarts for one in parts)
    logs = Logs([]) if cluster.name else Logs(*find_logs(progress, may_ask_controller=has_history))
    logged = from_logs.explain_job(logs, job, period, needs_controller=True) if logs.files else None
    if logged and math.isfinite(period[1]):  # the question is about the past
        return WhyReport(logged.report, *judge_logged(job, logged))
    if parts and not (logged and is_current and not on_cluster.is_array(job, parts)):
        recorded = cluster.accounting(job, parts)
    if not parts and not recorded:
        if logged:
            return WhyReport(logged.report, *judge_logged(job, logged))
        raise _not_found(job, cluster)
    own = next((one for one in recorded if logged and one.job_id == logged.report.job_id), None)
    own_part = next((one for one in parts if logged and one.job_id == logged.report.job_id), None)
    if logged and (own or own_part) and len(logged.report.requeues) > most_requeues(own_part, own):
        logged, logs.notes = None, ["The logs show more requeues than Slurm has on record, so they were not used."]
        recorded = recorded or cluster.accounting(job, parts)
    if logged:
        history = logged.report
    else:
        history = from_accounting.explain_job(job, part, recorded, stops_in_output)
        if history.requeues:
            history.notes[:0] = logs.notes or ["No log of the controller's on this machine has the job."]
        if history.requeues or (has_history and cluster.keeps_accounts):
            history.notes += cluster.gaps.values()
    state, verdict = on_cluster.judge_on_cluster(job, parts, recorded, logged, cluster, python)
    return WhyReport(history, state, _on_its_cluster(verdict, cluster.name) if cluster.name else verdict, cluster.name)


def why(job_id: int | str, *, cluster: str | None = None) -> WhyReport:
    """Explain why a job waits, hangs, died or was requeued, as `slurmkit why` does.

    `cluster` is as for its -M. Raises SlurmkitError if the job cannot be found.
    """
    job = parse_pasted_job_id(job_id) if isinstance(job_id, str) else parse_job_id(job_id)
    return explain_on_cluster(job, cluster, ALWAYS, lambda *_: None, sys.executable)


def _on_local_clock(wall: float) -> datetime:
    return datetime(1970, 1, 1) + timedelta(seconds=wall)


def explain_own_jobs(clusters: str | None, period: Period, progress: OnProgress, python: str) -> OwnJobs:
    """Explain this user's jobs that wait, and those that failed in the period, which by default is the last day."""
    from slurmkit.diagnose.cluster import Cluster  # Slurm's readers take long to import
    from slurmkit.diagnose.own_jobs import waiting_and_failed
    from slurmkit.slurm.clusters import chosen_clusters, one_cluster

    cluster = Cluster(one_cluster(chosen_clusters(clusters)))
    until = _on_local_clock(period[1]) if math.isfinite(period[1]) else datetime.now() + RECENT
    since = _on_local_clock(period[0]) if math.isfinite(period[0]) else min(until, datetime.now()) - RECENT
    waiting, failed, in_doubt, unread = waiting_and_failed(cluster, since, until)
    if "queue" in cluster.gaps:
        raise LogError(
            "your jobs cannot be listed; give a log with --log, or run this on the cluster.", cluster.gaps["queue"]
        )
    chosen = waiting[: max(MOST_JOBS - len(failed), MOST_JOBS // 2)]
    chosen += failed[: MOST_JOBS - len(chosen)]
    found = OwnJobs(notes=[*cluster.gaps.values()] if cluster.keeps_accounts else [_FORGOTTEN])
    for job in chosen:
        try:
            found.reports.append(explain_on_cluster(job, clusters, ALWAYS, progress, python, cluster.shared))
        except SlurmkitError as error:  # as when Slurm has just forgotten it
            found.notes.append(f"Job {job} is left out: {error}")
    if in_doubt:
        found.notes.append(f"Ask by id about the jobs that completed, but not beyond doubt: {words.listed(in_doubt)}.")
    if unread:
        some = f"{words.counted(len(unread), 'job')} that completed, such as {unread[0]}"
        found.notes.append(f"A failure may have gone unseen in {some}, as a script or an output was not all read.")
    if others := [job for job in (*waiting, *failed) if job not in chosen]:
        found.notes.append(f"Ask by id about the other jobs that wait or have failed: {words.listed(others)}.")
    return found


def count_requeues(log_names: Sequence[str], period: Period, progress: OnProgress) -> RequeueCounts | None:
    """Count the requeues in those logs, or else in this machine's. None if it has none that this user may read."""
    if log_names:
        logs = _named_logs(log_names, progress)
        return RequeueCounts(from_logs.all_requeues(logs, period), logs.notes)
    from slurmkit.diagnose.cluster import Cluster  # Slurm's readers take long to import
    from slurmkit.diagnose.logs.discovery import find_logs

    logs = Logs(*find_logs(progress))
    if not logs.files:
        return None
    return RequeueCounts(from_logs.all_requeues(logs, period, Cluster().requeue_counts), logs.notes)
