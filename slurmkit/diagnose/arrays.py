"""The verdict on a whole array: its tasks, grouped by their own verdicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.ended import records
from slurmkit.diagnose.ended.judge import judge_ended
from slurmkit.diagnose.pending.judge import judge_pending, kind_of
from slurmkit.diagnose.running import judge_running
from slurmkit.diagnose.verdict import TaskGroup, Verdict
from slurmkit.notation.cpulist import format_cpu_list
from slurmkit.notation.job_ids import task_ids_of
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import RUNNING, WAITING
from slurmkit.slurm.sacct import AccountingRecord

# In the order in which they give the array its verdict.
OUTCOMES = ("waiting", "failed", "running", "completed")
BYTES_OF_A_TASK = 1 << 16  # of its output


@dataclass
class Tasks:
    """Some tasks of an array that have one outcome."""

    outcome: str
    state: str
    verdict: Verdict
    ids: list[int] = field(default_factory=list)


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
        groups.append(Tasks("running" if state in RUNNING else "waiting", state, verdict, ids))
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
        if not is_known:
            records.add_output(ending, cluster.release, BYTES_OF_A_TASK)
        verdict = judge_ended(ending)
        code = ending.exit_code if verdict.kind in ("exit_code", "signal") else None
        outcome = "completed" if verdict.kind == "completed" else "failed"
        if ending.state == "COMPLETING":
            outcome = "running"
        had_a_failed_step = outcome == "completed" and bool(verdict.next_steps)
        key = verdict.kind, ending.state, code, had_a_failed_step
        groups.setdefault(key, Tasks(outcome, ending.state, verdict)).ids += ids
    return list(groups.values())


def _count_in_words(outcome: str, count: int) -> str:
    verb = "" if outcome in ("failed", "completed") else "is " if count == 1 else "are "
    return f"{count:,} {verb}{outcome}"


def judge_array(
    array: str, parts: Sequence[JobDetails], runs: Sequence[AccountingRecord], cluster: Cluster, python: str
) -> tuple[str, Verdict] | None:
    """The state and verdict are those of the group that matters most. None if only accounting shows live tasks."""
    groups = [
        one for one in _unfinished_tasks(parts, cluster, python) + _finished_tasks(parts, runs, cluster) if one.ids
    ]
    if not groups:
        return None
    ordered = sorted(groups, key=lambda one: (OUTCOMES.index(one.outcome), -len(one.ids), min(one.ids)))
    lead = next((group for group in groups if group.outcome == "waiting"), ordered[0])
    counts: Counter[str] = Counter()
    for group in ordered:
        counts[group.outcome] += len(group.ids)
    in_words = words.listed([_count_in_words(outcome, count) for outcome, count in counts.items()])
    summary = f"Of {words.counted(sum(counts.values()), 'task')} in array {array}, {in_words}."
    verdict = replace(lead.verdict, summary=f"{summary} {lead.verdict.summary}", next_steps=[*lead.verdict.next_steps])
    if lead.verdict.kind == "completed" and not lead.verdict.next_steps:
        verdict = Verdict("completed", summary)
    verdict.tasks = [
        TaskGroup(format_cpu_list(one.ids), len(one.ids), one.state, one.verdict.kind, one.verdict.summary)
        for one in ordered
    ]
    if failed := [task for group in groups if group.outcome == "failed" for task in group.ids]:
        throttle = next(filter(None, (part.number("ArrayTaskThrottle") for part in parts)), None)
        verdict.rerun = f"--array={format_cpu_list(failed)}" + (f"%{throttle}" if throttle else "")
        verdict.next_steps.append(f"To run the failed tasks again, submit the script with {verdict.rerun}.")
    if not runs:
        verdict.evidence.append("With no accounting, tasks that ended over some minutes ago (MinJobAge) are left out.")
    return lead.state, verdict
