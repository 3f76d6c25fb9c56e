"""Which sizes of worker job a cluster can give, and how a pool's workers are divided among the sizes that it needs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from slurmkit.errors import SlurmCommandError
from slurmkit.model.resources import Node, Partition
from slurmkit.notation.sizes import MIB
from slurmkit.pool.request import Size, why_too_large
from slurmkit.slurm.controller import connect
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

Key = TypeVar("Key", bound=Hashable)


class NodeSizes(NamedTuple):
    """What a job could have on each node. Both lists are empty if the controller does not tell."""

    possible: list[Size]
    usual: list[Size]  # those of the partition that the job gets, unless a rule of the site's moves it
    whose: str

    @classmethod
    def of(cls, nodes: Sequence[Node], partitions: Sequence[Partition], named: Collection[str]) -> NodeSizes:
        def sizes(chosen: Sequence[Partition]) -> list[Size]:
            return list({_size_in(node, each) for each in chosen for node in nodes if each.name in node.partitions})

        if named:
            found = sizes([each for each in partitions if each.name in named])
            return cls(found, found, f"a node of partition {','.join(named)}")
        return cls(sizes(partitions), sizes([each for each in partitions if each.is_default]), "a node of this cluster")

    @classmethod
    def read(cls, named: Collection[str]) -> NodeSizes:
        try:
            controller = connect(timeout=BRIEF_TIMEOUT_SECONDS)
            return cls.of(controller.nodes(), controller.partitions(), named)
        except SlurmCommandError:  # sbatch will say what is too much
            return cls([], [], "")

    def why_never(self, size: Size) -> str:
        return why_too_large(size, self.possible, self.whose, "Lower it, or name another partition in sbatch=")

    def doubled(self, memory_bytes: int, size: Size) -> int | None:
        """Return twice the memory, or as much as a node for such a job has. None if it has no more."""
        for nodes in (self.usual, self.possible):
            fitting = (node for node in nodes if node.holds(size._replace(memory_bytes=None)))
            if (most := max((node.memory_bytes or 0 for node in fitting), default=0)) > memory_bytes:
                return min(2 * memory_bytes, most)
        return None if self.possible else 2 * memory_bytes


def _size_in(node: Node, partition: Partition) -> Size:
    mib = min(node.mib, partition.max_mib_per_node or node.mib)
    return Size(min(node.cpus, partition.max_cpus_per_node or node.cpus), mib * MIB, node.gres.get("gpu", 0))


def divide_workers(wanted: Mapping[Key, int], per_job: Mapping[Key, int], max_workers: int) -> dict[Key, int]:
    """Return how many jobs each size may have. They are dealt in turn, so that no size waits for all of another."""
    if sum(count * per_job[key] for key, count in wanted.items()) <= max_workers:
        return dict(wanted)
    if len(wanted) == 1:
        return {key: max_workers // per_job[key] for key in wanted}
    jobs = dict.fromkeys(wanted, 0)
    while short := [key for key in wanted if jobs[key] < wanted[key] and per_job[key] <= max_workers]:
        for key in short:
            if per_job[key] <= max_workers:
                jobs[key] += 1
                max_workers -= per_job[key]
    return jobs
