"""The verdict on a whole array: its tasks, grouped by their own verdicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from slurmkit.diagnose import words
from slurmkit.diagnose.verdict import TaskGroup, Verdict
from slurmkit.notation.cpulist import format_cpu_list

# In the order in which they give the array its verdict.
OUTCOMES = {"pending": "waiting", "failed": "failed", "running": "running", "completed": "completed"}


@dataclass
class Tasks:
    """Some tasks of an array that have one outcome."""

    outcome: str
    state: str
    verdict: Verdict
    ids: list[int] = field(default_factory=list)


def _count_in_words(outcome: str, count: int) -> str:
    verb = "" if outcome in ("failed", "completed") else "is " if count == 1 else "are "
    return f"{count:,} {verb}{OUTCOMES[outcome]}"


def judge_array(array: str, groups: Sequence[Tasks], throttle: int | None) -> tuple[str, Verdict]:
    """The state and verdict are those of the group that matters most."""
    ordered = sorted(groups, key=lambda one: (list(OUTCOMES).index(one.outcome), -len(one.ids), min(one.ids)))
    lead = next((group for group in groups if group.outcome == "pending"), ordered[0])
    counts: Counter[str] = Counter()
    for group in ordered:
        counts[group.outcome] += len(group.ids)
    parts = words.listed([_count_in_words(outcome, count) for outcome, count in counts.items()])
    summary = f"Of {words.counted(sum(counts.values()), 'task')} in array {array}, {parts}."
    verdict = replace(lead.verdict, summary=f"{summary} {lead.verdict.summary}", next_steps=[*lead.verdict.next_steps])
    if lead.verdict.kind == "completed" and not lead.verdict.next_steps:
        verdict = Verdict("completed", summary)
    verdict.tasks = [
        TaskGroup(format_cpu_list(one.ids), len(one.ids), one.state, one.verdict.kind, one.verdict.summary)
        for one in ordered
    ]
    if failed := [task for group in groups if group.outcome == "failed" for task in group.ids]:
        verdict.rerun = f"--array={format_cpu_list(failed)}" + (f"%{throttle}" if throttle else "")
        verdict.next_steps.append(f"To run the failed tasks again, submit the script with {verdict.rerun}.")
    return lead.state, verdict
