"""Which of a node's GPUs are a job's. Slurm numbers them as gres.conf does, which need not be as NVML does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from slurmkit.host.nvml import GpuUse
from slurmkit.notation.gres import count_gres_gpus, gpu_indices
from slurmkit.usage.live.measurements import JobUsage, NodeUsage


@dataclass(frozen=True)
class GpuRow:
    index: int | None  # Slurm's
    uuid: str | None = None
    name: str | None = None
    utilization_percent: float | None = None
    memory_used_bytes: int | None = None
    memory_bytes: int | None = None


def _row(index: int | None, gpu: GpuUse) -> GpuRow:
    return GpuRow(index, gpu.uuid, gpu.name, gpu.utilization_percent, gpu.memory_used_bytes, gpu.memory_bytes)


def _by_index(indices: list[int], gpus: Sequence[GpuUse], in_use: list[GpuUse]) -> list[GpuUse] | None:
    """Find the GPUs that have Slurm's indices.

    Slurm counts in NVML's order with AutoDetect, and otherwise by device file. None if that leaves a doubt.
    """
    if not indices or max(indices) >= len(gpus):
        return None
    readings = [[order[index] for index in indices] for order in (gpus, sorted(gpus, key=lambda gpu: gpu.minor))]
    possible = [reading for reading in readings if all(gpu in reading for gpu in in_use)]
    return possible[0] if len({frozenset(gpu.minor for gpu in reading) for reading in possible}) == 1 else None


def gpus_of_job(gres: str, used: JobUsage, node: NodeUsage) -> list[GpuRow]:
    """Return a row for each GPU that `gres` grants on this node."""
    indices = gpu_indices(gres)
    count = len(indices) or count_gres_gpus(gres)
    pids = {pid for pid, _ in used.pids}
    known = [gpu for gpu in node.gpus if pids.intersection(gpu.pids)]
    if any(gpu.is_split for gpu in node.gpus):  # Slurm then counts instances, and NVML gives them no utilization
        known = []
    elif len(node.gpus) >= node.gpu_device_files:
        known = _by_index(indices, node.gpus, known) or known
    elif used.has_observer:  # a cgroup hides the GPUs that are not this job's
        known = list(node.gpus)
    if len(known) == len(indices):
        rows = [_row(index, gpu) for index, gpu in zip(indices, known)]
    elif known:
        rows = [_row(None, gpu) for gpu in known[:count]]
    else:
        rows = [GpuRow(index) for index in indices]
    return rows + [GpuRow(None)] * (count - len(rows))
