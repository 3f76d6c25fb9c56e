"""A running job's totals: what it was granted, and what its nodes show of its use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from slurmkit.context import Place
from slurmkit.model.advice import Measurement
from slurmkit.model.job import Job
from slurmkit.notation.gres import gpu_indices
from slurmkit.notation.sizes import MIB, format_bytes
from slurmkit.notation.times import real_limit
from slurmkit.sizing.gpus import granted_gpus
from slurmkit.sizing.memory import memory_bounds
from slurmkit.usage.live.gpus import gpus_of_job
from slurmkit.usage.live.measurements import JobUsage, NodeUsage
from slurmkit.usage.totals.report import CONTROLLER, NodeTotals, Totals

NOTABLE = 1.1  # the upper bound on the peak is worth a remark from this much above the estimate
_LASTING_STEPS = {"batch", "extern", "interactive"}  # a node forgets a job's counters with the job's last step there


class NodeGrant(NamedTuple):
    cpus: int | None = None
    memory_bytes: int | None = None
    gres: str = ""


class Grant(NamedTuple):
    totals: Totals  # with nothing measured yet
    by_node: Mapping[str, NodeGrant]
    job: Job | None


def _gpus(job: Job) -> int:
    """Count the job's GPUs.

    Only a site with accounting lists them among the totals, and only a job on its nodes has a layout.
    """
    held = sum(len(gpu_indices(layout.gres)) for layout in job.layout.values())
    asked = job.requested.gres.get("gpu") or job.requested.gres_per_node.get("gpu", 0) * len(job.nodes)
    return job.granted.gpus or held or asked


def from_controller(job: Job) -> Grant:
    totals = Totals(
        job_id=job.job_id,
        display_id=job.display_id,
        name=job.name,
        user=job.user,
        state=job.state,
        source=CONTROLLER,
        nodes=len(job.nodes),
        cpus=job.total_cpus or None,
        gpus=_gpus(job),
        elapsed_seconds=int(job.elapsed.total_seconds()) if job.elapsed is not None and job.nodes else None,
        time_limit_seconds=real_limit(job.time_limit.total_seconds()) if job.time_limit else None,
        memory_bytes=job.granted.mib_per_node * MIB or None,
        cluster=job.cluster,
    )
    even = NodeGrant(job.total_cpus // max(len(job.nodes), 1), totals.memory_bytes)
    by_node = dict.fromkeys(job.nodes, even)
    for node, layout in job.layout.items():
        # A layout lists every thread of its cores, also where Slurm counts a core as one CPU.
        share = len(layout.slurm_cpu_ids) / (sum(len(other.slurm_cpu_ids) for other in job.layout.values()) or 1)
        by_node[node] = NodeGrant(round(share * job.total_cpus) or even.cpus, layout.memory_bytes or None, layout.gres)
    return Grant(totals, by_node, job)


def first_limit_seconds(place: Place) -> int | None:
    """The time limit that this job started with, which Slurm tells it from 23.02."""
    start, end = place.job.number("SLURM_JOB_START_TIME"), place.job.number("SLURM_JOB_END_TIME")
    return real_limit(end - start) if start and end else None


def from_variables(job_id: int, place: Place, now: datetime) -> Grant:
    """Read the grant from the job's variables, for when the controller does not answer."""
    job = place.job
    start = job.number("SLURM_JOB_START_TIME")
    nodes, gpus = job.number("SLURM_JOB_NUM_NODES") or 1, granted_gpus(place)
    memory_bytes = next((value for source, value, _ in memory_bounds(place) if source == "slurm"), None)
    totals = Totals(
        job_id=job_id,
        display_id=str(job_id),
        name=job.text("SLURM_JOB_NAME") or None,
        user=job.text("SLURM_JOB_USER") or None,
        state=None,
        source=CONTROLLER,
        nodes=nodes,
        cpus=sum(count * repeats for count, repeats in job.runs("SLURM_JOB_CPUS_PER_NODE")) or None,
        gpus=gpus[1] if gpus and nodes == 1 else None,
        elapsed_seconds=start and max(int(now.timestamp()) - start, 0),
        time_limit_seconds=first_limit_seconds(place),
        memory_bytes=memory_bytes,
    )
    return Grant(totals, {place.node(): NodeGrant(place.job_cpus_here(), memory_bytes)}, None)


def job_on(node: str, job_id: int, usage: NodeUsage) -> JobUsage | None:
    return next((job for job in usage.jobs if job.job_id == job_id and job.node in (node, None) and job.pids), None)


def _cpu_seconds(used: JobUsage) -> float | None:
    return used.process_cpu_seconds if used.cpu_seconds is None else used.cpu_seconds


def _add_cpus(totals: Totals, seen: Mapping[str, JobUsage]) -> None:
    seconds = [seconds for used in seen.values() if (seconds := _cpu_seconds(used)) is not None]
    if len(seconds) < totals.nodes:
        totals.measured["cpu"] = f"It could be read on {len(seconds)} of {totals.nodes} nodes."
        return
    totals.cpu_seconds = round(sum(seconds), 3)
    if all(used.cpu_seconds is not None for used in seen.values()):
        totals.measured["cpu"] = "The job's cgroup counted it."
    else:
        totals.cpu_is_lower_bound = True
        totals.measured["cpu"] = "No cgroup counts it, so it is a lower bound: it lacks the steps that have ended."


def _add_memory(totals: Totals, grant: Grant, seen: Mapping[str, JobUsage]) -> None:
    memories = {node: used.memory for node, used in seen.items() if used.memory}
    if not memories:
        resident = max((sum(p.rss_bytes for p in used.processes) for used in seen.values()), default=0)
        now = f" Its processes have {format_bytes(resident)} now." if resident else ""
        totals.measured["memory"] = f"No cgroup keeps its peak.{now}" if seen else "No node could be read."
        return
    node, memory = max(memories.items(), key=lambda item: item[1].peak_bytes or item[1].held_bytes)
    totals.memory_bytes, totals.cache_bytes = grant.by_node[node].memory_bytes, memory.cache_bytes
    if memory.peak_bytes is None:
        totals.measured["memory"] = f"This kernel keeps no peak. The job has {format_bytes(memory.held_bytes)} now."
        return
    most = max(max(other.peak_with_cache_bytes or 0, other.held_bytes) for other in memories.values())
    totals.peak_memory_bytes, totals.peak_memory_at_most_bytes = memory.peak_bytes, most
    totals.measured["memory"] = f"It is the cgroup's peak, less {format_bytes(memory.cache_bytes)} of page cache."
    if most > NOTABLE * memory.peak_bytes:
        totals.notes.append(
            f"If its page cache came after the peak or held a mapped file, it needed up to {format_bytes(most)}."
        )


def _is_whole(used: JobUsage) -> bool:
    return any(step in _LASTING_STEPS for _, step in used.pids)


def measure(
    grant: Grant, usages: Mapping[str, NodeUsage], source: str, slurms_gpus: Mapping[str, int]
) -> tuple[Totals, bool]:
    """Return the totals, and whether the counters cover every node since the job began.

    `slurms_gpus` is how many GPUs Slurm schedules on each node.
    """
    found = {node: job_on(node, grant.totals.job_id, usage) for node, usage in usages.items() if node in grant.by_node}
    seen = {node: used for node, used in found.items() if used}
    totals = replace(grant.totals, source=source, notes=list(grant.totals.notes))
    if totals.elapsed_seconds is None:
        totals.elapsed_seconds = round(max((used.age_seconds or 0 for used in seen.values()), default=0)) or None
    _add_cpus(totals, seen)
    _add_memory(totals, grant, seen)
    for node, granted in grant.by_node.items():
        used = seen.get(node)
        peak = used.memory.peak_bytes if used and used.memory else None
        totals.by_node.append(NodeTotals(node, granted.cpus, used and _cpu_seconds(used), granted.memory_bytes, peak))
        if used:
            totals.gpu_use += gpus_of_job(granted.gres, used, usages[node], slurms_gpus.get(node))
    if 0 < len(seen) < totals.nodes:
        totals.notes.append(f"Only {len(seen)} of its {totals.nodes} nodes could be measured.")
    if usages and not seen:
        totals.notes.append(
            "A node has figures only while a step runs there. Ask during one, or once the job has ended."
        )
    if partial := [node for node, used in seen.items() if not _is_whole(used)]:
        others = f" and {len(partial) - 1} more" if partial[1:] else ""
        totals.notes.append(f"On {partial[0]}{others}, the figures start when the steps that run there now did.")
    has_counters = all(used.cpu_seconds is not None or used.memory for used in seen.values())
    return totals, len(seen) == totals.nodes and not partial and has_counters


def run_so_far(
    totals: Totals, grant: Grant, here: JobUsage | None, first_limit: int | None, *, is_whole: bool, failed: bool
) -> Measurement | None:
    """Measure the run as if the job ended now, as it does after an EXIT trap.

    Only the controller can say that it was not stopped. `first_limit` is the time limit that it started with.
    """
    if not grant.job or totals.elapsed_seconds is None:
        return None
    job, limit = grant.job, totals.time_limit_seconds
    is_stopped = totals.state != "RUNNING"
    out_of_time = job.reason == "TimeLimit" or bool(is_stopped and limit and totals.elapsed_seconds >= limit)
    if first_limit and not out_of_time:  # the next job will start with that too
        limit = min(first_limit, limit or first_limit)
    request = job.requested
    is_per_cpu, tasks = not request.mib_per_node or bool(request.mib_per_gpu), request.tasks
    # Next time, Slurm may put more of its tasks on one node.
    may_be_repacked = totals.nodes > 1 and not request.tasks_per_node
    run = Measurement(
        elapsed_seconds=totals.elapsed_seconds,
        limit_seconds=limit,
        out_of_memory=bool(here and here.oom_kills),
        out_of_time=out_of_time,
        cut_short=not out_of_time and (failed or is_stopped or any(job.steps_exit_code)),
        restarted=job.restarts > 0,
        memory_is_per_cpu=is_per_cpu,
        memory_is_divided=tasks != 1 and (is_per_cpu or may_be_repacked),
        mib_per_cpu=request.mib_per_cpu or None,
        cpus=totals.cpus,
        used_gpus=any(gpu.utilization_percent for gpu in totals.gpu_use),
        signal_seconds=None,
    )
    if not is_whole:
        return run
    run = run._replace(
        memory_bytes=totals.memory_bytes,
        peak_bytes=totals.peak_memory_bytes,
        most_bytes=totals.peak_memory_at_most_bytes,
    )
    if not here or here.cpu_seconds is None or totals.cpu_seconds is None:
        return run
    return run._replace(
        tasks=tasks,
        cpus_per_task=request.cpus_per_task,
        cpu_milliseconds=round(1000 * totals.cpu_seconds),
    )
