"""The verdict from a running cluster: the controller first, then accounting, and the logs where they can be read."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.diagnose import words
from slurmkit.diagnose.arrays import Tasks, judge_array
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended import records
from slurmkit.diagnose.ended.ending import Ending
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.ended.output import MOST_BYTES
from slurmkit.diagnose.logged import add_logs
from slurmkit.diagnose.pending.judge import judge_pending, kind_of
from slurmkit.diagnose.requeue.from_logs import LoggedJob
from slurmkit.diagnose.running import judge_running
from slurmkit.diagnose.verdict import Verdict
from slurmkit.notation.job_ids import task_ids_of
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import ON_NODES, WAITING
from slurmkit.slurm.sacct import AccountingRecord

BYTES_OF_A_TASK = 1 << 16
RUNNING = ON_NODES - {"COMPLETING"}


def main_part(job: str, parts: Sequence[JobDetails]) -> JobDetails | None:
    """The id of an array or of a heterogeneous job lists all its parts, of which one has that id as its own."""
    return next((part for part in parts if str(part.job.job_id) == job), parts[0] if parts else None)


def _judge_ending(ending: Ending, cluster: Cluster, most_bytes: int = MOST_BYTES) -> Verdict:
    records.add_output(ending, most_bytes)
    hides = bool(ending.not_writable and cluster.release and cluster.release.unopened_output_is_exit_status_1)
    return judge_ended(ending, hides_in_status_1=hides)


def _judge_end(
    part: JobDetails | None, run: AccountingRecord | None, logged: LoggedJob | None, cluster: Cluster
) -> Verdict:
    ending = records.ending_of(part, run)
    if logged:
        add_logs(ending, logged)
    verdict = _judge_ending(ending, cluster)
    if verdict.kind == "node_failure" and part:  # of an older job, a node's present state says nothing
        nodes = [cluster.nodes[name] for name in ending.nodes if name in cluster.nodes]
        for node in [node for node in nodes if node.trouble][: words.MOST_LISTED]:
            verdict.evidence.append(f"{node.name} is now {'+'.join(sorted(node.trouble))}: {node.reason}.")
    code = ":".join(map(str, ending.exit_code))
    place = f" on {words.listed(ending.nodes)}" if ending.nodes else ""
    verdict.evidence.append(
        f"Slurm shows it as {part.job.state if part else ending.state}{place}, with ExitCode={code}."
    )
    return verdict


def _only_in_accounting(run: AccountingRecord, cluster: Cluster) -> Verdict:
    summary = f"Accounting shows job {run.name} as {run.state}, but the controller does not show it."
    gap = cluster.gaps.get("controller's record")
    return Verdict("unknown", summary, [gap] if gap else cluster.say_if_hidden("jobs", "other users' jobs"))


def _unfinished_tasks(parts: Sequence[JobDetails], cluster: Cluster, python: str) -> list[Tasks]:
    """Only one group is looked into, since that takes all the requests that a question may make."""
    alike: dict[tuple[str, str], list[JobDetails]] = {}
    for part in sorted(parts, key=lambda part: (part.job.state in RUNNING, -len(part.task_ids), part.task_ids)):
        if part.job.state in WAITING | RUNNING:
            alike.setdefault((part.job.state, part.reason), []).append(part)
    groups: list[Tasks] = []
    for (state, reason), (first, *others) in alike.items():
        if state in RUNNING:
            verdict = Verdict("running", f"Job {first.name} is {state.lower()}.")
            verdict = verdict if groups else judge_running(first, cluster, python)
        else:
            verdict = Verdict(kind_of(reason), f"Job {first.name} waits, for the reason {reason}.")
            verdict = verdict if groups else judge_pending(first, parts, cluster)
        ids = [task for part in (first, *others) for task in part.task_ids]
        groups.append(Tasks("running" if state in RUNNING else "pending", state, verdict, ids))
    return groups


def _finished_tasks(parts: Sequence[JobDetails], runs: Sequence[AccountingRecord], cluster: Cluster) -> list[Tasks]:
    last_runs = {run.name: run for run in runs}
    in_queue = {task for part in parts for task in part.task_ids}
    finished = [
        (part.task_ids, records.ending_of(part, last_runs.get(part.name)))
        for part in parts
        if part.job.state not in WAITING | RUNNING
    ]
    run_of_task = {task: run.name for run in runs for task in task_ids_of(run.name) if task not in in_queue}
    tasks_of_run: dict[str, list[int]] = {}
    for task, name in run_of_task.items():
        if last_runs[name].state not in WAITING | RUNNING:
            tasks_of_run.setdefault(name, []).append(task)
    finished += [(tasks, records.ending_of(None, last_runs[name])) for name, tasks in tasks_of_run.items()]
    groups: dict[object, Tasks] = {}
    for ids, ending in sorted(finished, key=lambda pair: pair[0]):
        # Accounting has every step, so with it a task that completed has nothing more to say.
        is_known = ending.state == "COMPLETED" and ending.steps and not any(any(s.exit_code) for s in ending.steps)
        verdict = judge_ended(ending) if is_known else _judge_ending(ending, cluster, BYTES_OF_A_TASK)
        code = ending.exit_code if verdict.kind in ("exit_code", "signal") else None
        outcome = {"completed": "completed"}.get(verdict.kind, "running" if ending.state == "COMPLETING" else "failed")
        key = verdict.kind, ending.state, code, verdict.kind == "completed" and bool(verdict.next_steps)
        groups.setdefault(key, Tasks(outcome, ending.state, verdict)).ids += ids
    return list(groups.values())


def _judge_whole_array(
    job: str, parts: Sequence[JobDetails], runs: Sequence[AccountingRecord], cluster: Cluster, python: str
) -> tuple[str, Verdict]:
    groups = _unfinished_tasks(parts, cluster, python) + _finished_tasks(parts, runs, cluster)
    if not any(group.ids for group in groups):
        return runs[-1].state, _only_in_accounting(runs[-1], cluster)
    throttle = next(filter(None, (part.number("ArrayTaskThrottle") for part in parts)), None)
    state, verdict = judge_array(job, [group for group in groups if group.ids], throttle)
    if not runs:
        verdict.evidence.append("With no accounting, tasks that ended over some minutes ago (MinJobAge) are left out.")
    return state, verdict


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
    if is_array(job, parts, runs):
        return _judge_whole_array(job, parts, runs, cluster, python)
    part = main_part(job, parts)
    if part and part.job.state in WAITING:
        # The components of a heterogeneous job start together, so any of them can be the one that holds it up.
        telling = (one for one in parts if one.reason not in ("None", "Priority", "Resources"))
        return part.job.state, judge_pending(next(telling, part), parts, cluster)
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
