"""Whether a batch fits beside those that a group of workers is running, and which worker and GPUs it gets."""

from __future__ import annotations

import math
from typing import NamedTuple

from slurmkit.pool.agent.gpus import own_indexes
from slurmkit.pool.request import Size
from slurmkit.pool.wire.messages import MemoryUsage, Share

NEARLY_ALL = 0.9  # of a node's room
_ROUNDING = 1e-6


class Need(NamedTuple):
    """What a batch needs."""

    size: Size | None = None  # that it asked for
    expected_bytes: int = 0  # by what the pool has learned
    doublings: int = 0  # of the memory of its worker job
    too_few_bytes: int = 0  # it has run out with a node of this size to itself

    @property
    def kind_of_node(self) -> Need:
        """The same for all batches that can run on the same nodes or jobs."""
        return self._replace(expected_bytes=0)


NO_NEED = Need()


class _Claim(NamedTuple):
    cpus: float
    asked_bytes: int
    expected_bytes: int
    gpus: float
    gpu_indexes: tuple[int, ...]


class Room:
    """The CPUs, memory and GPUs of one group. `node` is what it has, and `worker` what a task gets without asking.

    A worker job takes only tasks whose `kind_of_node` is its `job_for`.
    """

    def __init__(self, workers: int, node: Size, worker: Size, job_for: Need | None = None) -> None:
        self.node, self.job_for, self._worker = node, job_for, worker
        self.room_bytes: float = node.memory_bytes or math.inf  # for tasks, beside the driver and the pool itself
        self.others_bytes = 0  # the most that those have held
        self._most_room_bytes = 0
        # Every worker can run at once, even if the user has asked for more of them than fit.
        own_bytes = min(worker.memory_bytes or 0, self.room_bytes / workers)
        self._own = min(worker.cpus, node.cpus / workers), int(own_bytes), worker.gpus or 0
        self._claims: dict[int, _Claim] = {}  # by worker
        self._held: dict[int, int] = {}  # the bytes that each busy worker was last seen to hold
        self._shares: dict[int, Share | None] = {}  # of the workers that have run a batch
        self.cpus_used = 0.0
        self._expected_bytes = self._promised_bytes = 0

    @property
    def has_shrunk(self) -> bool:
        """Whether tasks have had much more room than they have now."""
        return self.room_bytes < NEARLY_ALL * self._most_room_bytes

    def _amounts(self, need: Need) -> tuple[float, int, float]:
        size = need.size
        return (size.cpus, size.memory_bytes or 0, size.gpus or 0) if size else self._own

    def could_hold(self, need: Need) -> bool:
        """Tell whether it would fit if nothing else ran."""
        if self.job_for:
            return (self.job_for.size, self.job_for.doublings) == (need.size, need.doublings)
        is_larger = not need.too_few_bytes or (self.node.memory_bytes or 0) > need.too_few_bytes
        return is_larger and (not need.size or self.node.holds(need.size))

    def fits(self, need: Need, free: list[int], kept_for: Need | None = None) -> bool:
        """Tell whether it fits now, and leaves room for the batch that the group is `kept_for`."""
        if not self.could_hold(need):
            return False
        if not self._claims and not kept_for:
            return True
        cpus, asked, gpus = self._amounts(need)
        expected, promised = need.expected_bytes, max(need.expected_bytes, asked)
        if kept_for:
            other_cpus, other_asked, other_gpus = self._amounts(kept_for)
            cpus, expected = cpus + other_cpus, expected + kept_for.expected_bytes
            promised += max(kept_for.expected_bytes, other_asked)
            if gpus and other_gpus:
                return False
        granted = (self.node.memory_bytes or math.inf) if asked else self.room_bytes
        if self._promised_bytes + max(promised, 1) > granted or self._expected_bytes + expected > self.room_bytes:
            return False
        return self.cpus_used + cpus <= self.node.cpus + _ROUNDING and (not gpus or bool(self._choose(need, free)))

    def lacks_only_memory(self, need: Need) -> bool:
        """Tell whether a batch that has asked for nothing is kept out by the memory that tasks use."""
        has_cpus = self.cpus_used + self._own[0] <= self.node.cpus + _ROUNDING
        return not need.size and has_cpus and self._expected_bytes + need.expected_bytes > self.room_bytes

    def _gpu_loads(self) -> list[float]:
        loads = [0.0] * int(self.node.gpus or 0)
        for claim in self._claims.values():
            for index in claim.gpu_indexes:
                loads[index] += min(claim.gpus, 1)
        return loads

    def _choose(self, need: Need, free: list[int]) -> tuple[int, Share | None, tuple[int, ...]] | None:
        """Return a worker, its share and its GPUs. Another share costs a new process, so the same is preferred."""
        size, gpus = need.size, self._amounts(need)[2]
        loads = self._gpu_loads() if gpus else []
        have_room = [index for index, load in enumerate(loads) if load + min(gpus, 1) <= 1 + _ROUNDING]
        others = []
        for worker in reversed(free):
            share = self._shares.get(worker)
            if size:
                indexes = (share.gpu_indexes or ()) if share else ()
                is_same = bool(share and share[:2] == size[:2]) and len(indexes) == math.ceil(gpus)
                is_same &= bool(share and (share.gpu_indexes is None) == (size.gpus is None))
            else:
                indexes, is_same = own_indexes(len(loads), gpus, worker) if gpus else (), share is None
            is_free = all(index in have_room for index in indexes)
            if is_same and is_free:
                return worker, share, indexes
            if size or is_free:
                others.append((worker, indexes))
        if not others:
            return None
        # One that has no process yet, or else the one that has waited longest.
        worker, indexes = next((each for each in others if each[0] not in self._shares), others[-1])
        if not size:
            return worker, None, indexes
        # Parts of a GPU go to the fullest, so that whole ones stay free.
        indexes = tuple(sorted(sorted(have_room, key=lambda index: -loads[index])[: math.ceil(gpus)]))
        share = Share(size.cpus, size.memory_bytes, None if size.gpus is None else indexes)
        return (worker, share, indexes) if len(indexes) == math.ceil(gpus) else None

    def take(self, need: Need, free: list[int]) -> tuple[int, Share | None]:
        """Take one of the free workers for a batch that fits. Returns it, and the share that its process must have."""
        cpus, asked, gpus = self._amounts(need)
        if need.size or gpus or self._shares.get(free[-1]):
            worker, share, indexes = self._choose(need, free) or (free[-1], None, ())
            free.remove(worker)
        else:
            worker, share, indexes = free.pop(), None, ()
        self._shares[worker] = share
        self._claims[worker] = _Claim(cpus, asked, need.expected_bytes, gpus, indexes)
        self._count(worker, 1)
        return worker, share

    def give_back(self, worker: int) -> None:
        self._count(worker, -1)
        del self._claims[worker]
        self._held.pop(worker, None)

    def on_usage(self, usage: MemoryUsage) -> None:
        self.room_bytes, self.others_bytes = usage.room_bytes, max(self.others_bytes, usage.others_bytes)
        self._most_room_bytes = max(self._most_room_bytes, usage.room_bytes)
        for worker in usage.held_bytes.keys() & self._claims.keys():
            self._count(worker, -1)
            self._held[worker] = usage.held_bytes[worker]
            self._count(worker, 1)

    def _count(self, worker: int, sign: int) -> None:
        claim = self._claims[worker]
        expected = max(claim.expected_bytes, self._held.get(worker, 0))
        self.cpus_used += sign * claim.cpus
        self._expected_bytes += sign * expected
        self._promised_bytes += sign * max(expected, claim.asked_bytes)
