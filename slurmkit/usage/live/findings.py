"""When a job deserves a remark. What could not be measured never does."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from slurmkit.findings import Finding
from slurmkit.model.job import Job
from slurmkit.notation.cpulist import format_cpu_list
from slurmkit.notation.sizes import format_bytes
from slurmkit.usage.live.gpus import GpuRow
from slurmkit.usage.live.measurements import JobUsage

IDLE_BELOW_CPUS = 0.05
CROWDED = 1.5  # runnable threads for each CPU
UNDERUSED = 0.25  # of what was granted
LEAST_UNUSED_CPUS, LEAST_UNUSED_BYTES = 4, 8 << 30
MEMORY_SETTLES_SECONDS = 600  # a younger job may still be loading its data
IDLE_GPU_PERCENT = 1
# The names of programs that start work on other nodes begin like this.
_LAUNCHERS = ("srun", "ssh", "rsh", "mpi", "orte", "prte", "hydra", "pdsh", "clush", "charmrun")


def is_working(usage: JobUsage) -> bool:
    """A thread that waits for a CPU on a crowded node is not idle."""
    return (usage.busy_cpus or 0) >= IDLE_BELOW_CPUS or bool(usage.runnable_threads) or bool(usage.active)


def _is_idle(usage: JobUsage) -> bool:
    return usage.steady and not usage.has_hidden and usage.busy_cpus is not None and not is_working(usage)


def _has_processes(usage: JobUsage) -> bool:
    """Tell whether the job has any process beyond the one `sleep` that holds the extern step open."""
    return usage.has_unlisted or [step for _, step in usage.pids] not in ([], ["extern"])


def idle(usage: JobUsage, seconds: float) -> Finding | None:
    if not _is_idle(usage):
        return None
    if not _has_processes(usage):
        return Finding("idle", "holds CPUs on this node, but has no process here")
    return Finding("idle", f"used under {IDLE_BELOW_CPUS:.0%} of one CPU in the last {seconds:.0f} s")


def _unused_cpus(usage: JobUsage, granted: int) -> str | None:
    """An idle job has a finding of its own."""
    if not usage.steady or usage.has_hidden or usage.busy_cpus is None or not is_working(usage):
        return None
    wanted = max(usage.busy_cpus, usage.runnable_threads or 0)
    if wanted >= UNDERUSED * granted or granted - wanted < LEAST_UNUSED_CPUS:
        return None
    return f"keeps {usage.busy_cpus:.1f} of its {granted} CPUs busy"


def _unused_memory(usage: JobUsage, granted: int | None) -> str | None:
    """The peak counts with its page cache, which may hide need."""
    peak = usage.memory.peak_with_cache_bytes if usage.memory else None
    if peak is None or not granted or (usage.age_seconds or 0) < MEMORY_SETTLES_SECONDS:
        return None
    if peak >= UNDERUSED * granted or granted - peak < LEAST_UNUSED_BYTES:
        return None
    return f"has never used more than {format_bytes(peak)} of its {format_bytes(granted)}"


def underused(usage: JobUsage, cpus: int, memory_bytes: int | None) -> Finding | None:
    """Remark on a job that uses little of its grant. `cpus` and `memory_bytes` are what it was granted on this node."""
    parts = [part for part in (_unused_cpus(usage, cpus), _unused_memory(usage, memory_bytes)) if part]
    return Finding("underused", f"{', and '.join(parts)}; see `slurmkit usage`") if parts else None


def idle_gpu(usage: JobUsage, gpus: Sequence[GpuRow], seconds: float) -> Finding | None:
    percents = [gpu.utilization_percent for gpu in gpus if gpu.utilization_percent is not None]
    count = sum(percent < IDLE_GPU_PERCENT for percent in percents)
    if not usage.steady or not count:
        return None
    which = "its GPU" if len(gpus) == 1 else f"{count} of its {len(gpus)} GPUs"
    return Finding("idle_gpu", f"left {which} idle in the last {seconds:.0f} s")


def oversubscribed(usage: JobUsage, granted: int, machine: int) -> Finding | None:
    """Remark on a job with more busy threads than CPUs.

    `granted` and `machine` are counts of CPUs; `granted` is 0 if unknown.
    """
    threads = usage.runnable_threads or 0
    if granted and threads >= CROWDED * granted:
        return Finding("oversubscribed", f"{threads} threads want to run on {granted} CPUs; see `slurmkit env`")
    if granted and (usage.busy_cpus or 0) >= CROWDED * granted:
        return Finding("oversubscribed", f"keeps {usage.busy_cpus:.1f} CPUs busy, but was given {granted}")
    bound = {cpu for thread in usage.active for cpu in thread.affinity}
    if 0 < len(bound) < min(granted, machine) and min(threads, len(usage.active)) >= CROWDED * len(bound):
        where = f"Linux CPUs {format_cpu_list(bound)}, {len(bound)} of the job's {granted}"
        return Finding("oversubscribed", f"{threads} threads are bound to {where}; check --cpu-bind")
    return None


def stray(usage: JobUsage, cpus: Collection[int]) -> Finding | None:
    """Where Slurm binds nothing, every job roams the node, and only one that pins itself elsewhere is at fault."""
    own = set(cpus)
    bound = bool(usage.cpuset) or any(affinity and own.issuperset(affinity) for affinity in usage.task_affinities)
    strays = [
        thread
        for thread in usage.active
        # Its affinity must agree: a thread that was moved in a moment ago last ran elsewhere.
        if thread.cpu not in own and thread.cpu in thread.affinity and (bound or not own.issubset(thread.affinity))
    ]
    if not own or not strays:
        return None
    pids = sorted({thread.pid for thread in strays})
    who = f"PID {pids[0]} runs" if len(pids) == 1 else f"PID {pids[0]} and {len(pids) - 1} more run"
    return Finding("stray", f"{who} on Linux CPUs {format_cpu_list(t.cpu for t in strays)}, which are not the job's")


def single_node(job: Job, usages: Mapping[str, JobUsage]) -> Finding | None:
    """Remark on a job that works on only one of its nodes. `usages` has those of the job's nodes that were measured."""
    count = len(job.nodes)
    if count < 2:
        return None
    if len(usages) == count:
        used = [node for node, usage in usages.items() if is_working(usage)]
        used = used or [node for node, usage in usages.items() if _has_processes(usage)]
        if len(used) == 1 and all(_is_idle(usage) for node, usage in usages.items() if node != used[0]):
            return Finding("single_node", f"uses only {used[0]} of its {count} nodes; start the work with srun")
        return None
    # From the batch host alone: whatever runs elsewhere was started, and is waited for, by something here.
    usage = usages.get(job.batch_host or "")
    if not usage or usage.has_hidden or not usage.steady or {s for _, s in usage.pids} - {"extern"} != {"batch"}:
        return None
    if any(process.name.startswith(_LAUNCHERS) for process in usage.processes):
        return None
    if any(is_working(other) for other in usages.values() if other is not usage):
        return None
    return Finding("single_node", f"has {count} nodes, but its script on {job.batch_host} starts nothing on the others")
