"""How many GPUs this process may use, and which of them a rank is to use."""

from slurmkit.context import NONE, SALLOC, STEP, Place, here
from slurmkit.context.ranks import on_this_node
from slurmkit.host.hardware import count_usable, gpu_device_files, may_use_mig
from slurmkit.notation import whole_number
from slurmkit.notation.devices import OF_THE_NODE, VISIBLE_DEVICES, count_devices, device_ids, device_lists
from slurmkit.sizing.cpus import Bound, decide

_PARTS_OF_GPUS = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_BINDINGS = ("SLURM_TRES_BIND", "SLURM_GPU_BIND", "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU")


def _ids_variable(place: Place) -> str:
    return "SLURM_STEP_GPUS" if place.context == STEP else "SLURM_JOB_GPUS"


def granted_gpus(place: Place) -> "Bound | None":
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


def _cards_are_split(place: Place, cards: int, granted: "Bound | None", visible: dict[str, str]) -> bool:
    """Tell whether MIG is on, under which the device file of one card stands for several GPUs."""
    more_than_exist = granted is not None and granted[1] > cards
    return more_than_exist or any("MIG-" in text for text in visible.values()) or may_use_mig(place.host)


def granted_numbers(place: Place) -> list[str]:
    """The numbers by which this process may name its GPUs. Empty if it has none, or if that cannot be told."""
    place = on_this_node(place)
    granted, cards = granted_gpus(place), gpu_device_files(place.host)
    if not granted or not granted[1] or _cards_are_split(place, len(cards), granted, device_lists(place.own.environ)):
        return []
    ids, usable = device_ids(place.job.text(_ids_variable(place))), count_usable(cards)
    if usable < len(cards) or usable <= granted[1]:  # a cgroup or a container hides the rest, and these count from 0
        return [str(number) for number in range(usable)]
    return ids if all(map(str.isdigit, ids)) else []


def _reachable_bounds(place: Place) -> list[Bound]:
    granted, visible = granted_gpus(place), device_lists(place.own.environ)
    bounds = [granted] if granted else []
    bounds += [("visible", count_devices(text), name) for name, text in visible.items()]
    if cards := gpu_device_files(place.host):
        usable = count_usable(cards)
        if not (usable and bounds and _cards_are_split(place, len(cards), granted, visible)):
            bounds.append(("devices", usable, "the GPU device files that this process may open"))
    return bounds or [("devices", 0, "there are no GPU device files")]


def gpu_bounds(place: Place) -> list[Bound]:
    place = on_this_node(place)
    bounds, asked = _reachable_bounds(place), place.job.text("SLURM_GPUS_PER_TASK")
    if place.context == STEP and asked and not place.job.text("SLURM_GPUS_ON_NODE"):
        from slurmkit.notation.gres import count_typed_gpus  # slow to import

        if per_task := count_typed_gpus(asked):  # which 20.11 exports but does not bind
            bounds.insert(int(bounds[0][0] == "slurm"), ("task", per_task, "SLURM_GPUS_PER_TASK"))
    return bounds


def _own_devices(place: Place) -> list[int]:
    """List the numbers by which a program here reaches the GPUs that were granted."""
    if not (count := decide(_reachable_bounds(place))[1]):
        return []
    granted, visible = granted_numbers(place), device_lists(place.own.environ)
    if not visible:
        return [int(number) for number in granted or range(count)]
    name = min(visible, key=lambda name: count_devices(visible[name]))
    if not granted or name not in OF_THE_NODE or len(set(visible.values())) > 1:
        return list(range(count))
    return [index for index, one in enumerate(device_ids(visible[name])) if one in granted or not one.isdigit()]


def _socket_of_mask(place: Place, mask: str) -> str:
    bits = int(mask, 16)
    return place.host.read(f"/sys/devices/system/cpu/cpu{(bits & -bits).bit_length() - 1}/topology/physical_package_id")


def _turn_among_sharers(place: Place, local_rank: int, devices: int) -> int:
    """Count the tasks before this one on its node that --gpu-bind gives the same GPUs."""
    binding = place.job.text("SLURM_TRES_BIND")
    groups: list[str] = []  # by local rank
    if "mask_gpu:" in binding:
        for item in binding.partition("mask_gpu:")[2].partition("+")[0].split(","):
            mask, _, times = item.partition("*")
            groups += [mask.lower().removeprefix("0x").lstrip("0")] * min(whole_number(times) or 1, local_rank + 1)
    elif 1 < devices < (place.job.number("SLURM_GPUS_ON_NODE") or 0):  # `closest`, which 22.05 does not export
        masks = place.job.text("SLURM_CPU_BIND_LIST").split(",")
        groups = [_socket_of_mask(place, mask) for mask in masks if mask.startswith("0x")]
    if not groups:
        return local_rank
    return sum(groups[earlier % len(groups)] == groups[local_rank % len(groups)] for earlier in range(local_rank))


def devices_of_this_node(place: Place) -> dict[str, str]:
    """Return Slurm's own value of each list of devices that mpirun has brought here from another node."""
    slurms = {} if (local := on_this_node(place)) is place else device_lists(local.job.environ)
    ours = {name: set(device_ids(text)) for name, text in device_lists(place.own.environ).items()}
    return {name: text for name, text in slurms.items() if not ours.get(name, set()) <= set(device_ids(text))}


def is_grant_unknown(place: Place) -> bool:
    """Tell whether this is a job in which nothing says which of the node's GPUs are its own."""
    if place.context == NONE or granted_gpus(place) or device_lists(place.own.environ):
        return False
    cards = gpu_device_files(place.host)
    return 0 < count_usable(cards) == len(cards)


def lack_under_mpirun(place: Place, local_ranks: int) -> "int | None":
    """Return the GPUs that are left to too many ranks, because Slurm has bound mpirun's daemon as if it were a task."""
    job = place.job
    if place.context != STEP or not any(map(job.text, _BINDINGS)):
        return None
    count = len(_own_devices(place))
    return count if count * (job.number("SLURM_NTASKS_PER_GPU") or 1) < local_ranks else None


def choose_gpu(place: Place, local_rank: int, is_task: bool) -> "int | None":
    """Return the device number for a rank. `is_task` tells one of srun's tasks from a rank inside one."""
    if not (devices := _own_devices(place)) or is_grant_unknown(place):
        return None
    if not is_task:
        return devices[local_rank % len(devices)]
    per_task = place.job.text("SLURM_GPUS_PER_TASK") or place.job.text("SLURM_TRES_BIND").partition("per_task")[2]
    each = whole_number(per_task.rpartition(":")[2]) or 1
    return devices[_turn_among_sharers(place, local_rank, len(devices)) * each % len(devices)]


def gpus() -> int:
    """How many GPUs this process may use. Never raises, and loads no driver."""
    try:
        return decide(gpu_bounds(here()))[1]
    except Exception:  # as in cpus()
        return 0
