"""What a machine's jobs did over a window of time. This is what a probe sends back from another node."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from slurmkit.host.nvml import GpuUse
from slurmkit.host.processes import Cgroup
from slurmkit.host.topology import Sockets

FORMAT = 3  # of `encode`; a node's slurmkit may be another release than the viewer's


class Memory(NamedTuple):
    anonymous_bytes: int
    shared_bytes: int
    cache_bytes: int  # what the kernel can drop at no cost to the job
    peak_with_cache_bytes: int | None  # old kernels keep no peak in cgroup v2
    mapped_bytes: int = 0  # of files that it has mapped or locked
    swap_bytes: int = 0

    @property
    def held_bytes(self) -> int:
        return self.anonymous_bytes + self.shared_bytes + self.mapped_bytes + self.swap_bytes

    @property
    def peak_bytes(self) -> int | None:
        """The kernel's peak, less the cache that it has now. It is too low if the cache grew after the peak."""
        if self.peak_with_cache_bytes is None:
            return None
        return max(self.peak_with_cache_bytes - self.cache_bytes, self.held_bytes)


def split_memory(group: Cgroup) -> Memory:
    shared = max(group.shared_bytes, 0)
    peak = None if group.peak_bytes < 0 else group.peak_bytes
    files = max(group.file_bytes - shared, 0)
    mapped = min(max(group.mapped_bytes, 0), files)
    cache = files - mapped + max(group.slab_bytes, 0)
    return Memory(group.anonymous_bytes, shared, cache, peak, mapped, max(group.swap_bytes, 0))


class ProcessUsage(NamedTuple):
    pid: int
    step: str | None
    name: str
    user_id: int
    state: str
    threads: int
    last_cpus: list[int]  # the Linux CPUs that its threads last ran on
    busy_cpus: float | None
    cpu_seconds: float
    rss_bytes: int


class ActiveThread(NamedTuple):
    pid: int
    cpu: int
    affinity: list[int]


class JobUsage(NamedTuple):
    """The defaults are for a job with no process."""

    node: str | None
    job_id: int | None
    sluid: str | None = None
    user_id: int | None = None
    cpuset: Sequence[int] = ()
    step_cpusets: Sequence[tuple[str, Sequence[int]]] = ()
    pids: Sequence[tuple[int, str | None]] = ()
    processes: Sequence[ProcessUsage] = ()
    active: Sequence[ActiveThread] = ()
    task_affinities: Sequence[list[int]] = ()
    busy_cpus: float | None = 0.0
    runnable_threads: int | None = 0
    memory: Memory | None = None
    has_hidden: bool = False  # `processes` lacks some
    has_unlisted: bool = False  # so does `pids`
    steady: bool = True  # it was measured for the whole window, and no CPU time can have been missed
    cpu_seconds: float | None = None  # by its cgroup, since that was made
    process_cpu_seconds: float | None = None  # of its processes, and the children that they waited for
    age_seconds: float | None = None  # of its oldest process
    oom_kills: int = 0
    has_observer: bool = False  # the measuring was done from inside it


class NodeUsage(NamedTuple):
    hostname: str
    nodes: list[str]
    seconds: float
    since: float  # when the window began, in seconds since 1970
    sockets: Sockets
    load: list[tuple[int, float]]  # each Linux CPU with the part of the window in which it was busy
    jobs: list[JobUsage]
    outside: list[ProcessUsage]  # busy, and in no job
    sees_slurm: bool
    sees_all_jobs: bool
    strange_cgroups: list[str]
    gpus: Sequence[GpuUse] = ()  # those that NVML shows the observer, in its order
    gpu_device_files: int = 0


def encode(usage: NodeUsage) -> str:
    return json.dumps([FORMAT, *usage], separators=(",", ":"))


def decode(text: str) -> NodeUsage:
    """Raises ValueError for anything but what this release's `encode` writes."""
    try:
        version, *fields = json.loads(text)
        if version != FORMAT:
            raise ValueError("it has another release of slurmkit")
        usage = NodeUsage(*fields)
        jobs = [
            job._replace(
                processes=[ProcessUsage(*p) for p in job.processes],
                active=[ActiveThread(*t) for t in job.active],
                memory=job.memory and Memory(*job.memory),
            )
            for job in map(JobUsage._make, usage.jobs)
        ]
        outside = [ProcessUsage(*process) for process in usage.outside]
        return usage._replace(jobs=jobs, outside=outside, gpus=[GpuUse(*gpu) for gpu in usage.gpus])
    except (TypeError, json.JSONDecodeError):
        raise ValueError("its answer was damaged") from None
