"""How many workers to ask for, and how long to keep them."""

from __future__ import annotations

import heapq
import math
import statistics
from collections.abc import Mapping, Sequence

LINGER_RANGE_SECONDS = (1.0, 60.0)


def default_linger(arrival_seconds: Sequence[float]) -> float:
    """Return how long to keep an idle worker.

    Keeping a worker for as long as replacing it would take costs at most twice the better choice.
    """
    shortest, longest = LINGER_RANGE_SECONDS
    return min(max(statistics.median(arrival_seconds or [0]), shortest), longest)


def shortfall(waiting_tasks: int, free: int, connected: int, coming: int, max_workers: int, per_job: int = 1) -> int:
    """The worker jobs to submit; if negative, how many of those that are `coming` have no task to come to."""
    return max(min(math.ceil((waiting_tasks - free) / per_job), max_workers // per_job - connected), 0) - coming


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
