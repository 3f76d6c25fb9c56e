"""How many GPUs this process may use."""

from __future__ import annotations

from slurmkit.context import SALLOC, STEP, Place, here
from slurmkit.host.hardware import count_usable, gpu_device_files, may_use_mig
from slurmkit.notation.devices import VISIBLE_DEVICES, count_devices, device_ids, device_lists
from slurmkit.notation.gres import count_typed_gpus
from slurmkit.sizing.cpus import Bound, decide

_PARTS_OF_GPUS = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")


def _ids_variable(place: Place) -> str:
    return "SLURM_STEP_GPUS" if place.context == STEP else "SLURM_JOB_GPUS"


def granted_gpus(place: Place) -> Bound | None:
    """What Slurm gave the batch script or the whole step on this node. None if the variables cannot tell."""
    job = place.job
    if place.context == SALLOC:
        return "slurm", 0, "this salloc shell is not inside the job, whose GPUs only srun reaches"
    if (count := job.number("SLURM_GPUS_ON_NODE", least=0)) is not None:
        return "slurm", count, "SLURM_GPUS_ON_NODE"
    if any(name in job.environ for name in _PARTS_OF_GPUS):
        return None
    visible = [name for name in VISIBLE_DEVICES if name in job.environ]
    # 20.11 has only these ids. Later releases leave inherited ones behind, but clear the visible devices.
    ids = _ids_variable(place)
    if visible and (count := count_devices(job.text(ids))):
        return "slurm", count, ids
    if job.text("SLURM_TASK_PID") or (job.text("SLURMD_NODENAME") and not visible):
        for name in visible:
            if count_devices(job.text(name)):
                job.ignore(name, "Slurm granted no GPU here")
        return "slurm", 0, "no GPU was granted here"
    return None


def _cards_are_split(place: Place, cards: int, granted: Bound | None, visible: dict[str, str]) -> bool:
    """Tell whether MIG is on, under which the device file of one card stands for several GPUs."""
    more_than_exist = granted is not None and granted[1] > cards
    return more_than_exist or any("MIG-" in text for text in visible.values()) or may_use_mig(place.host)


def granted_numbers(place: Place) -> list[str]:
    """The numbers by which this process may name its GPUs. Empty if it has none, or if that cannot be told."""
    granted, cards = granted_gpus(place), gpu_device_files(place.host)
    if not granted or not granted[1] or _cards_are_split(place, len(cards), granted, device_lists(place.own.environ)):
        return []
    ids, usable = device_ids(place.job.text(_ids_variable(place))), count_usable(cards)
    if usable < len(cards) or usable <= granted[1]:  # a cgroup or a container hides the rest, and these count from 0
        return [str(number) for number in range(usable)]
    return ids if all(map(str.isdigit, ids)) else []


def gpu_bounds(place: Place) -> list[Bound]:
    granted, visible = granted_gpus(place), device_lists(place.own.environ)
    bounds = [granted] if granted else []
    per_task = count_typed_gpus(place.job.text("SLURM_GPUS_PER_TASK"))
    if place.context == STEP and per_task and not place.job.text("SLURM_GPUS_ON_NODE"):
        bounds.append(("task", per_task, "SLURM_GPUS_PER_TASK"))  # which 20.11 exports but does not bind
    bounds += [("visible", count_devices(text), name) for name, text in visible.items()]
    if cards := gpu_device_files(place.host):
        usable = count_usable(cards)
        if not (usable and bounds and _cards_are_split(place, len(cards), granted, visible)):
            bounds.append(("devices", usable, "the GPU device files that this process may open"))
    return bounds or [("devices", 0, "there are no GPU device files")]


def gpus() -> int:
    """How many GPUs this process may use. Never raises, and loads no driver."""
    try:
        return decide(gpu_bounds(here()))[1]
    except Exception:  # as in cpus()
        return 0
