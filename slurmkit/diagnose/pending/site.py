"""What the site makes of a request. Slurm's record does not tell a default from an option that the user gave."""

from __future__ import annotations

from dataclasses import replace

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.commands import update
from slurmkit.diagnose.pending.wait import Wait
from slurmkit.model.job import Job
from slurmkit.model.next_steps import Next
from slurmkit.model.resources import Partition
from slurmkit.model.shape import Shape
from slurmkit.notation import whole_number


def _default_memory(partition: Partition, cluster: Cluster) -> tuple[int, int]:
    """The MiB for each node and for each CPU that a job gets if it names none. A partition's hide the cluster's."""
    if partition.default_mib_per_node or partition.default_mib_per_cpu:
        return partition.default_mib_per_node or 0, partition.default_mib_per_cpu or 0
    return whole_number(cluster.setting("DefMemPerNode")) or 0, whole_number(cluster.setting("DefMemPerCPU")) or 0


def as_scheduled(request: Shape, partition: Partition, cluster: Cluster) -> Shape:
    """The request with only what the user chose, and what Slurm counts in that partition."""
    has_memory_by_gpu = request.gpus and (partition.has_default_for_gpus or cluster.setting("DefMemPerGPU"))
    if request.wants_all_memory and (has_memory_by_gpu or not cluster.schedules_memory(partition)):
        request = replace(request, wants_all_memory=False)
    if partition.gives_whole_nodes:  # Slurm then shows every job as if it had asked with --exclusive
        request = replace(request, exclusive=False)
    return request


def _memory_for_its_cpus(job: Job, partition: Partition, cluster: Cluster) -> str:
    """Its CPUs' share of the node that has least for each, or a blank to fill in if the nodes cannot be read."""
    nodes = [node for node in cluster.nodes_if_spare().values() if partition.name in node.partitions and node.cpus]
    cpus = max(job.requested.cpus_per_node, job.requested.cpus // job.requested.nodes)
    return str(min((node.mib * min(cpus, node.cpus) // node.cpus for node in nodes), default="MEGABYTES"))


def add_defaults(wait: Wait, job: Job, cluster: Cluster) -> None:
    """Say where the site gives the job more than it asked for, if that may be why it waits."""
    resource = wait.limit.resource if wait.limit else None
    is_about_room = job.why.family in ("resources", "priority", "unavailable_nodes") and wait.kind in (
        "resources",
        "priority",
    )
    if not (is_about_room or resource in ("mem", "cpu", "billing")) or not (known := cluster.partitions_of(job)):
        return
    if all(one.gives_whole_nodes for one in known):
        wait.causes.append("whole_nodes")
        names = words.listed([one.name for one in known])
        wait.outlook = f"Partition {names} gives only whole nodes, whatever a job asks for. {wait.said_outlook}"
        return
    partition, request = known[0], as_scheduled(job.requested, known[0], cluster)
    if resource == "cpu" or not cluster.schedules_memory(partition) or not cluster.knows_settings:
        return
    per_node, per_cpu = _default_memory(partition, cluster)
    if request.wants_all_memory and not (per_node or per_cpu):
        wait.causes.append("default_memory")
        wait.outlook = f"This site gives all the memory of a node to a job that names no amount. {wait.said_outlook}"
        setting = f"MinMemoryNode={_memory_for_its_cpus(job, partition, cluster)}"
        wait.next_steps.insert(0, Next.NAME_MEMORY(command=update(job.display_id, setting)))
    elif (per_node or per_cpu) and (request.mib_per_node, request.mib_per_cpu) == (per_node, per_cpu):
        each = f"{words.memory(per_node or per_cpu)} for each {'node' if per_node else 'CPU'}"
        wait.evidence += [f"Its memory, {each}, is the site's default."] if "memory" in wait.because else []
