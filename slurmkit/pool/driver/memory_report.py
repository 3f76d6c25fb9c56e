"""What the user is told of the tasks' memory: errors, a warning, and what to ask for next time."""

from __future__ import annotations

import math

from slurmkit.notation.sizes import MIB, format_bytes, format_slurm_memory
from slurmkit.pool.driver.batch import OutOfMemory
from slurmkit.pool.driver.peaks import MemoryLearner
from slurmkit.pool.errors import WorkerLostError
from slurmkit.pool.groups import WorkerGroup


def _rounded(size: float) -> str:
    return format_bytes(math.ceil(size / MIB) * MIB)


def ran_out(seen_bytes: int) -> str:
    return "ran out of memory" + (f" after it was seen to use {_rounded(seen_bytes)}" if seen_bytes else "")


def out_of_memory_error(action: OutOfMemory) -> WorkerLostError:
    group, room_bytes = action.group, action.group.room.room_bytes
    has = f", which has {_rounded(room_bytes)} for tasks" if room_bytes < math.inf else ""
    if not action.may_rerun:
        fix = "With retries=0 it is not run again with more room, so allow retries or give options(memory=...)"
    elif group.room.others_bytes > room_bytes / 2:
        fix = (
            f"The driver and the job's other processes held {_rounded(group.room.others_bytes)}, with any results that "
            "had not been taken. Ask Slurm for more with --mem, or have tasks write large results to files"
        )
    else:
        fix = "It had all of that to itself, so ask Slurm for more with --mem, or make the task smaller"
    return WorkerLostError(f"the task {ran_out(action.seen_bytes)}, on {group.label}{has}. {fix}")


def peaks_by_function(learner: MemoryLearner) -> dict[str, int]:
    found: dict[str, int] = {}
    for (kind, _), peaks in sorted(learner.peaks.copy().items(), key=lambda item: -item[1].largest_bytes):
        found.setdefault(kind.name, peaks.largest_bytes)
    return found


def suggested_memory(learner: MemoryLearner, group: WorkerGroup) -> str | None:
    """Return the --mem for a group like this one: its largest call, beside a usual one in each other worker."""
    from slurmkit.model.advice import mib_for  # which is slow to import

    needs = []
    for (_, size), peaks in learner.peaks.copy().items():
        at_once = min(group.workers, max(group.room.node.cpus // size.cpus, 1)) if size else group.workers
        needs.append(peaks.largest_bytes + peaks.mean_bytes * (min(at_once, max(peaks.calls, 1)) - 1))
    return format_slurm_memory(mib_for(max(needs) + group.room.others_bytes)) if needs else None


def shortage_warning(learner: MemoryLearner, group: WorkerGroup) -> str:
    return (
        f"on {group.label}, memory keeps {len(group.free)} of {group.workers} workers idle, as there are only "
        f"{_rounded(group.room.room_bytes)} for tasks. "
        f"To use them all, ask Slurm for --mem={suggested_memory(learner, group)}"
    )
