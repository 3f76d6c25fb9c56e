"""Which task goes to which worker, and what becomes of it. Each method is an event, and returns what is to be done.

Nothing here reads a clock, sends a message or touches a user's object. A submitted task, or call, is known by its
number. A map has a number from the same series, and its tasks are known by their indexes.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Union

from slurmkit.pool import batching

MOST_KINDS = 1024


@dataclass(eq=False)
class Batch:
    map_id: int | None  # None for calls
    tasks: Sequence[int]  # those that have no outcome yet
    attempts: int = 0  # that it has been charged for; a batch with any has one task
    is_suspect: bool = False  # it was on a node that was lost
    answered: int = 0  # the tasks that came before `tasks`
    moved_bytes: int = 0  # to its worker and back


@dataclass(eq=False)
class Node:
    """Workers that come and go together: this machine's, a step's or a job's."""

    name: str
    label: str  # for messages, such as "job 12_3 on n1"
    workers: int
    takes_tasks: bool = True
    rank: int = 0  # a node gets work only while those of a lower rank are full
    running: dict[int, Batch] = field(default_factory=dict, init=False)  # by worker
    free: list[int] = field(init=False)
    resting: list[int] = field(default_factory=list, init=False)  # their processes could not be started
    last_used: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.free = list(reversed(range(self.workers)))


class Assignment(NamedTuple):
    node: Node
    worker: int
    batch: Batch


class Finished(NamedTuple):
    """These tasks end with the outcomes that the event brought."""

    map_id: int | None
    tasks: Sequence[int]


class Lost(NamedTuple):
    """These tasks have no retry left."""

    map_id: int | None
    tasks: Sequence[int]
    attempts: int
    cause: str


class Cancelled(NamedTuple):
    map_id: int | None
    tasks: Sequence[int]


class Returned(NamedTuple):
    """These tasks wait again."""

    map_id: int | None
    tasks: Sequence[int]
    may_have_run: bool


Action = Union[Finished, Lost, Cancelled, Returned]


@dataclass
class _Map:
    total: int
    chunksize: int | None
    unfinished: int
    spans: list[tuple[int, int]]  # a heap of the starts and stops that wait
    size: int = 1
    is_cancelled: bool = False


class TaskQueue:
    def __init__(self, retries: int) -> None:
        self._retries = retries
        self.nodes: list[Node] = []
        self.workers = self.waiting = self.unfinished = self.retries_made = 0
        self._with_free_workers: dict[Node, None] = {}
        self._order: list[int] = []  # a heap of the calls and maps that wait, and of some that no longer do
        self._kinds: dict[int, Hashable] = {}  # of each unfinished call; calls of a kind take about equally long
        self._waiting_calls: set[int] = set()
        self._sizes: dict[Hashable, int] = {}  # how many calls of a kind make a batch
        self._maps: dict[int, _Map] = {}
        self._again: deque[Batch] = deque()  # after a fault, tasks wait in batches that are cut already
        self._assignments = 0

    def add_call(self, call: int, kind: Hashable) -> None:
        self._kinds[call] = kind
        self._waiting_calls.add(call)
        heapq.heappush(self._order, call)
        self.waiting += 1
        self.unfinished += 1

    def add_map(self, map_id: int, total: int, chunksize: int | None) -> None:
        if total:
            self._maps[map_id] = _Map(total, chunksize, unfinished=total, spans=[(0, total)])
            heapq.heappush(self._order, map_id)
            self.waiting += total
            self.unfinished += total

    def cancel_call(self, call: int) -> list[Action]:
        """It must never have run."""
        if call not in self._waiting_calls:
            return []
        self._waiting_calls.remove(call)
        self.waiting -= 1
        return [self._end(Cancelled(None, [call]))]

    def cancel_map(self, map_id: int) -> list[Action]:
        """Its batches that are running may finish."""
        if not (state := self._maps.get(map_id)):
            return []
        parts: list[Sequence[int]] = [range(*span) for span in state.spans]
        parts += [batch.tasks for batch in self._again if batch.map_id == map_id]
        self._again = deque(batch for batch in self._again if batch.map_id != map_id)
        state.is_cancelled, state.spans = True, []
        self.waiting -= sum(map(len, parts))
        return [self._end(Cancelled(map_id, tasks)) for tasks in parts]

    def join(self, node: Node) -> None:
        self.nodes.append(node)
        self.workers += node.workers
        self._with_free_workers[node] = None

    def leave(self, node: Node, cause: str) -> list[Action]:
        """Any task on it may have brought it down, and how far each batch had got is not known."""
        self.nodes.remove(node)
        self.workers -= node.workers
        self._with_free_workers.pop(node, None)
        actions = []
        while node.running:
            _, batch = node.running.popitem()
            actions += self._after_loss(replace(batch, is_suspect=True), cause)
        return actions

    def assign(self) -> Assignment | None:
        """The next batch to send, if a worker is free for it."""
        nodes = [node for node in self._with_free_workers if node.takes_tasks] if self.waiting else []
        if not nodes:
            return None
        if not (found := self._take_again(nodes)):
            if not (batch := self._cut()):
                return None
            found = batch, nodes
        batch, nodes = found
        # The least loaded, so that nodes fill evenly; then the last used, so that spare jobs stay idle and go.
        node = min(nodes, key=lambda node: (node.rank, len(node.running) / node.workers, -node.last_used))
        worker = node.free.pop()
        if not node.free:
            del self._with_free_workers[node]
        self._assignments += 1
        node.running[worker], node.last_used = batch, self._assignments
        self.waiting -= len(batch.tasks)
        return Assignment(node, worker, batch)

    def on_trimmed(self, node: Node, worker: int, ended: Sequence[int], kept: int) -> list[Action]:
        """Before some calls are sent: those in `ended` never will be, and of the rest only `kept` fit the batch."""
        batch, gone = node.running[worker], set(ended)
        left = [call for call in batch.tasks if call not in gone]
        batch.tasks = left[:kept]
        if not batch.tasks:
            self._free(node, worker)
        return [self._end(Finished(None, ended)), *self._put_back(batch, left[kept:], may_have_run=False)]

    def on_results(self, node: Node, worker: int, length: int, kept: int, final: bool) -> list[Action]:
        """The next `length` tasks have ended. Those beyond the first `kept` of the whole batch were handed back."""
        batch = node.running[worker]
        tasks, stop = batch.tasks, kept - batch.answered
        batch.tasks, batch.answered = tasks[length:stop], batch.answered + length
        if final:
            self._free(node, worker)
        actions = self._put_back(batch, tasks[stop:], may_have_run=False)
        return [self._end(Finished(batch.map_id, tasks[:length])), *actions] if length else actions

    def on_timed(self, batch: Batch, size: int) -> None:
        """Tasks like the ones that this batch still has should travel `size` at a time."""
        if batch.map_id is None:
            if len(self._sizes) > MOST_KINDS:
                self._sizes.clear()
            self._sizes.update(dict.fromkeys({self._kinds[call] for call in batch.tasks}, size))
        elif batch.map_id in self._maps:
            self._maps[batch.map_id].size = size

    def on_death(self, node: Node, worker: int, position: int, cause: str) -> list[Action]:
        """`position` is that of the task that was running, in the whole batch. It is negative if none was."""
        batch = self._free(node, worker)
        at = position - batch.answered
        if not 0 <= at < len(batch.tasks):
            return self._after_loss(batch, cause)
        return [
            *self._put_back_neighbours(batch, at),
            *self._after_loss(replace(batch, tasks=batch.tasks[at : at + 1]), cause),
        ]

    def on_timeout(self, node: Node, worker: int, position: int) -> list[Action]:
        """The task at `position` of the whole batch is `Finished`, and its process is gone."""
        batch = self._free(node, worker)
        at = position - batch.answered
        if not 0 <= at < len(batch.tasks):  # it ended at the last moment
            return self._put_back(batch, batch.tasks, may_have_run=True)
        return [*self._put_back_neighbours(batch, at), self._end(Finished(batch.map_id, batch.tasks[at : at + 1]))]

    def on_unsendable(self, node: Node, worker: int) -> list[Action]:
        """Some task of a map's batch cannot travel. It is `Finished` once it is alone."""
        batch = self._free(node, worker)
        if len(batch.tasks) == 1:
            return [self._end(Finished(batch.map_id, batch.tasks))]
        return self._narrow_down(batch, may_have_run=False)

    def on_failed_start(self, node: Node, worker: int) -> list[Action]:
        batch = node.running.pop(worker)
        node.resting.append(worker)
        return self._put_back(batch, batch.tasks, may_have_run=False)

    def wake(self, node: Node) -> None:
        """Give the workers that could not start another try, after the others."""
        node.free[:0], node.resting = node.resting, []
        if node.free:
            self._with_free_workers[node] = None

    def _free(self, node: Node, worker: int) -> Batch:
        node.free.append(worker)
        self._with_free_workers[node] = None
        return node.running.pop(worker)

    def _end(self, action: Finished | Lost | Cancelled) -> Action:
        self.unfinished -= len(action.tasks)
        if action.map_id is None:
            for call in action.tasks:
                del self._kinds[call]
        else:
            self._maps[action.map_id].unfinished -= len(action.tasks)
            if not self._maps[action.map_id].unfinished:
                del self._maps[action.map_id]
        return action

    def _is_last_try(self, batch: Batch) -> bool:
        return batch.is_suspect and batch.attempts == self._retries > 0

    def _take_again(self, nodes: list[Node]) -> tuple[Batch, list[Node]] | None:
        """A suspect's last try shares its node with no other suspect, so that it cannot fail for their fault."""
        if not self._again:
            return None
        suspects = {node: [batch for batch in node.running.values() if batch.is_suspect] for node in nodes}
        clear = [node for node in nodes if not suspects[node]]
        shared = [node for node in nodes if not any(map(self._is_last_try, suspects[node]))]
        for index, batch in enumerate(self._again):
            allowed = clear if self._is_last_try(batch) else shared if batch.is_suspect else nodes
            if allowed:
                del self._again[index]
                return batch, allowed
        return None

    def _head(self) -> int | None:
        """The earliest call or map that waits."""
        while self._order:
            first = self._order[0]
            if first in self._waiting_calls or (first in self._maps and self._maps[first].spans):
                return first
            heapq.heappop(self._order)
        return None

    def _cut(self) -> Batch | None:
        if (head := self._head()) is None:
            return None
        if not (state := self._maps.get(head)):
            return Batch(None, self._cut_calls())
        start, stop = heapq.heappop(state.spans)
        end = min(start + (state.chunksize or min(state.size, batching.fair_share(state.total, self.workers))), stop)
        if end < stop:
            heapq.heappush(state.spans, (end, stop))
        return Batch(head, range(start, end))

    def _cut_calls(self) -> list[int]:
        # If a node is lost, nobody knows which of a batch's calls have run, so without retries they would all fail.
        most = batching.fair_share(len(self._waiting_calls), self.workers) if self._retries else 1
        calls: list[int] = []
        filled = 0.0
        while len(calls) < most and (call := self._head()) in self._waiting_calls:
            filled += 1 / self._sizes.get(self._kinds[call], 1)
            if calls and filled > 1.000001:
                break
            calls.append(heapq.heappop(self._order))
            self._waiting_calls.remove(call)
        return calls

    def _is_cancelled(self, batch: Batch) -> bool:
        return batch.map_id is not None and self._maps[batch.map_id].is_cancelled

    def _put_back(self, batch: Batch, tasks: Sequence[int], may_have_run: bool) -> list[Action]:
        if not tasks:
            return []
        if batch.attempts or batch.is_suspect or self._is_cancelled(batch):
            return self._narrow_down(replace(batch, tasks=tasks), may_have_run)
        self.waiting += len(tasks)
        if batch.map_id is None:
            self._waiting_calls.update(tasks)
            for call in tasks:
                heapq.heappush(self._order, call)
        else:
            heapq.heappush(self._maps[batch.map_id].spans, (tasks[0], tasks[-1] + 1))
            heapq.heappush(self._order, batch.map_id)
        return [Returned(batch.map_id, tasks, may_have_run)]

    def _put_back_neighbours(self, batch: Batch, at: int) -> list[Action]:
        return [
            *self._put_back(batch, batch.tasks[at + 1 :], may_have_run=False),
            *self._put_back(batch, batch.tasks[:at], may_have_run=True),
        ]

    def _narrow_down(self, batch: Batch, may_have_run: bool) -> list[Action]:
        """Have a batch's tasks wait again in much smaller batches, ahead of all others."""
        if self._is_cancelled(batch):
            return [self._end(Cancelled(batch.map_id, batch.tasks))]
        size = batching.narrowed_size(len(batch.tasks))
        for start in reversed(range(0, len(batch.tasks), size)):
            self._again.appendleft(replace(batch, tasks=batch.tasks[start : start + size], answered=0, moved_bytes=0))
        self.waiting += len(batch.tasks)
        return [Returned(batch.map_id, batch.tasks, may_have_run)]

    def _after_loss(self, batch: Batch, cause: str) -> list[Action]:
        """Only a task that had its worker to itself is charged."""
        if not batch.tasks:
            return []
        if len(batch.tasks) == 1:
            batch = replace(batch, attempts=batch.attempts + 1)
            if batch.attempts > self._retries:
                return [self._end(Lost(batch.map_id, batch.tasks, batch.attempts, cause))]
            self.retries_made += 1
        return self._narrow_down(batch, may_have_run=True)
