"""How many GPUs this process may use."""

from __future__ import annotations

from slurmkit.context.place import SALLOC, STEP, Place, here
from slurmkit.host.hardware import usable_gpus
from slurmkit.notation import whole_number
from slurmkit.notation.devices import VISIBLE_DEVICES, count_devices
from slurmkit.sizing.cpus import decide

TYPE_CHECKING = False
if TYPE_CHECKING:
    from slurmkit.sizing.cpus import Bound

_PARTS_OF_GPUS = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")


def _per_task(place: Place) -> int | None:
    """--gpus-per-task, which 20.11 exports but does not bind."""
    counts = [whole_number(item.rpartition(":")[2]) for item in place.job.text("SLURM_GPUS_PER_TASK").split(",")]
    return sum(count for count in counts if count) or None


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
    ids = "SLURM_STEP_GPUS" if place.context == STEP else "SLURM_JOB_GPUS"
    if visible and (count := count_devices(job.text(ids))):
        return "slurm", count, ids
    if job.text("SLURM_TASK_PID") or (job.text("SLURMD_NODENAME") and not visible):
        for name in visible:
            if count_devices(job.text(name)):
                job.ignore(name, "Slurm granted no GPU here")
        return "slurm", 0, "no GPU was granted here"
    return None


def gpu_bounds(place: Place) -> list[Bound]:
    bounds = [granted] if (granted := granted_gpus(place)) else []
    visible = {name: place.own.text(name) for name in VISIBLE_DEVICES if name in place.own.environ}
    if place.context == STEP and not place.job.text("SLURM_GPUS_ON_NODE") and (count := _per_task(place)):
        bounds.append(("task", count, "SLURM_GPUS_PER_TASK"))
    bounds += [("visible", count_devices(text), name) for name, text in visible.items()]
    usable = usable_gpus(place.host)
    # One device file can hold several MIG instances.
    if usable is not None and not (usable and any("MIG-" in text for text in visible.values())):
        bounds.append(("devices", usable, "the GPU device files that this process may open"))
    return bounds or [("devices", 0, "there are no GPU device files")]


def gpus() -> int:
    """How many GPUs this process may use. Never raises, and loads no driver."""
    try:
        return decide(gpu_bounds(here()))[1]
    except Exception:  # as in cpus()
        return 0
