"""The most time and memory that a job may ask for where it ran. More than that would wait for ever, or be refused."""

from __future__ import annotations

from datetime import timedelta

from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.pending.limits import caps_on_each_job
from slurmkit.model.job import Job


def longest_time(job: Job, cluster: Cluster) -> timedelta | None:
    times = [partition.max_time for partition in cluster.partitions_of(job)]
    times += [timedelta(minutes=cap.allowed) for cap in caps_on_each_job(job, cluster) if cap.field == "MaxWallPJ"]
    # A job that had more than a limit allows has a QOS or a reservation that lifts it.
    return min((time for time in times if time and time >= (job.time_limit or time)), default=None)


def most_memory(job: Job, cluster: Cluster) -> int | None:
    """In MiB on a node."""
    amounts = [partition.max_mib_per_node for partition in cluster.partitions_of(job)]
    nodes = cluster.nodes_if_spare().values()
    amounts.append(max((node.mib for node in nodes if job.partition in node.partitions), default=None))
    for cap in caps_on_each_job(job, cluster):
        if cap.resource == "mem" and cap.field in ("MaxTRESPJ", "MaxTRESPN"):
            amounts.append(cap.allowed // (job.granted.nodes if cap.field == "MaxTRESPJ" else 1))
    return min((mib for mib in amounts if mib and mib >= job.granted.mib_per_node), default=None)


def largest_node(cluster: Cluster) -> int | None:
    """In MiB. None if that is not known, as for a node that has Slurm's default RealMemory of 1."""
    sizes = [node.installed_mib for node in cluster.nodes_if_spare().values()]
    return max(sizes) if min(sizes, default=0) > 1 else None
