"""Measuring the memory of one node's workers, and ending a task before the kernel or Slurm ends more than that."""

from __future__ import annotations

import mmap
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.host import Host
from slurmkit.host.files import read_file
from slurmkit.host.memory_use import KillCounter, kib_field
from slurmkit.host.processes import Resident
from slurmkit.host.scan import scan_trees
from slurmkit.pool.agent.memory_limits import Limit, NodeLimits
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import MemoryUsage, Run

LOOK_RANGE_SECONDS = (0.002, 0.05)
IDLE_LOOK_SECONDS = 0.5
GROWTH_BYTES_PER_SECOND = 4e9  # of one task, at most
REACTION_SECONDS = 0.01  # from a look to a kill
SCAN_SHARE = 0.03  # of the time, unless memory is short
MEASURED_SECONDS = 0.002  # a shorter batch cannot have filled much
NEWS_SHARE = 0.01  # of the limit: a smaller change is not told to the driver
KILL_SECONDS = 1.0  # for a killed process to give its memory back
IDLE_SECONDS = 0.5  # after which a worker is not just between two batches


@dataclass(eq=False)
class WorkerMemory:
    """What one worker's process holds, with the programs below it."""

    pid: Callable[[], int | None]
    retire: Callable[[], threading.Event]  # has an idle worker's process end
    is_busy: bool = False
    since: float = 0.0  # when its batch began or ended
    expected_bytes: int = 0  # these two are as in `Run`
    may_rerun: bool = True
    told_bytes: int = 0  # what the driver believes that it holds
    sizes: dict[int, int] = field(default_factory=dict)  # in bytes, by process
    peak_bytes: int = 0  # during the batch
    mapped_bytes: int = 0  # the most of files and shared arrays that the process had, during the batch
    high_water_bytes: int = 0  # of the process, in all its life
    ran_out: bool = False
    has_lost_a_program: bool = False  # to the kernel

    @property
    def held_bytes(self) -> int:
        return sum(self.sizes.values())


class Candidate(NamedTuple):
    """A running task that could be ended."""

    held_bytes: int
    expected_bytes: int
    seconds: float  # that it has run
    may_rerun: bool


def choose_victim(candidates: Sequence[Candidate], short_bytes: int, ends_everything: bool) -> int | None:
    """Return the index of the task to end, or None if the kernel is better left to act.

    It prefers one that can run again, then one that holds more than was expected, and then the least work lost for
    each byte freed. A task that is alone, or that cannot run again, is ended only to save the job.
    """
    worthwhile = max((each.held_bytes for each in candidates), default=0) / 4
    allowed = [
        ((not each.may_rerun, each.held_bytes <= each.expected_bytes, each.seconds / each.held_bytes), index)
        for index, each in enumerate(candidates)
        if each.held_bytes > 0
        and each.held_bytes >= min(worthwhile, short_bytes)
        and (ends_everything or (each.may_rerun and len(candidates) > 1))
    ]
    return min(allowed)[1] if allowed else None


def _is_gone(pid: int) -> bool:
    return read_file(f"/proc/{pid}/stat").rpartition(b")")[2][1:2] in (b"", b"Z")


class MemoryWatch:
    """It has a thread of its own. Any other may call its methods."""

    def __init__(
        self,
        workers: Sequence[WorkerMemory],
        find_limits: Callable[[], NodeLimits],
        on_usage: Callable[[MemoryUsage], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._workers, self._find_limits, self._on_usage, self._host = workers, find_limits, on_usage, Host()
        self._node = NodeLimits([], [], False)
        self._counter = KillCounter(self._host)
        self._kills = self._explained = self._counter.read()
        self._lock, self._wake = threading.RLock(), threading.Event()
        self._is_closed = self._is_resting = False
        self._processes: list[Resident] = []
        self._dying: dict[int, int] = {}  # the bytes of each process that was killed here and has not gone
        self._next_scan = self._killed_at = self._kernel_killed_at = self._looked_at = 0.0
        self._free_bytes: int | None = None  # under the tightest limit that is enforced, less its margin
        self._told_room_bytes = self._free_at_scan = 0
        start_thread("memory", self._watch, on_error)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._wake.set()

    def make_room(self, worker: WorkerMemory, expected_bytes: int) -> list[threading.Event]:
        """Retire idle workers that hold memory which a batch needs. Each event is set once one has ended."""
        if self._free_bytes is None or expected_bytes - worker.held_bytes <= self._free_bytes:
            return []
        return self._retire_idle(expected_bytes - worker.held_bytes - self._free_bytes, time.monotonic())

    def _retire_idle(self, short_bytes: int, before: float) -> list[threading.Event]:
        with self._lock:
            idle = [each for each in self._workers if not each.is_busy and each.since <= before]
            ended = []
            for each in sorted(idle, key=lambda each: -each.held_bytes):
                if short_bytes > 0 and each.sizes:
                    short_bytes -= each.held_bytes
                    ended.append(each.retire())
            return ended

    def begin(self, worker: WorkerMemory, order: Run) -> None:
        with self._lock:
            worker.is_busy, worker.since = True, time.monotonic()
            worker.expected_bytes, worker.may_rerun = order.expected_bytes, order.may_rerun
            worker.peak_bytes = worker.mapped_bytes = worker.told_bytes = 0
            worker.ran_out = worker.has_lost_a_program = False
        if self._is_resting:
            self._wake.set()

    def ran_out(self, worker: WorkerMemory) -> bool:
        """Tell whether it was for lack of memory that SIGKILL has ended the worker's process."""
        with self._lock:
            if not worker.ran_out and self._counter.read() > self._explained:
                worker.ran_out, self._explained = True, self._explained + 1
            return worker.ran_out

    def end(self, worker: WorkerMemory, shared_bytes: int) -> int:
        """Return the batch's peak, or 0 if it was too short to measure. `shared_bytes` are its large arguments."""
        now = time.monotonic()
        is_measured = now - worker.since >= MEASURED_SECONDS and self._node.limits
        status = read_file(f"/proc/{worker.pid()}/status") if is_measured else b""
        with self._lock:
            if is_measured and self._counter.read() > self._explained:  # one of its programs may have been killed
                self._scan(now)
            worker.is_busy, worker.since = False, now
            if not is_measured:
                return 0
            mapped = kib_field(status, b"RssFile") + kib_field(status, b"RssShmem")
            uncounted = 0 if self._node.counts_shared else max(worker.mapped_bytes, mapped + shared_bytes)
            before, worker.high_water_bytes = worker.high_water_bytes, kib_field(status, b"VmHWM")
            between_looks = worker.high_water_bytes - uncounted if worker.high_water_bytes != before else 0
            return max(worker.peak_bytes, between_looks, kib_field(status, b"RssAnon"))

    def _watch(self) -> None:
        self._node = self._find_limits()
        while self._node.limits:
            self._is_resting = True
            with self._lock:
                if self._is_closed:
                    return
                seconds = self._look(time.monotonic())
            self._is_resting = seconds == IDLE_LOOK_SECONDS
            self._wake.wait(seconds)
            self._wake.clear()

    def _look(self, now: float) -> float:
        """Measure, and act if memory is short. Returns the seconds until the next look."""
        if self._node.roots or now >= self._next_scan:
            self._scan(now)
        left = [(it.limit_bytes - it.margin_bytes - it.used_bytes(self._processes), it) for it in self._node.limits]
        free, limit = min((each for each in left if each[1].is_enforced), key=lambda each: each[0])
        self._keep_within(limit, free, now)
        self._tell(*min(left, key=lambda each: each[0]))
        if not (busy := sum(each.is_busy for each in self._workers)):
            is_in_use = any(now - each.since < IDLE_SECONDS for each in self._workers)
            return LOOK_RANGE_SECONDS[1] if is_in_use else IDLE_LOOK_SECONDS
        shortest = max(LOOK_RANGE_SECONDS[0], 3 * (time.monotonic() - now))
        return max(min(free / (GROWTH_BYTES_PER_SECOND * busy), LOOK_RANGE_SECONDS[1]), min(shortest, 0.1))

    def _keep_within(self, limit: Limit, free: int, now: float) -> None:
        before, seconds = free if self._free_bytes is None else self._free_bytes, now - self._looked_at
        self._free_bytes, self._looked_at = free, now
        coming = int(min(max(before - free, 0) * REACTION_SECONDS / seconds, limit.margin_bytes))
        has_moved = abs(free - self._free_at_scan) > NEWS_SHARE * limit.limit_bytes
        if not self._node.roots and (free < coming or has_moved):
            self._scan(now)
            self._free_at_scan = free
        if now > self._killed_at + KILL_SECONDS:
            self._dying.clear()
        self._dying = {pid: size for pid, size in self._dying.items() if not _is_gone(pid)}
        if (short := coming - free - sum(self._dying.values())) > 0:
            self._relieve(short, limit, now)

    def _scan(self, now: float) -> None:
        began = time.thread_time()
        owners = {pid: each for each in self._workers if (pid := each.pid())}
        found = {process.pid: process for process in scan_trees(self._host, self._node.roots)}
        found |= {process.pid: process for process in scan_trees(self._host, list(owners.keys() - found.keys()))}
        self._processes = list(found.values())
        sizes: dict[WorkerMemory, dict[int, int]] = {each: {} for each in self._workers}
        for pid, parent, pages, shared_pages in self._processes:
            if owner := owners.get(pid):
                owner.mapped_bytes = max(owner.mapped_bytes, shared_pages * mmap.PAGESIZE)
            if (owner := owner or owners.get(parent)) and pages:
                owners[pid] = owner
                sizes[owner][pid] = (pages if self._node.counts_shared else pages - shared_pages) * mmap.PAGESIZE
        self._blame_kernels_kills(sizes, now)
        for each, by_process in sizes.items():
            each.sizes = by_process
            each.peak_bytes = max(each.peak_bytes, each.held_bytes)
        self._next_scan = now + (time.thread_time() - began) / SCAN_SHARE

    def _blame_kernels_kills(self, sizes: dict[WorkerMemory, dict[int, int]], now: float) -> None:
        """The kernel counts its kills, but does not say whom it took. It takes the largest process that it can."""
        if (kills := self._counter.read()) > self._kills:
            self._kills, self._kernel_killed_at = kills, now
        if now > self._kernel_killed_at + KILL_SECONDS:
            self._explained = max(self._explained, self._kills)  # it was none of the workers'
        if self._kills <= self._explained:
            return
        alive = [each for each in self._workers if not each.ran_out]
        largest = max((size for each in alive for size in each.sizes.values()), default=0)
        gone = [(size, each) for each in alive for pid, size in each.sizes.items() if pid not in sizes[each]]
        for size, each in sorted(gone, key=lambda pair: -pair[0])[: self._kills - self._explained]:
            if size >= largest / 2:
                self._explained, each.has_lost_a_program = self._explained + 1, True
                self._end_task(each, now)

    def _relieve(self, short_bytes: int, limit: Limit, now: float) -> None:
        busy = [each for each in self._workers if each.is_busy and not each.ran_out]
        if sum(each.held_bytes for each in self._workers) < limit.margin_bytes:
            return  # others have filled it
        if self._retire_idle(short_bytes, now - IDLE_SECONDS) and short_bytes < limit.margin_bytes / 2:
            return
        while short_bytes > (limit.margin_bytes / 2 if len(busy) == 1 else 0):
            candidates = [
                Candidate(each.held_bytes, each.expected_bytes, now - each.since, each.may_rerun) for each in busy
            ]
            if (index := choose_victim(candidates, short_bytes, limit.ends_everything)) is None:
                return
            short_bytes -= busy[index].held_bytes
            self._end_task(busy.pop(index), now)

    def _end_task(self, worker: WorkerMemory, now: float) -> None:
        if worker.is_busy:
            worker.ran_out, self._killed_at = True, now
            self._dying |= worker.sizes
            _kill(worker.pid(), worker.sizes)

    def _tell(self, free_bytes: int, limit: Limit) -> None:
        """Tell the driver what the workers hold, if that has changed much. Idle ones can give theirs back."""
        room = free_bytes + sum(each.held_bytes for each in self._workers)
        busy = {number: each for number, each in enumerate(self._workers) if each.is_busy}
        change = sum(abs(each.held_bytes - each.told_bytes) for each in busy.values())
        if max(change, abs(room - self._told_room_bytes)) > NEWS_SHARE * limit.limit_bytes and busy and not self._dying:
            self._told_room_bytes = room
            for each in busy.values():
                each.told_bytes = each.held_bytes
            others = max(limit.limit_bytes - limit.margin_bytes - room, 0) if limit is not self._node.limits[0] else 0
            self._on_usage(MemoryUsage(max(room, 1), {number: it.told_bytes for number, it in busy.items()}, others))


def _kill(worker_pid: int | None, programs: Iterable[int]) -> None:
    """Kill the worker first, or its task would go on when a program of its ends."""
    for pid in (*([worker_pid, -worker_pid] if worker_pid else ()), *programs):
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
