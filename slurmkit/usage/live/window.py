"""From a few snapshots in a row to what each job used between the first and the last."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from slurmkit.host import Host
from slurmkit.host.hardware import gpu_device_files
from slurmkit.host.nvml import SHORTEST_READING_SECONDS, GpuUse, gpu_reader, read_utilization
from slurmkit.host.processes import Process
from slurmkit.host.topology import read_sockets
from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.usage.live.measurements import ActiveThread, JobUsage, NodeUsage, ProcessUsage, split_memory
from slurmkit.usage.live.snapshot import JobOnNode, NodeSnapshot, take_snapshot

REFRESH_SECONDS = 2.0
ACTIVE = 0.1  # the part of a CPU from which a thread, or a process outside any job, is worth a look
RUNNABLE = b"R"
Sample = tuple[NodeSnapshot, JobOnNode]


def read_affinity(host: Host, pid: int, tid: int = 0) -> list[int]:
    status = host.read(f"/proc/{pid}/task/{tid}/status" if tid else f"/proc/{pid}/status")
    listed = parse_cpu_list(status.rpartition("\nCpus_allowed_list:")[2].partition("\n")[0])
    return list(listed) or host.affinity(tid or pid)  # hidepid does not stop the system call


def _threads(snapshot: NodeSnapshot, pid: int) -> list[Process]:
    return snapshot.threads.get(pid) or [snapshot.processes[pid]]


def ticks_used(before: NodeSnapshot, after: NodeSnapshot) -> dict[int, int]:
    """Count each process's CPU time, with that of its children that ended, such as a build's compilers."""

    def survivor(process: Process) -> bool:
        now = after.processes.get(process.pid)
        return now is not None and now.start_ticks == process.start_ticks

    # A child hands its parent all of its time, and some of that was used before this window.
    earlier: dict[int, int] = {}
    for process in before.processes.values():
        heir: Process | None = process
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

    def __init__(self, host: Host, snapshots: Sequence[NodeSnapshot], observer: int) -> None:
        self.host, self.snapshots, self.observer = host, snapshots, observer
        self.first, self.last = snapshots[0], snapshots[-1]
        self.seconds = self.last.clock - self.first.clock
        self.ticks_per_second, self.page_bytes = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
        self.used = ticks_used(self.first, self.last)

    def _cpus(self, ticks: float) -> float:
        return ticks / self.ticks_per_second / self.seconds

    def _process(self, pid: int, step: str | None) -> ProcessUsage:
        process = self.last.processes[pid]
        cpus = sorted({thread.cpu for thread in _threads(self.last, pid)})
        times = round(self._cpus(self.used[pid]), 2), process.ticks / self.ticks_per_second
        name, state = process.name.decode(errors="surrogateescape"), process.state.decode("latin-1")
        return ProcessUsage(
            pid, step, name, process.uid, state, process.threads, cpus, *times, process.rss_pages * self.page_bytes
        )

    def _active(self, pids: Iterable[int]) -> Iterator[ActiveThread]:
        for pid in pids:
            before = {t.tid: t for t in _threads(self.first, pid)} if pid in self.first.processes else {}
            for thread in _threads(self.last, pid):
                old = before.get(thread.tid)
                if old and (old.state == thread.state == RUNNABLE or self._cpus(thread.ticks - old.ticks) >= ACTIVE):
                    yield ActiveThread(pid, thread.cpu, read_affinity(self.host, pid, thread.tid))

    def _runnable(self, snapshot: NodeSnapshot, job: JobOnNode) -> int:
        pids = (pid for pid in job.steps if pid in snapshot.processes and pid != self.observer)
        return sum(thread.state == RUNNABLE for pid in pids for thread in _threads(snapshot, pid))

    def _counted(self, samples: list[Sample]) -> float | None:
        """Count the CPU use by the job's cgroup, which misses nothing and which hidepid does not hide."""
        (first, old), (last, new) = samples[0], samples[-1]
        if first is last or old.cpu_microseconds is None or new.cpu_microseconds is None:
            return None
        if self.observer in new.daemons or self.observer in new.steps:
            return None
        lasting = new.daemons & first.processes.keys() & last.processes.keys()
        daemons = sum(last.processes[pid].ticks - first.processes[pid].ticks for pid in lasting) / self.ticks_per_second
        return max((new.cpu_microseconds - old.cpu_microseconds) / 1e6 - daemons, 0) / (last.clock - first.clock)

    def _age(self, processes: list[Process]) -> float | None:
        if not processes:
            return None
        began = min(process.start_ticks for process in processes) / self.ticks_per_second
        return time.clock_gettime(time.CLOCK_BOOTTIME) - began

    def _gpus(self) -> Iterator[GpuUse]:
        """Yield each GPU with the mean of the window's readings."""
        readings = [reading for snapshot in self.snapshots[1:] for reading in snapshot.gpu_readings]
        for gpu in self.last.gpus:
            percents = [reading[gpu.minor] for reading in readings if gpu.minor in reading]
            yield gpu._replace(utilization_percent=round(statistics.fmean(percents), 1) if percents else None)

    def _job(self, samples: list[Sample]) -> JobUsage:
        snapshot, job = samples[-1]
        names = job.node, job.job_id, job.sluid
        if snapshot is not self.last:
            return JobUsage(*names, busy_cpus=None, runnable_threads=None, steady=False)
        steps = job.steps
        seen = sorted(steps.keys() & snapshot.processes.keys())
        # The extern step always holds one `sleep` of root's.
        hidden = job.has_unlisted or [steps[pid] for pid in steps.keys() - seen] not in ([], ["extern"])
        measured = [pid for pid in seen if pid != self.observer]
        counted = self._counted(samples)
        summed = None if hidden else self._cpus(sum(self.used[pid] for pid in measured))
        busy = max((cpus for cpus in (counted, summed) if cpus is not None), default=None)
        same_steps = all({*j.steps.values()} == {*steps.values()} for _, j in samples)
        owners = (snapshot.processes[pid].uid for pid in seen)
        tasks = [pid for pid in seen if snapshot.processes[pid].parent not in steps and steps[pid] != "extern"]
        processes = [snapshot.processes[pid] for pid in seen]
        ticks = sum(p.ticks + p.children_ticks for p in processes if p.pid != self.observer)
        has_observer = self.observer in job.daemons or self.observer in steps
        own_seconds = time.process_time() if has_observer else 0
        return JobUsage(
            *names,
            user_id=max(owners, default=None) if job.user_id is None else job.user_id,
            cpuset=job.cpuset,
            step_cpusets=list(job.step_cpusets.items()),
            pids=sorted(steps.items()),
            processes=[self._process(pid, steps[pid]) for pid in seen],
            active=list(self._active(measured)),
            task_affinities=[] if job.cpuset else [read_affinity(self.host, pid) for pid in tasks],
            busy_cpus=None if busy is None else round(busy, 2),
            runnable_threads=None if hidden else statistics.median_low(self._runnable(*s) for s in samples),
            memory=job.memory and split_memory(job.memory),
            has_hidden=hidden,
            has_unlisted=job.has_unlisted,
            steady=len(samples) == len(self.snapshots) and (counted is not None or same_steps),
            cpu_seconds=None if job.cpu_microseconds is None else max(job.cpu_microseconds / 1e6 - own_seconds, 0),
            process_cpu_seconds=None if hidden else ticks / self.ticks_per_second,
            age_seconds=self._age(processes),
            oom_kills=job.oom_kills,
            has_observer=has_observer,
        )

    def _load(self) -> Iterator[tuple[int, float]]:
        for cpu, (busy, total) in self.last.cpu_ticks.items():
            old_busy, old_total = self.first.cpu_ticks.get(cpu, (busy, total))
            if total > old_total:
                yield cpu, round(min(max((busy - old_busy) / (total - old_total), 0), 1), 2)

    def usage(self) -> NodeUsage:
        samples: dict[object, list[Sample]] = {}
        for snapshot in self.snapshots:
            for job in snapshot.jobs:
                samples.setdefault(job.key, []).append((snapshot, job))
        last = self.last
        outside = last.processes.keys() - {self.observer} - {p for j in last.jobs for p in (*j.steps, *j.daemons)}
        lasting = sorted(outside & self.first.processes.keys())
        own_ticks = {pid: last.processes[pid].ticks - self.first.processes[pid].ticks for pid in lasting}
        return NodeUsage(
            hostname=self.host.hostname(),
            nodes=sorted(last.nodes),
            seconds=round(self.seconds, 2),
            since=time.time() - (time.monotonic() - self.first.clock),
            sockets=read_sockets(self.host),
            load=list(self._load()),
            jobs=[self._job(seen) for seen in samples.values()],
            outside=[self._process(pid, None) for pid in lasting if self._cpus(own_ticks[pid]) >= ACTIVE],
            sees_slurm=last.sees_slurm,
            sees_all_jobs=last.sees_all_jobs,
            strange_cgroups=last.strange_cgroups,
            gpus=list(self._gpus()),
            gpu_device_files=len(gpu_device_files(self.host)),
        )


def _leave_out_step(snapshot: NodeSnapshot, observer: int) -> None:
    """A probe's step is ours and not the job's."""
    if owner := snapshot.owner(observer):
        for job in snapshot.jobs:
            if job.key[1] == owner[0].key[1]:
                ours = {pid for pid, step in job.steps.items() if step == owner[1]}
                job.steps = {pid: step for pid, step in job.steps.items() if pid not in ours}
                job.daemons |= ours


def _wait_reading_gpus(
    seconds: float, stopped: Callable[[float], bool | None], readings: list[dict[int, float]]
) -> bool:
    """Wait as `stopped` does, and read the GPUs so often that no work falls between two readings."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        if stopped(min(left, 0.9 * SHORTEST_READING_SECONDS)):
            return True
        readings.append(read_utilization())
    return False


def watch(
    host: Host, seconds: float, stopped: Callable[[float], bool | None], *, once: bool, own_step: bool = False
) -> Iterator[NodeUsage]:
    """The usage over the last `seconds`, or over as many as have passed. `stopped` waits, and says whether to stop."""
    snapshots: list[NodeSnapshot] = []
    readings: list[dict[int, float]] = []
    with gpu_reader() as read_gpus:
        while True:
            began = time.monotonic()
            snapshots.append(take_snapshot(host))
            snapshots[-1].gpus, snapshots[-1].gpu_readings, readings = read_gpus(), readings, []
            if own_step:
                _leave_out_step(snapshots[-1], os.getpid())
            # Three at least, so that one odd moment does not decide how many threads want to run.
            while len(snapshots) > 3 and snapshots[-1].clock - snapshots[1].clock >= seconds:
                del snapshots[0]
            if len(snapshots) >= 3:
                yield Window(host, snapshots, os.getpid()).usage()
                if once:
                    return
            longest = REFRESH_SECONDS if len(snapshots) > 2 else REFRESH_SECONDS / 2
            pause = seconds / 2 if once else min(seconds / 2, longest)
            # However many processes there are, leave the node's jobs at least half of this CPU.
            pause = max(pause, time.monotonic() - began)
            if _wait_reading_gpus(pause, stopped, readings) if snapshots[-1].gpus else stopped(pause):
                return
