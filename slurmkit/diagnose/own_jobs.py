"""Which of the user's own jobs `slurmkit why` explains when it is given none."""

from __future__ import annotations

from datetime import datetime
from typing import NamedTuple

from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended.batch_script import BatchScript
from slurmkit.diagnose.ended.ending import ending_of
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.on_cluster import with_outputs
from slurmkit.model.job import WAITING

MOST_SCRIPTS = 20  # of the latest jobs that completed, as each costs a request


class OwnJobIds(NamedTuple):
    """Ids of jobs and arrays. Those that wait are oldest first, and the others latest first."""

    waiting: list[str]
    failed: list[str]
    in_doubt: list[str]
    """They completed, and their verdicts have a doubt but no cause."""
    unread: list[str]
    """They completed, and their script or output was not all read."""


def waiting_and_failed(cluster: Cluster, since: datetime, until: datetime) -> OwnJobIds:
    current, recorded = cluster.own_jobs(since)
    waiting = dict.fromkeys(str(number) for number in sorted(job.leading_id for job in current if job.state in WAITING))
    endings = {job.job_id: ending_of(job, None) for job in current if job.has_ended}
    endings |= {job.job_id: ending_of(None, job) for job in recorded if job.has_ended}
    ends = {number: ending.job.end_time.timestamp() for number, ending in endings.items() if ending.job.end_time}
    in_period = [number for number, end in ends.items() if since.timestamp() <= end <= until.timestamp()]
    failed: dict[str, None] = {}
    in_doubt: dict[str, None] = {}
    unread: dict[str, None] = {}
    scripts: dict[str, BatchScript] = {}
    in_queue = {job.job_id for job in current}
    for ending in with_outputs(
        [endings[one] for one in sorted(in_period, key=lambda one: (ends[one], one))[::-1]], cluster
    ):
        job = ending.job
        if (name := str(job.leading_id)) not in failed and name not in waiting:
            if job.state == "COMPLETED" and ending.has_script and name not in scripts and len(scripts) < MOST_SCRIPTS:
                scripts[name] = BatchScript(cluster.script(job, is_in_queue=job.job_id in in_queue), job)
            ending.script = scripts.get(name)
            verdict = judge_ended(ending)
            is_own_doing = verdict.kind == "cancelled" and job.cancelled_by in (None, job.user_id)
            if not is_own_doing and (verdict.kind != "completed" or verdict.causes):
                failed[name] = None
            elif verdict.kind == "completed" and (verdict.has_doubt or verdict.unread):
                (in_doubt if verdict.has_doubt else unread)[name] = None
    doubted = [name for name in in_doubt if name not in failed]
    return OwnJobIds(
        [*waiting], [*failed], doubted, [name for name in unread if not (name in failed or name in in_doubt)]
    )
