"""What the pool has learned of each function's memory, and what it therefore keeps for the next call."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from slurmkit.pool.driver.batch import Batch
from slurmkit.pool.driver.task import MOST_KINDS, Task, TaskKind
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.request import Size
from slurmkit.pool.room import NEARLY_ALL, NO_NEED, Need

LATEST = 32  # calls of a function that count
SPARE = 1.1  # times a peak
ROOMY = 1.25  # times a peak: a job of this size is enough
FEWEST_FOR_LARGER_JOBS = 3  # calls that needed one, before the function's other calls start in one


@dataclass
class Peaks:
    """The peaks of one function's calls, each of a worker's process and its programs, in bytes."""

    calls: int = 0
    largest_bytes: int = 0
    mean_bytes: int = 0  # of the latest
    doublings: int = 0  # of a worker job's memory, that most of the latest needed
    enough_bytes: float = math.inf  # calls have shared a node with so little for each
    latest: dict[Hashable, tuple[int, int]] = field(default_factory=dict)  # by call: its bytes and its doublings

    def add(self, batch: Batch, seen_bytes: int, needed_bytes: int, doublings: int) -> None:
        """Add a batch. If it ran out and is added again, only its last attempt counts."""
        self.latest[batch.spans[0].task.number, batch.spans[0].start] = needed_bytes, doublings
        if len(self.latest) > LATEST:
            del self.latest[next(iter(self.latest))]
        self.largest_bytes = max(self.largest_bytes, seen_bytes)
        self.mean_bytes = sum([size for size, _ in self.latest.values()]) // len(self.latest)
        if doublings or self.doublings:
            counts = sorted([count for _, count in self.latest.values()] + [0] * (FEWEST_FOR_LARGER_JOBS - 1))
            self.doublings = counts[(len(counts) - 1) // 2]


class MemoryLearner:
    """Calls are packed by their mean peak, since the largest would leave most CPUs idle.

    One that may not run twice is packed by the largest.
    """

    def __init__(self) -> None:
        self.peaks: dict[tuple[TaskKind, Size | None], Peaks] = {}
        self.has_run_out = False

    def _of(self, task: Task) -> Peaks:
        if (key := (task.kind, task.request.size)) not in self.peaks:
            if len(self.peaks) >= MOST_KINDS:
                del self.peaks[min(self.peaks, key=lambda each: self.peaks[each].largest_bytes)]
            self.peaks[key] = Peaks()
        return self.peaks[key]

    def need_of(self, task: Task, may_rerun: bool) -> Need:
        size = task.request.size
        if not (peaks := self.peaks.get((task.kind, size))):
            return Need(size) if size else NO_NEED
        if not may_rerun:
            return Need(size, peaks.largest_bytes, peaks.doublings)
        # Brief peaks seldom meet, so calls that have fitted together are not held back.
        most = math.inf if self.has_run_out else peaks.enough_bytes
        return Need(size, int(min(peaks.mean_bytes, most)), peaks.doublings)

    def on_peak(self, batch: Batch, group: WorkerGroup, peak_bytes: int) -> None:
        """Learn from a batch that is ending, unless it has several functions."""
        if not batch.spans or len({span.task.kind for span in batch.spans}) > 1:
            return
        task, room = batch.spans[0].task, group.room
        peaks = self._of(task)
        peaks.calls += batch.answered + batch.length
        # If even a usual call has run out, the mean packs them too tightly.
        was_crowded = batch.grown is not NO_NEED and peak_bytes <= ROOMY * peaks.mean_bytes and not room.job_for
        needed = 2 * peak_bytes if was_crowded else peak_bytes
        peaks.add(batch, peak_bytes, needed, _doublings_needed(peak_bytes, room.room_bytes, batch.need.doublings))
        if not self.has_run_out and peaks.mean_bytes * group.workers > room.room_bytes:
            alike = sum(bool(each.spans) and each.spans[0].task.kind == task.kind for each in group.running.values())
            peaks.enough_bytes = min(peaks.enough_bytes, room.room_bytes / alike / SPARE if alike > 1 else math.inf)

    def after_running_out(self, batch: Batch, group: WorkerGroup, groups: list[WorkerGroup]) -> Need | None:
        """Return what the batch needs for its next attempt, or None if there is no more to give.

        It was stopped as it grew, so only the function's other calls can tell its need.
        """
        self.has_run_out = True
        need, room, peaks = batch.need, group.room, self._of(batch.spans[0].task)
        known, had = int(peaks.largest_bytes * SPARE), max(batch.seen_bytes, need.expected_bytes, 1)
        grown = need._replace(expected_bytes=known if known > had * SPARE**2 else 2 * had)
        peaks.add(batch, batch.seen_bytes, grown.expected_bytes, need.doublings + bool(room.job_for))
        was_alone = batch.alone_at == group.last_used
        if room.job_for:
            return grown._replace(doublings=need.doublings + 1)
        if not was_alone:
            return grown
        if had < NEARLY_ALL * room.room_bytes < math.inf:  # idle workers may have held the rest
            return need._replace(expected_bytes=int(room.room_bytes))
        grown = grown._replace(too_few_bytes=room.node.memory_bytes or 1)
        return grown if any(each.room.could_hold(grown) for each in groups) else None

    def forget_doublings(self) -> None:
        for peaks in self.peaks.values():
            peaks.doublings, peaks.latest = 0, {call: (size, 0) for call, (size, _) in peaks.latest.items()}


def _doublings_needed(peak_bytes: int, room_bytes: float, doublings: int) -> int:
    """Return the fewest doublings that would have done for a call that ended in a job with so many."""
    while doublings and peak_bytes * ROOMY <= room_bytes / 2:
        doublings, room_bytes = doublings - 1, room_bytes / 2
    return doublings
