"""Giving free workers their batches: how large those are, and the blocks that must go ahead of them."""

from __future__ import annotations

import functools
from collections.abc import Callable

from slurmkit.pool.driver import batching
from slurmkit.pool.driver.batch import AssignedBatch, Batch
from slurmkit.pool.driver.deadline import Deadline
from slurmkit.pool.driver.node_blocks import Block, NodeBlocks
from slurmkit.pool.driver.queue import TaskQueue
from slurmkit.pool.driver.store import Part, Store, StoredPickle, parts_of, stream_bytes
from slurmkit.pool.driver.task import Initializer, Span, Task, Work
from slurmkit.pool.errors import TransferError
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import Placement
from slurmkit.pool.wire import log_records, messages
from slurmkit.pool.wire.blocks import BLOCK_BYTES, Copy, Split, TaskPickle
from slurmkit.pool.wire.messages import Calls, Parent, Results, Run, Setup


class Packer:
    """Gives stored pickles the form in which they go to one node, and gathers the blocks that they name."""

    def __init__(self, store: Store, node_blocks: NodeBlocks) -> None:
        self._store, self._node_blocks = store, node_blocks
        self.blocks: dict[Block, Copy | None] = {}

    def _part(self, part: bytes | Part) -> bytes | int:
        if isinstance(part, bytes):
            return part
        block = Block(part.digest, part.size)
        copy = None if part.size >= BLOCK_BYTES and self._node_blocks.has(block) else self._store.copy_of(part)
        if isinstance(copy, bytes):
            return copy
        self.blocks[block] = copy
        return block.digest

    def pickle(self, pickled: StoredPickle) -> TaskPickle:
        if isinstance(pickled, bytes):
            return pickled
        stream, buffers = list(map(self._part, pickled.stream)), list(map(self._part, pickled.buffers))
        return (
            stream[0] if len(stream) == 1 and isinstance(stream[0], bytes) and not buffers else Split(stream, buffers)
        )

    def initializer(self, initializer: Initializer | None) -> messages.PackedInitializer | None:
        if not initializer:
            return None
        script, call = initializer.script.script(self.pickle), self.pickle(initializer.call)
        return messages.PackedInitializer(initializer.number, script, call)

    def calls(self, work: Work) -> Calls:
        script, function = work.script.pickled or work.script.script(self.pickle), self.pickle(work.function)
        initializer = self.initializer(work.initializer)
        return Calls(work.script.number, script, initializer, function, work.function_number, work.form, [])


def _loading_seconds(batch: Batch) -> float:
    """A guess at what it costs a worker to load and check what a map's items share."""
    task = batch.spans[0].task
    if not task.map_length:
        return 0.0
    shared = [task.work.function, *([task.arguments] if task.length > 1 else [])]
    arrays = sum(part.size for pickled in shared for part in parts_of(pickled))
    lenders = task.work.script.stream_bytes + stream_bytes(task.work.function) if task.borrows else 0
    return batching.loading_seconds(sum(map(stream_bytes, shared)) + batching.LENDER_PASSES * lenders, arrays)


class Sender:
    """Used by the dispatcher alone. `on_unsendable` gets calls with their error, or None if cancelled."""

    def __init__(
        self,
        options: Options,
        queue: TaskQueue,
        store: Store,
        on_unsendable: Callable[[Span, TransferError | None], None],
    ) -> None:
        self._options, self._queue, self._store, self._on_unsendable = options, queue, store, on_unsendable
        self._node_blocks: dict[WorkerGroup, NodeBlocks] = {}
        self.initializer: Initializer | None = None
        self.parent: Parent | None = None
        self.deadline: Deadline | None = None

    def is_out_of_time(self) -> bool:
        """Whether the next task would not end before the deadline."""
        return bool(self.deadline and (task := self._queue.next_task()) and not self.deadline.admits(task))

    def hand_out(self, placement: Placement) -> None:
        loggers = None
        while placement.is_open() and not self.is_out_of_time() and (assignment := self._queue.assign()):
            group, worker, batch, share = assignment
            blocks = self._node_blocks.get(group) or self._set_up(placement, group)
            packer = Packer(self._store, blocks)
            if calls := self._pack(assignment, packer):
                loggers = log_records.logger_settings() if loggers is None else loggers
                is_chunk = bool((task := batch.spans[0].task).chunksize)
                patience = None if is_chunk or batch.length == 1 else batching.PATIENCE * self._target_seconds(batch)
                digests, may_rerun = blocks.supply(worker, packer.blocks), self._queue.retries_of(task) > 0
                expected_bytes = max(batch.need.expected_bytes, (share and share.memory_bytes) or 0)
                terms = self.timeout_of(task), share, expected_bytes, may_rerun
                placement.send(group, Run(worker, calls, is_chunk, patience, loggers, digests, *terms))

    def timeout_of(self, task: Task) -> float | None:
        return task.request.timeout_seconds or self._options.task_timeout

    def _set_up(self, placement: Placement, group: WorkerGroup) -> NodeBlocks:
        """Prepare a group for its first batch."""
        send, options = functools.partial(placement.send, group), self._options
        blocks = self._node_blocks[group] = NodeBlocks(send, group.memory_bytes, placement.is_remote)
        packer = Packer(self._store, blocks)
        initializer, digests = packer.initializer(self.initializer), blocks.supply("initializer", packer.blocks)
        send(Setup(group.first_index, initializer, digests, options.max_tasks_per_child, self.parent))
        return blocks

    def _pack(self, assignment: AssignedBatch, packer: Packer) -> list[Calls]:
        """Pack a batch to be sent. From now on, these calls cannot be cancelled."""
        group, worker, batch, _ = assignment
        all_calls: list[Calls] = []
        work = None
        unsendable: dict[Task, TransferError | None] = {}
        for task, start, stop in batch.spans:
            if task in unsendable or not task.receiver.claim():
                unsendable.setdefault(task)
                continue
            try:
                page = packer.pickle(task.arguments), start, stop, task.layout
                if task.work is not work and task.work != work:
                    all_calls.append(packer.calls(task.work))
                    work = task.work
                all_calls[-1].pages.append(page)
            except (TransferError, MemoryError, OSError) as why:
                is_ours = isinstance(why, TransferError)
                unsendable[task] = why if is_ours else TransferError(f"the driver cannot send the task: {why!r}")  # type: ignore[assignment]
        if unsendable:
            for action in self._queue.on_unsendable(group, worker, unsendable):
                for span in action.spans:
                    self._on_unsendable(span, unsendable[span.task])
        return all_calls

    def _target_seconds(self, batch: Batch) -> float:
        return batching.target_seconds(self._queue.workers) + _loading_seconds(batch)

    def learn(self, batch: Batch, results: Results) -> None:
        batch.result_bytes += results.size_bytes
        if not batch.spans:
            return
        target, ran = self._target_seconds(batch), batch.answered + results.length
        if self.deadline and results.length:
            self.deadline.learn(batch.spans[0].task.kind, results.seconds / ran)
        if results.seconds > batching.PATIENCE * target:
            self._queue.on_timed(batch, 1)
        elif results.final:
            self._queue.on_timed(batch, batching.next_batch_size(ran, results.seconds, batch.result_bytes, target))

    def on_batch_end(self, group: WorkerGroup, worker: int) -> None:
        if blocks := self._node_blocks.get(group):
            blocks.release(worker)

    def on_leave(self, group: WorkerGroup) -> None:
        self._node_blocks.pop(group, None)

    def drop_spare_blocks(self) -> None:
        for blocks in self._node_blocks.values():
            blocks.trim()
