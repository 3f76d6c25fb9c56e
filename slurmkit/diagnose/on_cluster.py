"""The verdict from a running cluster: the controller first, then accounting, and the logs where they can be read."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.diagnose import words
from slurmkit.diagnose.arrays import judge_array
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended import records
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.logged import add_logs
from slurmkit.diagnose.pending.judge import judge_heterogeneous, judge_pending
from slurmkit.diagnose.requeue.from_logs import LoggedJob
from slurmkit.diagnose.running import judge_running
from slurmkit.diagnose.verdict import Verdict
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import RUNNING, WAITING, main_part
from slurmkit.slurm.sacct import AccountingRecord


def main_record(job: str, parts: Sequence[JobDetails]) -> JobDetails | None:
    main = main_part([part.job for part in parts if part.job.answers_to(job)], job)
    return next((part for part in parts if part.job is main), None)


def _judge_end(
    part: JobDetails | None, run: AccountingRecord | None, logged: LoggedJob | None, cluster: Cluster
) -> Verdict:
    ending = records.ending_of(part, run)
    if logged:
        add_logs(ending, logged)
    records.add_output(ending, cluster.release)
    # Of a job that the controller has forgotten, a node's present state says nothing.
    may_be_a_prolog = ending.state == "CANCELLED" and ending.left_no_output
    if part and ending.nodes and (ending.state in ("NODE_FAIL", "BOOT_FAIL") or may_be_a_prolog):
        nodes = (cluster.nodes[name] for name in ending.nodes if name in cluster.nodes)
        ending.node_reasons = {node.name: node.reason for node in nodes if node.trouble}
    verdict = judge_ended(ending)
    code = ":".join(map(str, ending.exit_code))
    place = f" on {words.listed(ending.nodes)}" if ending.nodes else ""
    verdict.evidence.append(
        f"Slurm shows it as {part.job.state if part else ending.state}{place}, with ExitCode={code}."
    )
    return verdict


def _only_in_accounting(run: AccountingRecord, cluster: Cluster) -> Verdict:
    summary = f"Accounting shows job {run.name} as {run.state}, but the controller does not show it."
    gap = cluster.gaps.get("controller's record")
    return Verdict("unknown", summary, [gap] if gap else cluster.say_if_jobs_are_hidden())


def is_array(job: str, parts: Sequence[JobDetails], runs: Sequence[AccountingRecord]) -> bool:
    """Whether `job` is the id of a whole array."""
    names = [part.name for part in parts] or [run.name for run in runs[-1:]]
    return any(name.startswith(f"{job}_") for name in names)


def judge_on_cluster(
    job: str,
    parts: Sequence[JobDetails],
    runs: Sequence[AccountingRecord],
    logged: LoggedJob | None,
    cluster: Cluster,
    python: str,
) -> tuple[str, Verdict]:
    """The state and the verdict. `parts` and `runs` are the controller's records and accounting's; one has the job."""
    if is_array(job, parts, runs) and (of_array := judge_array(job, parts, runs, cluster, python)):
        return of_array
    part = main_record(job, parts)
    if part and part.job.state in WAITING:
        judge = judge_heterogeneous if part.job.het_job_id else judge_pending
        return part.job.state, judge(part, parts, cluster)
    if part and part.job.state in RUNNING:
        return part.job.state, judge_running(part, cluster, python)
    job_id = str(part.job.job_id) if part else job
    own = [run for run in runs if str(run.job_id) == job_id]
    if part:
        return part.job.state, _judge_end(part, own[-1] if own else None, logged, cluster)
    run = (own or runs)[-1]
    if run.state in WAITING | RUNNING | {"REQUEUED"}:
        return run.state, _only_in_accounting(run, cluster)
    return run.state, _judge_end(None, run, logged, cluster)
