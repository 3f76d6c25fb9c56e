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


def _by_index(indices: list[int], gpus: Sequence[GpuUse], in_use: list[GpuUse]) -> list[GpuUse]:
    """Find the GPUs that have Slurm's indices, on a node where Slurm has every GPU.

    Slurm counts in NVML's order with AutoDetect, and otherwise by device file. Empty if that leaves a doubt.
    """
    readings = [[order[index] for index in indices] for order in (gpus, sorted(gpus, key=lambda gpu: gpu.minor))]
    possible = [reading for reading in readings if all(gpu in reading for gpu in in_use)] or readings
    return possible[0] if len({frozenset(gpu.minor for gpu in reading) for reading in possible}) == 1 else []


def gpus_of_job(gres: str, used: JobUsage, node: NodeUsage, slurms_count: int | None) -> list[GpuRow]:
    """Return a row for each GPU that `gres` grants on this node.

    `slurms_count` is how many Slurm schedules there. Its indices skip a card that gres.conf leaves out.
    """
    indices = gpu_indices(gres)
    count = len(indices) or count_gres_gpus(gres)
    pids, others = {pid for pid, _ in used.pids}, {pid for job in node.jobs if job != used for pid, _ in job.pids}
    in_use = [gpu for gpu in node.gpus if pids.intersection(gpu.pids)]
    if any(gpu.is_split for gpu in node.gpus):  # Slurm then counts instances, and NVML gives them no utilization
        known = []
    elif indices and slurms_count == len(node.gpus) and slurms_count >= max(node.gpu_device_files, max(indices) + 1):
        known = _by_index(indices, node.gpus, in_use)
    elif used.has_observer and len(node.gpus) <= count and len(node.gpus) < node.gpu_device_files:
        known = list(node.gpus)  # a cgroup hides those that are not this job's
    else:
        known = [gpu for gpu in in_use if others.isdisjoint(gpu.pids)] if len(in_use) <= count else []
    if len(known) == len(indices):
        rows = [_row(index, gpu) for index, gpu in zip(indices, known)]
    elif known:
        rows = [_row(None, gpu) for gpu in known]
    else:
        rows = [GpuRow(index) for index in indices]
    return rows + [GpuRow(None)] * (count - len(rows))
