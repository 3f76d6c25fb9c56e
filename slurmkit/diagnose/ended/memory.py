"""A job that ran out of memory: which step, and how much it used against how much it had."""

from __future__ import annotations

import math
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.diagnose.ended.ending import WENT_ON, Ending
from slurmkit.diagnose.ended.exit_codes import OUT_OF_MEMORY
from slurmkit.diagnose.verdict import Verdict
from slurmkit.model.advice import mib_after_kill
from slurmkit.notation.sizes import MIB, format_bytes, format_slurm_memory
from slurmkit.notation.tres import mib_per_node


class MemoryKill(NamedTuple):
    step: str | None  # a number, batch or extern
    used_bytes: int | None = None
    limit_bytes: int | None = None


def find_memory_kill(ending: Ending) -> MemoryKill | None:
    """The first that any source shows."""
    for line in ending.lines("over_memory", "oom_kill"):
        used, limit = (int(line.details[name]) if name in line.details else None for name in ("used", "limit"))
        return MemoryKill(line.details.get("step", "").partition(".")[2] or None, used, limit)
    # The job's cgroup counts a kill for the extern and batch steps too, so a numbered step says more.
    killed = sorted(step.step for step in ending.steps if step.state == "OUT_OF_MEMORY")
    if killed or ending.state == "OUT_OF_MEMORY" or OUT_OF_MEMORY in (ending.exit_code, ending.steps_exit_code):
        return MemoryKill(killed[0] if killed else None)
    return None


def _more_memory(ending: Ending, kill: MemoryKill, limit_bytes: int | None) -> str:
    if not limit_bytes:
        return "Submit it again with more memory (--mem)."
    mib = mib_after_kill(limit_bytes, kill.used_bytes or 0)
    option = f"--mem={format_slurm_memory(mib)}"
    if ending.mib_per_node and limit_bytes < ending.mib_per_node * MIB and (kill.step or "").isdigit():
        return (
            f"The job had {words.amount(ending.mib_per_node, 'mem')}, so give that srun more of it, such as {option}."
        )
    if ending.mib_per_cpu:
        option += f" or --mem-per-cpu={format_slurm_memory(math.ceil(ending.mib_per_cpu * mib * MIB / limit_bytes))}"
    return f"Submit it again with more memory, such as {option}."


def judge_memory(ending: Ending, kill: MemoryKill) -> Verdict:
    record = next((step for step in ending.steps if step.step == kill.step), None)
    mib = mib_per_node(record.tres) if record else None
    limit_bytes = kill.limit_bytes or (mib or ending.mib_per_node or 0) * MIB or None
    has_unknown_share = not (kill.limit_bytes or mib) and (kill.step or "").isdigit()
    summary = f"Job {ending.name} ran out of memory"
    if kill.step == "batch":
        summary += " in its batch script"
    elif kill.step:
        summary += f" in step {ending.name}.{kill.step}" + (f" ({record.name})" if record else "")
    granted = f"{format_bytes(limit_bytes or 0)} that it was granted" + (" on a node" if len(ending.nodes) > 1 else "")
    if limit_bytes and kill.used_bytes:
        summary += f": it used {format_bytes(kill.used_bytes)}, against the {granted}"
    elif limit_bytes and has_unknown_share:
        summary += f". The whole job had {format_bytes(limit_bytes)}" + (" on a node" if len(ending.nodes) > 1 else "")
    elif limit_bytes:
        summary += f": it used up the {granted}"
    summary += "."
    if ending.state == "COMPLETED":
        summary += f" {WENT_ON}"
    verdict = Verdict("out_of_memory", summary, next_steps=[_more_memory(ending, kill, limit_bytes)])
    if has_unknown_share:
        verdict.next_steps.append("If that srun has a --mem of its own, raise that too.")
    if record and record.peak_task_bytes and not kill.used_bytes:
        peak = format_bytes(record.peak_task_bytes)
        verdict.evidence.append(f"Accounting saw {peak} in its largest task. It samples, so it can miss the peak.")
    return verdict
