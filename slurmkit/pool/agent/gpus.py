"""Dividing a node's GPUs among its workers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from slurmkit.context import STEP, Place
from slurmkit.errors import BadValueError
from slurmkit.host.hardware import count_usable, gpu_device_files
from slurmkit.notation.devices import NO_DEVICES, device_ids, device_lists

CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
# On an AMD GPU, these count within what ROCR_VISIBLE_DEVICES leaves. Only AMD's runtime reads the first.
_WITHIN_ROCR = (HIP, CUDA, "GPU_DEVICE_ORDINAL")


def workers_per_gpu(per_worker: float | None) -> int:
    return max(int(1 / per_worker + 1e-6), 1) if per_worker else 1


def workers_for_gpus(gpus: int, per_worker: float) -> int:
    """How many workers so many GPUs serve."""
    return gpus // math.ceil(per_worker) * workers_per_gpu(per_worker)


def too_many_gpus(per_worker: float, whose: str, most: int, fix: str = "") -> BadValueError:
    has = "no GPU" if not most else "1 GPU" if most == 1 else f"{most} GPUs"
    fix = fix or "Ask Slurm for more with --gres=gpu:N, or lower it"
    return BadValueError(f"gpus_per_worker={per_worker:g} cannot be met: {whose} has {has}. {fix}")


def own_indexes(gpus: int, per_worker: float, worker: int) -> tuple[int, ...]:
    """Return which of so many GPUs are a worker's. Those that share take them in turn, so that few use them all."""
    count = math.ceil(per_worker)
    first = worker % max(gpus // count, 1) * count if count else 0
    return tuple(range(first, first + count))


def device_variables(ids: Mapping[str, list[str]], is_amd: bool, indexes: Sequence[int]) -> dict[str, str]:
    """Return the value of each variable for a process that is to see only the GPUs at these indexes."""
    if not indexes:
        return dict(NO_DEVICES)
    ids, count = dict(ids), len(indexes)
    inner = [name for name in _WITHIN_ROCR if name in ids and ROCR in ids and (is_amd or name == HIP)]
    if inner:
        outer = {str(index): device for index, device in enumerate(ids[ROCR])}
        chosen = min((ids.pop(name) for name in inner), key=len)
        if all(index in outer for index in chosen):  # if not, they repeat its ids, as Slurm's do by default
            ids[ROCR] = [outer[index] for index in chosen]
    values = {name: ",".join(devices[index] for index in indexes) for name, devices in ids.items()}
    return values | dict.fromkeys(inner, ",".join(map(str, range(count))))


def find_devices(place: Place, gpus: int) -> tuple[dict[str, list[str]], bool]:
    """The ids of this process's GPUs by variable, and whether they are AMD's."""
    cards = gpu_device_files(place.host)
    is_amd = any("/dri/" in card for card in cards)
    if lists := device_lists(place.own.environ):
        return {name: device_ids(text) for name, text in lists.items()}, is_amd
    # A runtime numbers from 0 those that it may open. Where it may open other jobs' too, only Slurm knows ours.
    granted = device_ids(place.job.text("SLURM_STEP_GPUS" if place.context == STEP else "SLURM_JOB_GPUS"))
    ids = granted if len(granted) >= gpus and count_usable(cards) > gpus else list(map(str, range(gpus)))
    return dict.fromkeys([ROCR] if is_amd else [CUDA] if cards else [CUDA, "ZE_AFFINITY_MASK"], ids), is_amd
