"""Which calls go to which worker, and what becomes of them. Each method is an event, and returns what is to be done.

Nothing here reads a clock, sends a message or touches a user's object.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, Union

from slurmkit.pool.causes import Cause, Kind
from slurmkit.pool.driver import batching
from slurmkit.pool.driver.task import Span, Task
from slurmkit.pool.groups import WorkerGroup

MOST_KINDS = 1024


def count_calls(spans: list[Span]) -> int:
    return sum([stop - start for _, start, stop in spans])


def split(spans: list[Span], count: int) -> tuple[list[Span], list[Span]]:
    """The first `count` calls, and the rest."""
    for index, (task, start, stop) in enumerate(spans):
        if count <= 0:
            return spans[:index], spans[index:]
        if count < stop - start:
            middle = start + count
            return [*spans[:index], Span(task, start, middle)], [Span(task, middle, stop), *spans[index + 1 :]]
        count -= stop - start
    return spans, []


@dataclass(eq=False)
class Batch:
    spans: list[Span]  # the calls that have no outcome yet
    length: int  # of those
    attempts: int = 0  # that it has been charged for; a batch with any has one call
    is_suspect: bool = False  # it was on a group that was lost
    answered: int = 0  # the calls that came before `spans`
    result_bytes: int = 0

    def of(self, spans: list[Span]) -> Batch:
        """A new batch with this one's history."""
        return Batch(spans, count_calls(spans), self.attempts, self.is_suspect)


class AssignedBatch(NamedTuple):
    group: WorkerGroup
    worker: int
    batch: Batch


class Finished(NamedTuple):
    """These calls end with the outcomes that the event brought."""

    spans: list[Span]


class Lost(NamedTuple):
    """This call has no retry left."""

    spans: list[Span]
    attempts: int
    cause: Cause


class Cancelled(NamedTuple):
    spans: list[Span]


class Returned(NamedTuple):
    """These calls wait again."""

    spans: list[Span]
    may_have_run: bool


Action = Union[Finished, Lost, Cancelled, Returned]


class TaskQueue:
    """`waiting` and `unfinished` count calls. No batch has more than `largest_batch`, unless it is a map's chunk."""

    def __init__(self, retries: int, largest_batch: int | None = None) -> None:
        self._retries, self._largest_batch = retries, largest_batch
        self.groups: list[WorkerGroup] = []
        self.tasks: dict[int, Task] = {}  # that are unfinished, by number
        self.workers = self.waiting = self.unfinished = self.retries_made = 0
        self._with_free_workers: dict[WorkerGroup, None] = {}
        self._order: list[int] = []  # a heap of the tasks that wait, and of some that no longer do
        self._sizes: dict[Hashable, int] = {}  # how many calls of a kind make a batch
        self._again: deque[Batch] = deque()  # after a fault, calls wait in batches that are cut already
        self._assignments = 0

    def add(self, task: Task) -> None:
        task.unfinished, self.tasks[task.number] = task.length, task
        task.waiting.append((0, task.length))
        heapq.heappush(self._order, task.number)
        self.waiting += task.length
        self.unfinished += task.length

    def cancel(self, task: Task) -> list[Action]:
        """Cancel a task. Its calls that are running may finish."""
        task.is_cancelled, spans, task.waiting = True, [Span(task, *each) for each in task.waiting], []
        for batch in [batch for batch in self._again if any(span.task is task for span in batch.spans)]:
            spans += [span for span in batch.spans if span.task is task]
            batch.spans = [span for span in batch.spans if span.task is not task]
            if not (length := count_calls(batch.spans)):
                self._again.remove(batch)
            batch.length = length
        self.waiting -= count_calls(spans)
        return [self._end(Cancelled(spans))] if spans else []

    def join(self, group: WorkerGroup) -> None:
        self.groups.append(group)
        self.workers += group.workers
        self._with_free_workers[group] = None

    def leave(self, group: WorkerGroup, cause: Cause) -> list[Action]:
        """Drop a group that has gone.

        Any call on it may have brought it down, and how far each batch had got is not known.
        """
        self.groups.remove(group)
        self.workers -= group.workers
        self._with_free_workers.pop(group, None)
        actions = []
        while group.running:
            _, batch = group.running.popitem()
            actions += self._after_loss(replace(batch, is_suspect=True), cause)
        return actions

    def next_task(self) -> Task | None:
        """The task whose calls are the next to be sent."""
        return self._again[0].spans[0].task if self._again else self._head()

    def assign(self) -> AssignedBatch | None:
        """The next batch to send, if a worker is free for it."""
        groups = [group for group in self._with_free_workers if group.takes_tasks] if self.waiting else []
        if not groups:
            return None
        if not (found := self._take_again(groups)):
            if not (batch := self._cut()):
                return None
            found = batch, groups
        batch, groups = found
        # The least loaded, so that groups fill evenly; then the last used, so that spare jobs stay idle and go.
        group = min(groups, key=lambda group: (group.rank, len(group.running) / group.workers, -group.last_used))
        worker = group.free.pop()
        if not group.free:
            del self._with_free_workers[group]
        self._assignments += 1
        group.running[worker], group.last_used = batch, self._assignments
        self.waiting -= batch.length
        return AssignedBatch(group, worker, batch)

    def on_unsendable(self, group: WorkerGroup, worker: int, tasks: Collection[Task]) -> list[Action]:
        """Finish the calls of these tasks in a batch that has not been sent yet."""
        batch = group.running[worker]
        ended = [span for span in batch.spans if span.task in tasks]
        batch.spans = [span for span in batch.spans if span.task not in tasks]
        batch.length = count_calls(batch.spans)
        if not batch.spans:
            self._free(group, worker)
        return [self._end(Finished(ended))]

    def on_results(self, group: WorkerGroup, worker: int, length: int, kept: int, final: bool) -> list[Action]:
        """The next `length` calls have ended. Those beyond the first `kept` of the whole batch were handed back."""
        batch = group.running[worker]
        kept -= batch.answered
        spans, handed_back = (batch.spans, []) if kept == batch.length else split(batch.spans, kept)
        ended, batch.spans = (spans, []) if length == kept else split(spans, length)
        batch.length, batch.answered = kept - length, batch.answered + length
        if final:
            self._free(group, worker)
        actions = self._put_back(batch, handed_back, may_have_run=False)
        return [*actions, self._end(Finished(ended))] if length else actions

    def on_timed(self, batch: Batch, size: int) -> None:
        """Learn that calls like the ones that this batch still has should travel `size` at a time."""
        if len(self._sizes) > MOST_KINDS:
            self._sizes.clear()
        self._sizes.update(dict.fromkeys({span.task.kind for span in batch.spans}, size))

    def on_death(self, group: WorkerGroup, worker: int, position: int, cause: Cause) -> list[Action]:
        """Handle a worker's death.

        `position` is that of the call that was running, in the whole batch. It is negative if none was.
        """
        batch = self._free(group, worker)
        if not 0 <= position - batch.answered < batch.length:
            return self._after_loss(batch, cause)
        actions, guilty = self._put_back_neighbours(batch, position - batch.answered)
        return [*actions, *self._after_loss(batch.of(guilty), cause)]

    def on_timeout(self, group: WorkerGroup, worker: int, position: int) -> list[Action]:
        """The call at `position` of the whole batch is `Finished`, and its process is gone."""
        batch = self._free(group, worker)
        if not 0 <= position - batch.answered < batch.length:  # it ended at the last moment
            return self._put_back(batch, batch.spans, may_have_run=True)
        actions, late = self._put_back_neighbours(batch, position - batch.answered)
        return [*actions, self._end(Finished(late))]

    def on_failed_start(self, group: WorkerGroup, worker: int) -> list[Action]:
        batch = group.running.pop(worker)
        group.resting.append(worker)
        return self._put_back(batch, batch.spans, may_have_run=False)

    def wake(self, group: WorkerGroup) -> None:
        """Give the workers that could not start another try, after the others."""
        group.free[:0], group.resting = group.resting, []
        if group.free:
            self._with_free_workers[group] = None

    def _free(self, group: WorkerGroup, worker: int) -> Batch:
        group.free.append(worker)
        self._with_free_workers[group] = None
        batch: Batch = group.running.pop(worker)
        return batch

    def _end(self, action: Finished | Lost | Cancelled) -> Action:
        for task, start, stop in action.spans:
            self.unfinished -= stop - start
            task.unfinished -= stop - start
            if not task.unfinished:
                del self.tasks[task.number]
        return action

    def _is_last_try(self, batch: Batch) -> bool:
        return batch.is_suspect and batch.attempts == self._retries > 0

    def _take_again(self, groups: list[WorkerGroup]) -> tuple[Batch, list[WorkerGroup]] | None:
        """A suspect's last try shares its group with no other suspect, so that it cannot fail for their fault."""
        if not self._again:
            return None
        suspects = {group: [batch for batch in group.running.values() if batch.is_suspect] for group in groups}
        clear = [group for group in groups if not suspects[group]]
        shared = [group for group in groups if not any(map(self._is_last_try, suspects[group]))]
        for index, batch in enumerate(self._again):
            allowed = clear if self._is_last_try(batch) else shared if batch.is_suspect else groups
            if allowed:
                del self._again[index]
                return batch, allowed
        return None

    def _head(self) -> Task | None:
        """The earliest task that has calls waiting."""
        while self._order:
            if (task := self.tasks.get(self._order[0])) and task.waiting:
                return task
            heapq.heappop(self._order)
        return None

    def _take(self, task: Task, most: int) -> Span:
        """Take at most so many calls from the head of a task."""
        start, stop = heapq.heappop(task.waiting)
        if start + most < stop:
            heapq.heappush(task.waiting, (start + most, stop))
            stop = start + most
        elif not task.waiting:
            heapq.heappop(self._order)
        return Span(task, start, stop)

    def _cut(self) -> Batch | None:
        """Take calls in their order, until the batch is full by its number, its time or its bytes."""
        if not (first := self._head()):
            return None
        # If a node is lost, nobody knows which of a batch's calls have run, so without retries they would all fail.
        if first.chunksize or first.tag or not (self._retries or first.map_length):
            span = self._take(first, first.chunksize or 1)
            return Batch([span], span.stop - span.start)
        most = batching.fair_share(first.map_length or self.waiting, self.workers, self._sizes.get(first.kind, 1))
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
            spans.append(span := self._take(task, count))
            count = span.stop - span.start
            batch.length += count
            time_left -= count / size
            task = self._head()  # type: ignore[assignment]
        return batch

    def _put_back(self, batch: Batch, spans: list[Span], may_have_run: bool) -> list[Action]:
        if batch.attempts or batch.is_suspect:
            return self._narrow_down(batch.of(spans), may_have_run)
        actions, spans = self._drop_cancelled(spans)
        for task, start, stop in spans:
            heapq.heappush(task.waiting, (start, stop))
            heapq.heappush(self._order, task.number)
            self.waiting += stop - start
        return [*actions, Returned(spans, may_have_run)] if spans else actions

    def _drop_cancelled(self, spans: list[Span]) -> tuple[list[Action], list[Span]]:
        if not (cancelled := [span for span in spans if span.task.is_cancelled]):
            return [], spans
        return [self._end(Cancelled(cancelled))], [span for span in spans if not span.task.is_cancelled]

    def _put_back_neighbours(self, batch: Batch, at: int) -> tuple[list[Action], list[Span]]:
        """Queue the batch's other calls again, and return the call at that position too."""
        before, rest = split(batch.spans, at)
        one, after = split(rest, 1)
        return [*self._put_back(batch, after, False), *self._put_back(batch, before, True)], one

    def _narrow_down(self, batch: Batch, may_have_run: bool) -> list[Action]:
        """Have a batch's calls wait again in much smaller batches, ahead of all others."""
        actions, spans = self._drop_cancelled(batch.spans)
        size, rest, parts = batching.narrowed_size(count_calls(spans)), spans, []
        while rest:
            part, rest = split(rest, size)
            parts.append(batch.of(part))
        self._again.extendleft(reversed(parts))
        self.waiting += count_calls(spans)
        return [*actions, Returned(spans, may_have_run)] if spans else actions

    def _after_loss(self, batch: Batch, cause: Cause) -> list[Action]:
        """Retry or fail the calls of a lost batch. Only a call that had its worker to itself is charged."""
        if batch.length == 1:
            batch = replace(batch, attempts=batch.attempts + 1)
            if batch.attempts > self._retries or cause.kind is Kind.TOO_LONG:
                return [self._end(Lost(batch.spans, batch.attempts, cause))]
            self.retries_made += 1
        return self._narrow_down(batch, may_have_run=True)
