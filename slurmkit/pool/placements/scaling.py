"""How many workers to ask for, and how long to keep them."""

from __future__ import annotations

import heapq
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

LINGER_RANGE_SECONDS = (1.0, 60.0)
TAIL_SHARE = 0.1  # of the time that a new worker takes to arrive


class Linger:
    """Decides for how long an idle worker is kept, unless the user has `given` that. Times are passed in.

    While no task runs, the program is between two stages, and a worker is kept for as long as replacing it would take.
    That costs at most twice the better choice. While the last tasks of a stage run, more work seldom comes before they
    end, so a worker goes much sooner. Each time that this proves wrong, later workers are kept for longer.
    """

    def __init__(self, given: float | None) -> None:
        self._given = given
        self.arrival_seconds: deque[float] = deque(maxlen=20)
        self._busy_until = -math.inf
        self._is_busy = False
        self._released: deque[float] = deque(maxlen=100)  # since when each had been idle
        self._tail_seconds = 0.0

    @property
    def _replacing_seconds(self) -> float:
        shortest, longest = LINGER_RANGE_SECONDS
        return min(max(statistics.median(self.arrival_seconds or [0]), shortest), longest)

    @property
    def seconds(self) -> float:
        if self._given is not None:
            return self._given
        most = self._replacing_seconds
        in_a_tail = max(TAIL_SHARE * most, self._tail_seconds)
        return min(in_a_tail, most) if self._is_busy else most

    def note_arrival(self, seconds: float) -> None:
        """Note how long a job took from its submission until it connected."""
        self.arrival_seconds.append(seconds)

    def note_release(self, idle_since: float) -> None:
        self._released.append(idle_since)

    def note_load(self, now: float, is_busy: bool, is_short: bool) -> None:
        """Note whether any task runs, and whether any lacks a worker. Call it at each tick."""
        if is_short and self._released:
            missed = [since for since in self._released if now - since < self._replacing_seconds]
            self._tail_seconds = max([self._tail_seconds, *(2 * (self._busy_until - since) for since in missed)])
            self._released.clear()
        self._is_busy = is_busy
        if is_busy:
            self._busy_until = now


def workers_per_node(cpus: Mapping[str, int], threads: int, max_workers: int | None) -> dict[str, int]:
    """Give each node its workers: as many as fit each node's CPUs; or `max_workers`, in proportion to those.

    Nodes with none are left out.
    """
    fit = {node: count // threads for node, count in cpus.items() if count >= threads}
    if not max_workers or max_workers >= sum(fit.values()):
        return fit
    shares = ((-count / (2 * index + 1), node) for node, count in fit.items() for index in range(count))
    chosen = [node for _, node in heapq.nsmallest(max_workers, shares)]
    return {node: chosen.count(node) for node in fit if node in chosen}


def first_free_index(taken: Sequence[tuple[int, int]], count: int) -> int:
    """The lowest start of `count` indexes in a row. `taken` has the starts and counts that are in use."""
    index = 0
    for start, length in sorted(taken):
        if start - index >= count:
            break
        index = start + length
    return index
