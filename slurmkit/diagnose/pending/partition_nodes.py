"""One partition's nodes as they are for one job: which it may use, and what they have free for it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.pending import fit, reservations
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.slurm.capacity import NodeCapacity, Reservation
from slurmkit.slurm.job_details import JobDetails, NodeRequest
from slurmkit.slurm.scontrol import Partition


def request_on(job: JobDetails, nodes: Sequence[NodeCapacity], select_type_parameters: str) -> NodeRequest:
    """Where Slurm grants whole cores, --mem-per-cpu counts for each of their threads."""
    if job.limits_its_threads or not re.search(r"CR_(Core|Socket)(_Memory)?\b", select_type_parameters, re.I):
        return job.request
    return replace(job.request, cpus_per_core=min((node.cpus_per_core for node in nodes), default=1))


class PartitionNodes:
    """`own` is the reservation that the job asked for."""

    def __init__(self, job: JobDetails, partition: Partition, own: Reservation | None, cluster: Cluster) -> None:
        self.partition, self._user = partition, job.job.user
        names = [name for name in expand_hostlist(partition.nodes) if not own or name in own.nodes]
        self.all = [cluster.nodes[name] for name in names if name in cluster.nodes]
        self.are_all_in_sight = len(self.all) == len(names)  # older releases hide cloud nodes that are off
        self.up = [node for node in self.all if not node.trouble]
        self.in_the_way = [] if own else reservations.in_the_way(job, cluster.reservations, names, cluster.now)
        self.upcoming = [one for one in self.in_the_way if one.start > cluster.now]
        reserved = {name for reservation in self.in_the_way for name in reservation.nodes}
        self.usable = [node for node in self.up if node.name not in reserved]
        self.request = request_on(job, self.all, cluster.setting("SelectTypeParameters"))
        if partition.gives_whole_nodes:  # Slurm then shows every job as if it had asked with --exclusive
            self.request = replace(self.request, exclusive=False)

    def is_another_users(self, node: NodeCapacity) -> bool:
        return node.owner not in ("", self._user)

    def whole(self, nodes: Sequence[NodeCapacity]) -> list[fit.Room]:
        return [fit.whole(node, self.partition.max_cpus_per_node) for node in nodes]

    def free(self, nodes: Sequence[NodeCapacity]) -> list[fit.Room]:
        rooms = []
        for node in nodes:
            is_taken = self.is_another_users(node) or (self.partition.gives_whole_nodes and node.used_cpus)
            rooms.append(fit.free(node)._replace(cpus=0) if is_taken else fit.free(node))
        return rooms
