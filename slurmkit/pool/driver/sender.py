"""Giving free workers their batches: how large those are, and the blocks that must go ahead of them."""

from __future__ import annotations

import functools
from collections.abc import Callable

from slurmkit.pool import batching
from slurmkit.pool.driver.initializer import Initializer
from slurmkit.pool.driver.supplier import Supplier
from slurmkit.pool.driver.tasks import PackedCalls, PackedItems, Tasks, size_of, unpicklable
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import Placement, WorkerGroup
from slurmkit.pool.queue import Action, Assignment, Batch, Cancelled, Finished, Node, TaskQueue
from slurmkit.pool.wire import log_records
from slurmkit.pool.wire.messages import Results, Run, Setup


class Sender:
    """Used by the dispatcher's thread alone. The two callbacks end the tasks that cannot be sent."""

    def __init__(
        self,
        options: Options,
        queue: TaskQueue,
        tasks: Tasks,
        initializer: Initializer,
        act: Callable[[list[Action]], None],
        on_unsendable: Callable[[Assignment, int, BaseException], None],
    ) -> None:
        self._options, self._queue, self._tasks, self._initializer = options, queue, tasks, initializer
        self._act, self._on_unsendable = act, on_unsendable
        self._suppliers: dict[Node, Supplier] = {}
        self.largest_batch = options.max_tasks_per_child

    def hand_out(self, placement: Placement) -> None:
        loggers = None
        while placement.is_open() and (assignment := self._queue.assign()):
            group, worker, batch = assignment
            supplier = self._suppliers.get(group) or self._set_up(placement, placement.groups[group.name])
            if packed := self._pack(assignment, supplier):
                tasks, blocks, batch.moved_bytes = packed[:3]
                loggers = log_records.logger_settings() if loggers is None else loggers
                numbers = supplier.supply(worker, blocks)
                placement.send(group, Run(worker, tasks, self._patience_seconds(batch), loggers, numbers))

    def _set_up(self, placement: Placement, group: WorkerGroup) -> Supplier:
        """Before a group's first batch."""
        send, options = functools.partial(placement.send, group), self._options
        supplier = self._suppliers[group] = Supplier(send, group.memory_bytes, placement.is_remote)
        pickled, blocks = self._initializer.pickled, supplier.supply("initializer", self._initializer.blocks)
        send(Setup(group.first_index, pickled, blocks, options.max_tasks_per_child, options.task_timeout))
        return supplier

    def _pack(self, assignment: Assignment, supplier: Supplier) -> PackedCalls | PackedItems | None:
        batch = assignment.batch
        if batch.map_id is None:
            return self._pack_calls(assignment, supplier)
        try:
            return self._tasks.pack_items(batch.map_id, batch.tasks, supplier.holdings)
        except Exception as why:
            self._on_unsendable(assignment, batch.map_id, unpicklable(why))
            return None

    def _pack_calls(self, assignment: Assignment, supplier: Supplier) -> PackedCalls | None:
        group, worker, batch = assignment
        packed = self._tasks.pack_calls(batch.tasks, supplier.holdings)
        count = len(packed.calls.calls)
        if count < len(batch.tasks):
            actions = self._queue.on_trimmed(group, worker, [*packed.cancelled, *packed.unpicklable], count)
            self._act([action for action in actions if not isinstance(action, Finished)])
            self._tasks.on_cancelled(Cancelled(None, packed.cancelled))
            for number, error in packed.unpicklable.items():
                self._tasks.fail(None, [number], error)
        return packed if count else None

    def _target_seconds(self, batch: Batch) -> float:
        work = None if batch.map_id is None else self._tasks.maps.get(batch.map_id)
        return batching.target_seconds(self._queue.workers, size_of(work.pickled_function) if work else 0)

    def _patience_seconds(self, batch: Batch) -> float | None:
        is_fixed = batch.map_id is not None and self._tasks.maps[batch.map_id].chunksize
        return None if is_fixed or len(batch.tasks) == 1 else batching.PATIENCE * self._target_seconds(batch)

    def learn(self, batch: Batch, results: Results) -> None:
        batch.moved_bytes += results.size_bytes
        target = self._target_seconds(batch)
        if results.seconds > batching.PATIENCE * target:
            self._queue.on_timed(batch, 1)
        elif results.final:
            ran = batch.answered + results.length
            size = batching.next_batch_size(ran, results.seconds, batch.moved_bytes, target)
            self._queue.on_timed(batch, min(size, self.largest_batch or size))

    def on_batch_end(self, group: Node, worker: int) -> None:
        if supplier := self._suppliers.get(group):
            supplier.release(worker)

    def on_leave(self, group: Node) -> None:
        self._suppliers.pop(group, None)

    def drop_spare_blocks(self) -> None:
        for supplier in self._suppliers.values():
            supplier.trim()
