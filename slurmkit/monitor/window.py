"""From a few censuses in a row to what each job used between the first and the last."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from slurmkit.host import Host
from slurmkit.host.scan import Task
from slurmkit.host.topology import read_sockets
from slurmkit.monitor.census import Census, take_census
from slurmkit.monitor.cgroups import Footprint
from slurmkit.monitor.usage import ActiveThread, JobUsage, Process, Usage
from slurmkit.notation.cpulist import parse_cpu_list

REFRESH_SECONDS = 2.0
ACTIVE = 0.1  # the part of a CPU from which a thread, or a process outside any job, is worth a look
RUNNABLE = b"R"
Sighting = tuple[Census, Footprint]


def read_affinity(host: Host, pid: int, tid: int = 0) -> list[int]:
    status = host.read(f"/proc/{pid}/task/{tid}/status" if tid else f"/proc/{pid}/status")
    listed = parse_cpu_list(status.rpartition("\nCpus_allowed_list:")[2].partition("\n")[0])
    return list(listed) or host.affinity(tid or pid)  # hidepid does not stop the system call


def _threads(census: Census, pid: int) -> list[Task]:
    return census.threads.get(pid) or [census.processes[pid]]


def ticks_used(before: Census, after: Census) -> dict[int, int]:
    """For each process now: its own CPU time, and that of its children that ended, such as a build's compilers."""

    def survivor(process: Task) -> bool:
        now = after.processes.get(process.pid)
        return now is not None and now.start_ticks == process.start_ticks

    # A child hands its parent all of its time, and some of that was used before this window.
    earlier: dict[int, int] = {}
    for process in before.processes.values():
        heir: Task | None = process
        for _ in range(64):
            if not heir or survivor(heir):
                break
            heir = before.processes.get(heir.parent)
        if heir and heir is not process:
            earlier[heir.pid] = earlier.get(heir.pid, 0) + process.ticks + process.children_ticks
    used = {}
    for pid, process in after.processes.items():
        own, children = process.ticks, process.children_ticks
        if (old := before.processes.get(pid)) and old.start_ticks == process.start_ticks:
            own, children = own - old.ticks, children - old.children_ticks - earlier.get(pid, 0)
        used[pid] = max(own, 0) + max(children, 0)
    return used


class Window:
    """`observer` is the PID that does the measuring, whose own work must not make a job look busy."""

    def __init__(self, host: Host, censuses: Sequence[Census], observer: int) -> None:
        self.host, self.censuses, self.observer = host, censuses, observer
        self.first, self.last = censuses[0], censuses[-1]
        self.seconds = self.last.clock - self.first.clock
        self.ticks_per_second, self.page_bytes = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
        self.used = ticks_used(self.first, self.last)

    def _cpus(self, ticks: float) -> float:
        return ticks / self.ticks_per_second / self.seconds

    def _process(self, pid: int, step: str | None) -> Process:
        task = self.last.processes[pid]
        cpus = sorted({thread.cpu for thread in _threads(self.last, pid)})
        times = round(self._cpus(self.used[pid]), 2), task.ticks / self.ticks_per_second
        name, state = task.name.decode(errors="surrogateescape"), task.state.decode("latin-1")
        return Process(pid, step, name, task.uid, state, task.threads, cpus, *times, task.rss_pages * self.page_bytes)

    def _active(self, pids: Iterable[int]) -> Iterator[ActiveThread]:
        for pid in pids:
            before = {t.tid: t for t in _threads(self.first, pid)} if pid in self.first.processes else {}
            for thread in _threads(self.last, pid):
                old = before.get(thread.tid)
                if old and (old.state == thread.state == RUNNABLE or self._cpus(thread.ticks - old.ticks) >= ACTIVE):
                    yield ActiveThread(pid, thread.cpu, read_affinity(self.host, pid, thread.tid))

    def _runnable(self, census: Census, footprint: Footprint) -> int:
        pids = (pid for pid in footprint.steps if pid in census.processes and pid != self.observer)
        return sum(thread.state == RUNNABLE for pid in pids for thread in _threads(census, pid))

    def _counted(self, sightings: list[Sighting]) -> float | None:
        """By the job's cgroup, which misses nothing that ran in it, and which hidepid does not hide."""
        (first, old), (last, new) = sightings[0], sightings[-1]
        if first is last or old.cpu_microseconds is None or new.cpu_microseconds is None:
            return None
        if self.observer in new.daemons or self.observer in new.steps:
            return None
        lasting = new.daemons & first.processes.keys() & last.processes.keys()
        daemons = sum(last.processes[pid].ticks - first.processes[pid].ticks for pid in lasting) / self.ticks_per_second
        return max((new.cpu_microseconds - old.cpu_microseconds) / 1e6 - daemons, 0) / (last.clock - first.clock)

    def _job(self, sightings: list[Sighting]) -> JobUsage:
        census, footprint = sightings[-1]
        names = footprint.node, footprint.job_id, footprint.sluid
        if census is not self.last:
            return JobUsage(*names, busy_cpus=None, runnable_threads=None, steady=False)
        steps = footprint.steps
        seen = sorted(steps.keys() & census.processes.keys())
        # The extern step always holds one `sleep` of root's.
        hidden = footprint.has_unlisted or [steps[pid] for pid in steps.keys() - seen] not in ([], ["extern"])
        measured = [pid for pid in seen if pid != self.observer]
        counted = self._counted(sightings)
        summed = None if hidden else self._cpus(sum(self.used[pid] for pid in measured))
        busy = max((cpus for cpus in (counted, summed) if cpus is not None), default=None)
        same_steps = all({*f.steps.values()} == {*steps.values()} for _, f in sightings)
        owners = (census.processes[pid].uid for pid in seen)
        tasks = [pid for pid in seen if census.processes[pid].parent not in steps and steps[pid] != "extern"]
        memory = footprint.memory
        shared = max(memory.shared_bytes, 0) if memory else 0
        return JobUsage(
            *names,
            user_id=max(owners, default=None) if footprint.user_id is None else footprint.user_id,
            cpuset=footprint.cpuset,
            step_cpusets=list(footprint.step_cpusets.items()),
            pids=sorted(steps.items()),
            processes=[self._process(pid, steps[pid]) for pid in seen],
            active=list(self._active(measured)),
            task_affinities=[] if footprint.cpuset else [read_affinity(self.host, pid) for pid in tasks],
            busy_cpus=None if busy is None else round(busy, 2),
            runnable_threads=None if hidden else statistics.median_low(self._runnable(*s) for s in sightings),
            memory=(memory.anonymous_bytes, shared, max(memory.file_bytes - shared, 0)) if memory else (None,) * 3,
            has_hidden=hidden,
            has_unlisted=footprint.has_unlisted,
            steady=len(sightings) == len(self.censuses) and (counted is not None or same_steps),
        )

    def _load(self) -> Iterator[tuple[int, float]]:
        for cpu, (busy, total) in self.last.cpu_ticks.items():
            old_busy, old_total = self.first.cpu_ticks.get(cpu, (busy, total))
            if total > old_total:
                yield cpu, round(min(max((busy - old_busy) / (total - old_total), 0), 1), 2)

    def usage(self) -> Usage:
        sightings: dict[object, list[Sighting]] = {}
        for census in self.censuses:
            for footprint in census.footprints:
                sightings.setdefault(footprint.key, []).append((census, footprint))
        last = self.last
        outside = last.processes.keys() - {self.observer} - {p for f in last.footprints for p in (*f.steps, *f.daemons)}
        lasting = sorted(outside & self.first.processes.keys())
        own_ticks = {pid: last.processes[pid].ticks - self.first.processes[pid].ticks for pid in lasting}
        return Usage(
            hostname=self.host.hostname(),
            nodes=sorted(last.nodes),
            seconds=round(self.seconds, 2),
            since=time.time() - (time.monotonic() - self.first.clock),
            sockets=read_sockets(self.host),
            load=list(self._load()),
            jobs=[self._job(seen) for seen in sightings.values()],
            outside=[self._process(pid, None) for pid in lasting if self._cpus(own_ticks[pid]) >= ACTIVE],
            sees_slurm=last.sees_slurm,
            sees_all_jobs=last.sees_all_jobs,
            strange_cgroups=last.strange_cgroups,
        )


def _leave_out_step(census: Census, observer: int) -> None:
    """A probe's step is ours and not the job's."""
    if owner := census.owner(observer):
        for footprint in census.footprints:
            if footprint.key[1] == owner[0].key[1]:
                ours = {pid for pid, step in footprint.steps.items() if step == owner[1]}
                footprint.steps = {pid: step for pid, step in footprint.steps.items() if pid not in ours}
                footprint.daemons |= ours


def watch(
    host: Host, seconds: float, stopped: Callable[[float], bool], *, once: bool, own_step: bool = False
) -> Iterator[Usage]:
    """Usage over the last `seconds`, or over as many as have passed. `stopped` waits, and says whether to stop."""
    censuses: list[Census] = []
    while True:
        began = time.monotonic()
        censuses.append(take_census(host))
        if own_step:
            _leave_out_step(censuses[-1], os.getpid())
        # Three at least, so that one odd moment does not decide how many threads want to run.
        while len(censuses) > 3 and censuses[-1].clock - censuses[1].clock >= seconds:
            del censuses[0]
        if len(censuses) >= 3:
            yield Window(host, censuses, os.getpid()).usage()
            if once:
                return
        pause = seconds / 2 if once else min(seconds / 2, REFRESH_SECONDS if len(censuses) > 2 else REFRESH_SECONDS / 2)
        # However many processes there are, leave the node's jobs at least half of this CPU.
        if stopped(max(pause, time.monotonic() - began)):
            return
