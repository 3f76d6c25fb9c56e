"""The tasks of an array on a running cluster, from the controller and accounting."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended import records
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.pending.judge import judge_pending, kind_of
from slurmkit.diagnose.running import judge_running
from slurmkit.diagnose.task_groups import Tasks, judge_tasks
from slurmkit.diagnose.verdict import Verdict
from slurmkit.notation import whole_number
from slurmkit.notation.job_ids import task_ids_of
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import RUNNING, WAITING
from slurmkit.slurm.sacct import AccountingRecord

BYTES_OF_A_TASK = 1 << 16  # of its output


def _unfinished_tasks(parts: Sequence[JobDetails], cluster: Cluster, python: str) -> list[Tasks]:
    """Only one group is looked into, since that takes all the requests that a question may make."""
    alike: dict[tuple[str, str], list[JobDetails]] = {}
    for part in sorted(parts, key=lambda part: (part.job.state in RUNNING, -len(part.task_ids), part.task_ids)):
        if part.job.state in WAITING | RUNNING:
            alike.setdefault((part.job.state, part.reason), []).append(part)
    groups: list[Tasks] = []
    for (state, reason), (first, *others) in alike.items():
        if state in RUNNING and groups:
            verdict = Verdict("running", f"Job {first.name} is {state.lower()}.")
        elif state in RUNNING:
            verdict = judge_running(first, cluster, python)
        elif groups:
            verdict = Verdict(kind_of(reason), f"Job {first.name} waits ({reason}).")
        else:
            verdict = judge_pending(first, parts, cluster)
        groups.append(Tasks([task for part in (first, *others) for task in part.task_ids], state, verdict, reason))
    return groups


def _finished_tasks(parts: Sequence[JobDetails], runs: Sequence[AccountingRecord], cluster: Cluster) -> list[Tasks]:
    last_runs, run_of_job = {run.name: run for run in runs}, {run.job_id: run for run in runs}
    in_queue = {task for part in parts for task in part.task_ids}
    finished = [
        (part.task_ids, records.ending_of(part, run_of_job.get(part.job.job_id)))
        for part in parts
        if part.job.state not in WAITING | RUNNING
    ]
    run_of_task = {task: run.name for run in runs for task in task_ids_of(run.name) if task not in in_queue}
    tasks_of_run: dict[str, list[int]] = {}
    for task, name in run_of_task.items():
        if last_runs[name].state not in WAITING | RUNNING:
            tasks_of_run.setdefault(name, []).append(task)
    finished += [(tasks, records.ending_of(None, last_runs[name])) for name, tasks in tasks_of_run.items()]
    groups = []
    for ids, ending in finished:
        # Accounting has every step, so with it a task that completed has nothing more to say.
        if not (ending.state == "COMPLETED" and ending.steps and not any(any(s.exit_code) for s in ending.steps)):
            records.add_output(ending, cluster.release, BYTES_OF_A_TASK)
        groups.append(Tasks(ids, ending.state, judge_ended(ending), ending.exit_code))
    return groups


def judge_array(
    array: str, parts: Sequence[JobDetails], runs: Sequence[AccountingRecord], cluster: Cluster, python: str
) -> tuple[str, Verdict] | None:
    """None if all that is in sight is accounting's word that its tasks wait or run."""
    tasks = _unfinished_tasks(parts, cluster, python) + _finished_tasks(parts, runs, cluster)
    if not any(one.ids for one in tasks):
        return None
    throttles = [part.number("ArrayTaskThrottle") for part in parts]
    throttles += [whole_number(run.name.partition("%")[2].rstrip("]")) for run in runs]
    state, verdict = judge_tasks(array, tasks, next(filter(None, throttles), None))
    if any(one.state == "CANCELLED" for one in tasks):
        verdict.evidence.append("Slurm keeps no record of waiting tasks that were cancelled apart from the rest.")
    if not runs:
        verdict.evidence.append("With no accounting, tasks that ended over some minutes ago (MinJobAge) are left out.")
    return state, verdict
