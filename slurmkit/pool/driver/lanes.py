"""The calls that have not been sent yet, in one lane for each request, and how they are cut into batches."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from slurmkit.pool.driver import batching
from slurmkit.pool.driver.batch import Batch
from slurmkit.pool.driver.task import MOST_KINDS, Span, Task
from slurmkit.pool.request import Request

LOOKAHEAD = 64  # lanes, so that a size for every task does not make each assignment slow


@dataclass
class _Lane:
    order: list[int] = field(default_factory=list)  # a heap of the tasks that wait, and of some that no longer do
    waiting: int = 0  # calls


class Lanes:
    """`tasks` are the unfinished ones by number. No batch has more than `largest_batch`, unless it is a map's chunk."""

    def __init__(self, tasks: dict[int, Task], largest_batch: int | None) -> None:
        self._tasks, self._largest_batch = tasks, largest_batch
        self._lanes: OrderedDict[Request, _Lane] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}  # how many calls of a kind make a batch

    def __len__(self) -> int:
        return len(self._lanes)

    def add(self, task: Task, start: int, stop: int) -> None:
        if not (lane := self._lanes.get(task.request)):
            lane = self._lanes[task.request] = _Lane()
        heapq.heappush(task.waiting, (start, stop))
        heapq.heappush(lane.order, task.number)
        lane.waiting += stop - start

    def remove(self, task: Task) -> list[Span]:
        """Take out all of a task's calls that wait here."""
        spans, task.waiting = [Span(task, *each) for each in task.waiting], []
        if spans:
            self._count_off(task.request, sum(stop - start for _, start, stop in spans))
        return spans

    def _count_off(self, request: Request, calls: int) -> None:
        lane = self._lanes[request]
        lane.waiting -= calls
        if not lane.waiting:
            del self._lanes[request]

    def heads(self) -> list[Task]:
        """Return the earliest task of each of the first lanes, the earliest first."""
        heads = [task for lane in itertools.islice(self._lanes.values(), LOOKAHEAD) if (task := self._head(lane))]
        return sorted(heads, key=lambda task: task.number) if heads[1:] else heads

    def waiting_with(self, task: Task) -> int:
        """Count the calls in the task's lane."""
        return self._lanes[task.request].waiting

    def tasks_with(self, task: Task) -> list[Task]:
        return [each for number in set(self._lanes[task.request].order) if (each := self._tasks.get(number))]

    def set_batch_size(self, kinds: Iterable[Hashable], size: int) -> None:
        if len(self._sizes) > MOST_KINDS:
            self._sizes.clear()
        self._sizes.update(dict.fromkeys(kinds, size))

    def _head(self, lane: _Lane) -> Task | None:
        while lane.order:
            if (task := self._tasks.get(lane.order[0])) and task.waiting:
                return task
            heapq.heappop(lane.order)
        return None

    def cut(self, first: Task, workers: int, may_rerun: bool) -> Batch:
        """Take calls in their order from the lane that `first` heads, until the batch is full."""
        # If a node is lost, nobody knows which of a batch's calls have run, so without retries they would all fail.
        if first.chunksize or first.tag or not (may_rerun or first.map_length):
            span = _take(first, first.chunksize or 1)
            batch = Batch([span], span.stop - span.start)
        else:
            batch = self._fill(first, self._lanes[first.request], workers)
        self._count_off(first.request, batch.length)
        return batch

    def _fill(self, first: Task, lane: _Lane, workers: int) -> Batch:
        """Fill a batch up to its number, its time or its bytes."""
        most = batching.fair_share(first.map_length or lane.waiting, workers, self._sizes.get(first.kind, 1))
        most = min(most, self._largest_batch or most)
        batch, time_left, bytes_left = Batch([], 0), 1.000001, batching.BATCH_BYTES + first.size_bytes
        parts, task, spans, sizes = set(first.parts), first, batch.spans, self._sizes
        while task and not (task.chunksize or task.tag) and (not task.map_length) is (not first.map_length):
            size = sizes.get(task.kind, 1)
            bytes_left -= task.size_bytes
            if task.parts:
                bytes_left -= sum(part.size for part in task.parts if part not in parts)
                parts.update(task.parts)
            if batch.length >= most or time_left * size < 1 or bytes_left < 0:
                break
            count = 1 if task.length == 1 else min(most - batch.length, int(time_left * size))
            spans.append(span := _take(task, count))
            if not task.waiting:
                heapq.heappop(lane.order)
            count = span.stop - span.start
            batch.length += count
            time_left -= count / size
            task = self._head(lane)  # type: ignore[assignment]
        return batch


def _take(task: Task, most: int) -> Span:
    """Take at most so many calls from the head of a task."""
    start, stop = heapq.heappop(task.waiting)
    if start + most < stop:
        heapq.heappush(task.waiting, (start + most, stop))
        stop = start + most
    return Span(task, start, stop)
