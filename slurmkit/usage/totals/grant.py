"""What a job that is on its nodes was granted, by the controller or by the job's own variables."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from slurmkit.context import Place
from slurmkit.notation.gres import gpu_indices
from slurmkit.notation.sizes import MIB
from slurmkit.notation.times import real_limit
from slurmkit.notation.tres import gpus_in, mib_per_node
from slurmkit.sizing.gpus import granted_gpus
from slurmkit.sizing.memory import memory_bounds
from slurmkit.slurm.job_details import JobDetails
from slurmkit.usage.totals.record import CONTROLLER, Totals


class NodeGrant(NamedTuple):
    cpus: int | None = None
    memory_bytes: int | None = None
    gres: str = ""


class Grant(NamedTuple):
    totals: Totals  # with nothing measured yet
    by_node: Mapping[str, NodeGrant]
    details: JobDetails | None


def _gpus(details: JobDetails) -> int:
    """Only a site with accounting lists them as a TRES, and only a job on its nodes has a layout."""
    held = sum(len(gpu_indices(layout.gres)) for layout in details.job.layout.values())
    asked = details.request.gres.get("gpu") or details.request.gres_per_node.get("gpu", 0) * len(details.job.nodes)
    return gpus_in(details.granted_tres) or held or asked


def from_controller(details: JobDetails) -> Grant:
    job, tres = details.job, details.granted_tres
    elapsed, mib = details.duration("RunTime"), mib_per_node(tres)
    totals = Totals(
        job_id=job.job_id,
        display_id=details.name,
        name=job.name,
        user=job.user,
        state=job.state,
        source=CONTROLLER,
        nodes=len(job.nodes),
        cpus=job.total_cpus or None,
        gpus=_gpus(details),
        elapsed_seconds=int(elapsed.total_seconds()) if elapsed is not None and job.nodes else None,
        time_limit_seconds=real_limit(job.time_limit.total_seconds()) if job.time_limit else None,
        memory_bytes=mib and mib * MIB,
    )
    even = NodeGrant(job.total_cpus // max(len(job.nodes), 1), totals.memory_bytes)
    by_node = dict.fromkeys(job.nodes, even)
    for node, layout in job.layout.items():
        # A layout lists every thread of its cores, also where Slurm counts a core as one CPU.
        share = len(layout.slurm_cpu_ids) / (sum(len(other.slurm_cpu_ids) for other in job.layout.values()) or 1)
        by_node[node] = NodeGrant(round(share * job.total_cpus) or even.cpus, layout.memory_bytes or None, layout.gres)
    return Grant(totals, by_node, details)


def from_variables(job_id: int, place: Place, now: datetime) -> Grant:
    """For when the controller does not answer."""
    job = place.job
    start, end = job.number("SLURM_JOB_START_TIME"), job.number("SLURM_JOB_END_TIME")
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
        time_limit_seconds=real_limit(end - start) if start and end else None,
        memory_bytes=memory_bytes,
    )
    return Grant(totals, {place.node(): NodeGrant(place.job_cpus_here(), memory_bytes)}, None)
