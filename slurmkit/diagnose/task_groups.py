"""The verdict on a whole array: its tasks, grouped by their own verdicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from slurmkit.diagnose import words
from slurmkit.diagnose.ended.background import BACKGROUND, BASIS_OF_COMPLETED
from slurmkit.diagnose.verdict import TaskGroup, Verdict
from slurmkit.model.failures import COMMAND_FAILED
from slurmkit.model.job import ON_NODES, WAITING
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.notation.cpulist import format_cpu_list

OUTCOMES = ("waiting", "failed", "running", "completed")  # in the order in which they give the array its verdict
_IN_DOUBT = "may have failed"


@dataclass
class Tasks:
    """Some tasks of an array that have one verdict."""

    ids: list[int]
    state: str
    verdict: Verdict
    detail: Hashable
    """What tells apart the tasks of one state and kind: their reason, or their exit code."""

    @property
    def outcome(self) -> str:
        if self.state in WAITING | {"REQUEUED"}:
            return "waiting"
        if self.state in ON_NODES:
            return "running"
        is_sound = self.verdict.kind == "completed" and {COMMAND_FAILED, BACKGROUND}.isdisjoint(self.verdict.causes)
        return "completed" if is_sound else "failed"

    @property
    def is_in_doubt(self) -> bool:
        """Whether they count as failed although their scripts exited with 0."""
        return self.verdict.kind == "completed" and self.outcome == "failed"


def _merged(tasks: Sequence[Tasks]) -> list[Tasks]:
    """Merge the tasks that are alike into groups, each with the verdict of its first task."""
    groups: dict[Hashable, Tasks] = {}
    for one in sorted((one for one in tasks if one.ids), key=lambda one: one.ids[0]):
        kind = one.verdict.kind
        detail = one.detail if one.outcome == "waiting" or kind in ("exit_code", "signal") else None
        if (key := (kind, one.state, detail, one.verdict.has_doubt, *one.verdict.causes)) not in groups:
            groups[key] = replace(one, ids=[])
        groups[key].ids += one.ids
    return sorted(
        groups.values(),
        key=lambda one: (
            OUTCOMES.index(one.outcome),
            one.outcome == "completed" and not one.verdict.causes,
            not one.verdict.has_doubt and one.outcome == "completed",
            -len(one.ids),
        ),
    )


def _count_in_words(outcome: str, count: int) -> str:
    if outcome in ("failed", _IN_DOUBT, "completed"):
        return f"{count:,} {outcome}"
    return f"{count:,} {'is' if count == 1 else 'are'} {outcome}"


def _keep_size(ids: Sequence[int]) -> NextStep:
    values = {"COUNT": len(ids), "MIN": ids[0], "MAX": ids[-1]}
    if len(gaps := {later - earlier for earlier, later in zip(ids, ids[1:])}) == 1:
        values["STEP"] = gaps.pop()
    return Next.KEEP_ARRAY_SIZE(values=" ".join(f"SLURM_ARRAY_TASK_{name}={value}" for name, value in values.items()))


def _unread(tasks: Sequence[Tasks]) -> list[str]:
    """Say for how many of the tasks that count as completed a failure may have gone unseen."""
    some = [one for one in tasks if one.ids and one.outcome == "completed" and one.verdict.unread]
    if not some:
        return []
    count, first = sum(len(one.ids) for one in some), max(some, key=lambda one: len(one.verdict.unread))
    which = f"{words.counted(count, 'task')} that completed, such as task {first.ids[0]}"
    return [" ".join([f"Not all could be checked of {which}.", *first.verdict.unread])]


def judge_tasks(array: str, tasks: Sequence[Tasks], throttle: int | None = None) -> tuple[str, Verdict]:
    """The state and verdict are those of the first waiting tasks, or else of the group that matters most."""
    groups = _merged(tasks)
    lead = next((one for one in tasks if one.ids and one.outcome == "waiting"), groups[0])
    counts: Counter[str] = Counter()
    for group in groups:
        counts[_IN_DOUBT if group.is_in_doubt else group.outcome] += len(group.ids)
    in_words = words.listed([_count_in_words(outcome, count) for outcome, count in counts.items()])
    summary = f"Of {words.counted(sum(counts.values()), 'task')} in array {array}, {in_words}."
    verdict = replace(lead.verdict, summary=f"{summary} {lead.verdict.summary}", next_steps=[*lead.verdict.next_steps])
    if lead.verdict.kind == "completed" and not (lead.verdict.causes or lead.verdict.has_doubt):
        verdict = Verdict("completed", summary)
    verdict.evidence = [*verdict.evidence, *_unread(tasks)]
    if BASIS_OF_COMPLETED not in verdict.evidence and any(BASIS_OF_COMPLETED in one.verdict.evidence for one in groups):
        verdict.evidence.append(BASIS_OF_COMPLETED)
    verdict.tasks = [
        TaskGroup(
            format_cpu_list(one.ids), len(one.ids), one.state, one.verdict.kind, one.verdict.summary, one.verdict.causes
        )
        for one in groups
    ]
    if failed := [task for group in groups if group.outcome == "failed" for task in group.ids]:
        verdict.rerun = f"--array={format_cpu_list(failed)}" + (f"%{throttle}" if throttle else "")
        verdict.next_steps.append(Next.RERUN(options=verdict.rerun))
        if in_doubt := [task for group in groups if group.is_in_doubt for task in group.ids]:
            noun = "task" if len(in_doubt) == 1 else "tasks"
            verdict.next_steps.append(Next.CHECK_TASKS_FIRST(tasks=f"{noun} {format_cpu_list(in_doubt)}"))
        verdict.next_steps.append(_keep_size(sorted(task for group in groups for task in group.ids)))
    return lead.state, verdict
