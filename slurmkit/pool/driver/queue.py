"""Which calls go to which worker, and what becomes of them. Each method is an event, and returns what is to be done.

Nothing here reads a clock, sends a message or touches a user's object.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import replace

from slurmkit.pool.causes import Cause, Kind
from slurmkit.pool.driver import batching
from slurmkit.pool.driver.batch import (
    Action,
    AssignedBatch,
    Batch,
    Cancelled,
    Finished,
    Lost,
    OutOfMemory,
    Paused,
    Returned,
    count_calls,
    each_call,
    split,
)
from slurmkit.pool.driver.lanes import LOOKAHEAD, Lanes
from slurmkit.pool.driver.peaks import MemoryLearner
from slurmkit.pool.driver.task import Span, Task
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.room import NO_NEED, Need
from slurmkit.pool.wire.messages import INITIALIZING, MemoryUsage

_NOTHING_RAISED: Mapping[int, Collection[str]] = {}


class TaskQueue:
    """`waiting` and `unfinished` count calls. No batch has more than `largest_batch`, unless it is a map's chunk."""

    def __init__(self, retries: int, largest_batch: int | None = None) -> None:
        self._retries = retries
        self.groups: list[WorkerGroup] = []
        self.tasks: dict[int, Task] = {}  # that are unfinished, by number
        self.workers = self.waiting = self.unfinished = self.retries_made = 0
        self.memory = MemoryLearner()
        self._with_free_workers: dict[WorkerGroup, None] = {}
        self._lanes = Lanes(self.tasks, largest_batch)
        self._again: deque[Batch] = deque()  # after a fault, calls wait in batches that are cut already
        self._assignments = 0
        self._blocked: Batch | Task | None = None  # the earliest that did not fit
        self._blocked_at = 0  # by `_assignments`

    def retries_of(self, task: Task) -> int:
        return self._retries if task.request.retries is None else task.request.retries

    def add(self, task: Task) -> None:
        task.unfinished, self.tasks[task.number] = task.length, task
        self._lanes.add(task, 0, task.length)
        task.is_queued = True
        self.waiting += task.length
        self.unfinished += task.length

    def cancel(self, task: Task) -> list[Action]:
        """Cancel a task. Its calls that are running may finish."""
        task.is_cancelled, spans = True, self._lanes.remove(task)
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
            if cause.kind is Kind.OUT_OF_MEMORY and group.room.job_for:
                actions += self._with_more_memory(batch, group, may_have_run=True)
            else:
                actions += self._after_loss(replace(batch, is_suspect=True), cause)
        return actions

    def _waiters(self) -> list[Batch | Task]:
        """List what could be sent next, the earliest first. A task stands for its lane."""
        heads = self._lanes.heads()
        return [*itertools.islice(self._again, LOOKAHEAD), *heads] if self._again else heads  # type: ignore[return-value]

    def _need_of(self, waiter: Batch | Task) -> Need:
        if isinstance(waiter, Batch):
            return self._need_of(waiter.spans[0].task) if waiter.grown is NO_NEED else waiter.grown
        return self.memory.need_of(waiter, may_rerun=self.retries_of(waiter) > 0)

    def next_task(self) -> Task | None:
        """The earliest task that has calls waiting."""
        return self._again[0].spans[0].task if self._again else next(iter(self._lanes.heads()), None)

    def demand(self) -> Counter[Need]:
        """Count the waiting calls by the kind of node or job that they need, the earliest first."""
        counts = Counter[Need]()
        for batch in self._again:
            if (kind := self._need_of(batch).kind_of_node) in counts or len(counts) < LOOKAHEAD:
                counts[kind] += batch.length
        for task in self._lanes.heads():
            counts[self._need_of(task).kind_of_node] += self._lanes.waiting_with(task)
        return counts

    def short_of_memory(self) -> WorkerGroup | None:
        """Return a group on which half of the workers or more are idle for lack of memory."""
        needs = map(self._need_of, self._lanes.heads()[:1] if self.memory.peaks else ())
        idle = [group for group in self._with_free_workers if 2 * len(group.free) >= group.workers > 1]
        return next((it for need in needs for it in idle if it.running and it.room.lacks_only_memory(need)), None)

    def refuse(self, kind_of_node: Need) -> list[Batch]:
        """End the waiting calls that need a kind of node or job which is not to be had, and return them."""
        refused = [batch for batch in self._again if self._need_of(batch).kind_of_node == kind_of_node]
        if kind_of_node.doublings:  # only those that have run out are sure to need it
            self.memory.forget_doublings()
            refused = [batch for batch in refused if batch.grown.doublings]
        for task in self._lanes.heads():
            if self._need_of(task).kind_of_node == kind_of_node:
                spans = [span for each in self._lanes.tasks_with(task) for span in self._lanes.remove(each)]
                refused.append(Batch(spans, count_calls(spans)))
        ended = set(refused)
        self._again = deque(batch for batch in self._again if batch not in ended)
        for batch in refused:
            self.waiting -= batch.length
            self._end(Finished(batch.spans))
        return refused

    def assign(self) -> AssignedBatch | None:
        """Return the next batch to send, if one fits. For a while, it may pass an earlier one that does not."""
        groups = [group for group in self._with_free_workers if group.takes_tasks] if self.waiting else []
        kept: dict[WorkerGroup, Need] | None = None
        for waiter in self._waiters() if groups else ():
            need, allowed = self._need_of(waiter), self._allowed(waiter, groups)
            if fitting := [
                each for each in allowed if each.room.fits(need, each.free, kept.get(each) if kept else None)
            ]:
                return self._start(waiter, need, fitting)
            if kept is None and allowed and not allowed[0].room.job_for:
                kept = self._keep_for(waiter, need)
        return None

    def _allowed(self, waiter: Batch | Task, groups: list[WorkerGroup]) -> list[WorkerGroup]:
        """A suspect's last try shares its group with no other suspect, so that it cannot fail for their fault."""
        if not isinstance(waiter, Batch) or not waiter.is_suspect:
            return groups
        is_in_the_way = (lambda batch: batch.is_suspect) if self._is_last_try(waiter) else self._is_last_try
        return [group for group in groups if not any(map(is_in_the_way, group.running.values()))]

    def _is_last_try(self, batch: Batch) -> bool:
        return batch.is_suspect and bool(batch.spans) and batch.attempts == self.retries_of(batch.spans[0].task) > 0

    def _keep_for(self, waiter: Batch | Task, need: Need) -> dict[WorkerGroup, Need] | None:
        """Keep room for it on one more group each time that as many batches as there are workers have passed it."""
        if not (holders := [group for group in self.groups if group.takes_tasks and group.room.could_hold(need)]):
            return None
        if waiter is not self._blocked:
            self._blocked, self._blocked_at = waiter, self._assignments
        holders.sort(key=lambda group: group.room.cpus_used / group.room.node.cpus)
        return dict.fromkeys(holders[: (self._assignments - self._blocked_at) // self.workers], need)

    def _start(self, waiter: Batch | Task, need: Need, groups: list[WorkerGroup]) -> AssignedBatch:
        # Groups fill evenly, but one at a time if larger tasks may need the others. Spare jobs stay idle, and go.
        sign = -1 if len(self._lanes) > 1 else 1
        group = min(groups, key=lambda it: (it.rank, sign * it.room.cpus_used / it.room.node.cpus, -it.last_used))
        if isinstance(waiter, Batch):
            self._again.remove(batch := waiter)
        else:
            batch = self._lanes.cut(waiter, self.workers, self.retries_of(waiter) > 0)
        if waiter is self._blocked:
            self._blocked = None
        worker, share = group.room.take(need, group.free)
        if not group.free:
            del self._with_free_workers[group]
        self._assignments += 1
        batch.need, batch.alone_at = need, 0 if group.running else self._assignments
        group.running[worker], group.last_used = batch, self._assignments
        self.waiting -= batch.length
        return AssignedBatch(group, worker, batch, share)

    def on_unsendable(self, group: WorkerGroup, worker: int, tasks: Collection[Task]) -> list[Action]:
        """Finish the calls of these tasks in a batch that has not been sent yet."""
        batch = group.running[worker]
        ended = [span for span in batch.spans if span.task in tasks]
        batch.spans = [span for span in batch.spans if span.task not in tasks]
        batch.length = count_calls(batch.spans)
        if not batch.spans:
            self._free(group, worker)
        return [self._end(Finished(ended))]

    def on_results(
        self,
        group: WorkerGroup,
        worker: int,
        length: int,
        kept: int,
        final: bool,
        raised: Mapping[int, Collection[str]] = _NOTHING_RAISED,
    ) -> list[Action]:
        """The next `length` calls have ended. Those beyond the first `kept` of the whole batch were handed back.

        `raised` has the classes of each exception, by its position among those calls.
        """
        batch = group.running[worker]
        kept -= batch.answered
        spans, handed_back = (batch.spans, []) if kept == batch.length else split(batch.spans, kept)
        ended, batch.spans = (spans, []) if length == kept else split(spans, length)
        batch.length, batch.answered = kept - length, batch.answered + length
        if final:
            self._free(group, worker)
        actions = self._put_back(batch, handed_back, may_have_run=False) if handed_back else []
        return [*actions, *self._finish(batch, ended, raised)] if length else actions

    def _finish(self, batch: Batch, spans: list[Span], raised: Mapping[int, Collection[str]]) -> list[Action]:
        """End the calls, except those that have raised what they are to be retried on."""
        task = spans[0].task
        if not raised or not (task.request.retry_on and task.may_retry_on) or batch.attempts >= self.retries_of(task):
            return [self._end(Finished(spans))]
        calls = each_call(spans)
        retried = {at for at, classes in raised.items() if not task.request.retry_on.isdisjoint(classes)}
        self._end(Finished([call for at, call in enumerate(calls) if at not in retried]))
        self.retries_made += len(retried)
        again = [replace(batch.of([calls[at]]), attempts=batch.attempts + 1) for at in sorted(retried)]
        return [Finished(spans, retried), *(Paused(each.spans, each) for each in again)]

    def resume(self, batch: Batch) -> list[Action]:
        return self._narrow_down(batch, may_have_run=True)

    def give_up(self, batch: Batch) -> list[Action]:
        """End a call that is `Paused`."""
        return [self._end(Finished(batch.spans))]

    def on_timed(self, batch: Batch, size: int) -> None:
        """Learn that calls like the ones that this batch still has should travel `size` at a time."""
        self._lanes.set_batch_size({span.task.kind for span in batch.spans}, size)

    def on_usage(self, group: WorkerGroup, usage: MemoryUsage) -> None:
        group.room.on_usage(usage)
        self.memory.has_run_out |= sum(usage.held_bytes.values()) > usage.room_bytes
        for worker in usage.held_bytes.keys() & group.running.keys():
            batch = group.running[worker]
            batch.seen_bytes = max(batch.seen_bytes, usage.held_bytes[worker])

    def on_peak(self, group: WorkerGroup, worker: int, peak_bytes: int) -> None:
        """Learn the peak of a batch whose last results have come."""
        self.memory.on_peak(group.running[worker], group, peak_bytes)

    def on_death(self, group: WorkerGroup, worker: int, position: int, cause: Cause) -> list[Action]:
        """Handle a worker's death.

        `position` is that of the call that was running, in the whole batch. It is negative if none was.
        """
        actions, guilty = self._find_guilty(self._free(group, worker), position)
        return [*actions, *self._after_loss(guilty, cause)]

    def on_out_of_memory(self, group: WorkerGroup, worker: int, position: int, seen_bytes: int) -> list[Action]:
        """As `on_death`, for a process that was killed for lack of memory."""
        actions, guilty = self._find_guilty(self._free(group, worker), position)
        guilty.seen_bytes = max(guilty.seen_bytes, seen_bytes)
        return [*actions, *self._with_more_memory(guilty, group, may_have_run=position != INITIALIZING)]

    def _find_guilty(self, batch: Batch, position: int) -> tuple[list[Action], Batch]:
        """Return the call at that position, and queue the others again. If there is none, any may be guilty."""
        if not 0 <= (at := position - batch.answered) < batch.length:
            return [], batch
        before, rest = split(batch.spans, at)
        one, after = split(rest, 1)
        return [*self._put_back(batch, after, False), *self._put_back(batch, before, True)], batch.of(one)

    def _with_more_memory(self, batch: Batch, group: WorkerGroup, may_have_run: bool) -> list[Action]:
        """Retry with more room. That uses up no retry, as it was the pool that gave too little."""
        if not batch.spans:
            return []
        may_rerun = self.retries_of(task := batch.spans[0].task) > 0 or not may_have_run
        grown = self.memory.after_running_out(batch, group, self.groups)
        if batch.length == 1 and not grown and group.room.has_shrunk and batch.attempts < self.retries_of(task):
            self.retries_made += 1  # the driver may soon let go of what it holds
            return [Paused(batch.spans, replace(batch.of(batch.spans), attempts=batch.attempts + 1))]
        if batch.length == 1 and not (grown and may_rerun):
            return [self._end(OutOfMemory(batch.spans, batch.seen_bytes, group, may_rerun))]
        self.retries_made += batch.length == 1
        return self._narrow_down(replace(batch, grown=grown or batch.grown), may_have_run)

    def on_timeout(self, group: WorkerGroup, worker: int, position: int, classes: Collection[str] = ()) -> list[Action]:
        """The call at `position` of the whole batch ends with an error of these classes, and its process is gone."""
        batch = self._free(group, worker)
        actions, late = self._find_guilty(batch, position)
        if late is batch:  # it ended at the last moment
            return self._put_back(batch, batch.spans, may_have_run=True)
        return [*actions, *self._finish(late, late.spans, {0: classes})]

    def on_failed_start(self, group: WorkerGroup, worker: int) -> list[Action]:
        batch = group.running.pop(worker)
        group.room.give_back(worker)
        group.resting.append(worker)
        return self._put_back(batch, batch.spans, may_have_run=False)

    def wake(self, group: WorkerGroup) -> None:
        """Give the workers that could not start another try, after the others."""
        group.free[:0], group.resting = group.resting, []
        if group.free:
            self._with_free_workers[group] = None

    def _free(self, group: WorkerGroup, worker: int) -> Batch:
        group.free.append(worker)
        group.room.give_back(worker)
        self._with_free_workers[group] = None
        batch: Batch = group.running.pop(worker)
        return batch

    def _end(self, action: Finished | Lost | OutOfMemory | Cancelled) -> Action:
        for task, start, stop in action.spans:
            self.unfinished -= stop - start
            task.unfinished -= stop - start
            if not task.unfinished:
                del self.tasks[task.number]
                self._blocked = None if task is self._blocked else self._blocked
        return action

    def _put_back(self, batch: Batch, spans: list[Span], may_have_run: bool) -> list[Action]:
        if batch.attempts or batch.is_suspect or batch.grown is not NO_NEED:
            return self._narrow_down(batch.of(spans), may_have_run)
        actions, spans = self._drop_cancelled(spans)
        for span in spans:
            self._lanes.add(*span)
        self.waiting += count_calls(spans)
        return [*actions, Returned(spans, may_have_run)] if spans else actions

    def _drop_cancelled(self, spans: list[Span]) -> tuple[list[Action], list[Span]]:
        if not (cancelled := [span for span in spans if span.task.is_cancelled]):
            return [], spans
        return [self._end(Cancelled(cancelled))], [span for span in spans if not span.task.is_cancelled]

    def _narrow_down(self, batch: Batch, may_have_run: bool) -> list[Action]:
        """Have a batch's calls wait again in much smaller batches, ahead of all but those that lack room."""
        actions, spans = self._drop_cancelled(batch.spans)
        size, rest, parts = batching.narrowed_size(count_calls(spans)), spans, []
        while rest:
            part, rest = split(rest, size)
            parts.append(batch.of(part))
        if batch.grown is NO_NEED:
            self._again.extendleft(reversed(parts))
        else:
            self._again.extend(parts)
        self.waiting += count_calls(spans)
        return [*actions, Returned(spans, may_have_run)] if spans else actions

    def _after_loss(self, batch: Batch, cause: Cause) -> list[Action]:
        """Retry or fail the calls of a lost batch. Only a call that had its worker to itself is charged."""
        if batch.length == 1:
            batch = replace(batch, attempts=batch.attempts + 1)
            if batch.attempts > self.retries_of(batch.spans[0].task) or cause.kind is Kind.TOO_LONG:
                return [self._end(Lost(batch.spans, batch.attempts, cause))]
            self.retries_made += 1
        return self._narrow_down(batch, may_have_run=True)
