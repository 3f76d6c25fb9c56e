"""`slurmkit why` without the printing: choose the sources, and make the report."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from slurmkit.diagnose.logged import judge_logged
from slurmkit.diagnose.logs import LogError
from slurmkit.diagnose.logs.logfile import LogFile, OnProgress
from slurmkit.diagnose.requeue import from_logs
from slurmkit.diagnose.requeue.from_logs import Logs, Period
from slurmkit.diagnose.requeue.report import JobReport, RequeueCounts
from slurmkit.diagnose.verdict import Verdict
from slurmkit.model.job import RUNNING, WAITING, main_part

if TYPE_CHECKING:
    from slurmkit.diagnose.cluster import Cluster


class Answer(NamedTuple):
    history: JobReport
    state: str | None
    verdict: Verdict
    cluster: str | None = None  # None for this machine's own


def _named_logs(names: Sequence[str], progress: OnProgress) -> Logs:
    return Logs([LogFile(name, progress) for name in dict.fromkeys(names)])


def explain_from_logs(job: str, log_names: Sequence[str], period: Period, progress: OnProgress) -> Answer:
    """Answer from those logs alone. Slurm is not asked, since the logs may be another cluster's."""
    logs = _named_logs(log_names, progress)
    if not (logged := from_logs.explain_job(logs, job, period)):
        names = ", ".join(log.name for log in logs.files)
        raise LogError(f"job {job} is not in {names}; check the id, or add older, rotated logs.", *logs.notes)
    return Answer(logged.report, *judge_logged(job, logged))


def _not_found(job: str, cluster: Cluster) -> LogError:
    if gap := cluster.gaps.get("controller's record"):
        advice = "try again later" if cluster.release else "give its logs with --log, or run this on the cluster"
        return LogError(f"the controller does not answer, so {advice}.", gap)
    if cluster.keeps_accounts and (gap := cluster.gaps.get("accounting records")):
        return LogError(f"job {job} is not in the queue, and accounting does not answer, so try again later.", gap)
    forgotten = [] if cluster.keeps_accounts else ["With no accounting, Slurm forgets a job minutes after its end."]
    hidden = cluster.say_if_jobs_are_hidden()
    return LogError(f"job {job} is not in sacct or in the queue.", *forgotten, *hidden, "Check the id, or give --log.")


def _on_its_cluster(verdict: Verdict, name: str) -> Verdict:
    """Send each command that the verdict suggests to that cluster. Here, the same id may be another job's."""
    commands = r"`(scontrol|scancel|sinfo|sprio|sshare|slurmkit (why|steps|top|usage))\b"
    steps = [re.sub(commands, lambda found: f"{found[0]} -M {shlex.quote(name)}", step) for step in verdict.next_steps]
    return replace(verdict, next_steps=steps, evidence=[f"The job is on cluster {name}.", *verdict.evidence])


def explain_on_cluster(job: str, clusters: str | None, period: Period, progress: OnProgress, python: str) -> Answer:
    """Ask the cluster that has the job. `clusters` is the value of --clusters.

    Requeues come from this machine's logs if the controller's has the job, and otherwise from accounting.
    """
    # Slurm's readers take long to import.
    from slurmkit.diagnose import on_cluster
    from slurmkit.diagnose.cluster import find_job
    from slurmkit.diagnose.logs.discovery import find_logs
    from slurmkit.diagnose.requeue import from_accounting

    cluster, parts, recorded = find_job(job, clusters)
    part = main_part(parts, job)
    is_current = part is not None and part.state in WAITING | RUNNING
    has_history = not is_current or any(one.restarts for one in parts)
    logs = Logs([]) if cluster.name else Logs(*find_logs(progress, may_ask_controller=has_history))
    logged = from_logs.explain_job(logs, job, period, needs_controller=True) if logs.files else None
    if logged and math.isfinite(period[1]):  # the question is about the past
        return Answer(logged.report, *judge_logged(job, logged))
    if parts and not (logged and is_current and not on_cluster.is_array(job, parts)):
        recorded = cluster.accounting(job, parts)
    if not parts and not recorded:
        if logged:
            return Answer(logged.report, *judge_logged(job, logged))
        raise _not_found(job, cluster)
    if logged:
        history = logged.report
    else:
        history = from_accounting.explain_job(job, part, recorded)
        if history.requeues:
            history.notes[:0] = logs.notes or ["No log of the controller's on this machine has the job."]
        if history.requeues or (has_history and cluster.keeps_accounts):
            history.notes += cluster.gaps.values()
    state, verdict = on_cluster.judge_on_cluster(job, parts, recorded, logged, cluster, python)
    return Answer(history, state, _on_its_cluster(verdict, cluster.name) if cluster.name else verdict, cluster.name)


def count_requeues(log_names: Sequence[str], period: Period, progress: OnProgress) -> RequeueCounts:
    if log_names:
        logs = _named_logs(log_names, progress)
    else:
        from slurmkit.diagnose.logs.discovery import find_logs  # Slurm's readers take long to import

        logs = Logs(*find_logs(progress))
    if not logs.files:
        advice = "run this as root on the controller's machine, give a log with --log, or pipe journalctl to --log -"
        raise LogError(f"found no log to read; {advice}.", *logs.notes[:1])
    groups = from_logs.all_requeues(logs, period)
    return RequeueCounts(groups, logs.notes)
