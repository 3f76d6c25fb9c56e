"""The machine's cores, memory and GPUs."""

import os

from slurmkit.host import Host
from slurmkit.notation import whole_number

AMD = "0x1002"
_NOT_OF_AN_INSTANCE = {"nvidia-cap0", "nvidia-cap1", "nvidia-cap2"}  # for configuring and monitoring the cards


def _siblings(host: Host, cpu: int) -> str:
    return host.read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").strip()


def threads_per_core(host: Host, cpu: int) -> int:
    from slurmkit.notation.cpulist import parse_cpu_list  # ranks() loads this module

    return len(parse_cpu_list(_siblings(host, cpu))) or 1


def count_cores(host: Host, cpus: list[int]) -> int:
    """The cores that these Linux CPUs are on. Sibling lists name a core; core ids repeat from socket to socket."""
    if not cpus:
        import psutil

        return psutil.cpu_count(logical=False) or host.machine_cpus()
    return len({_siblings(host, cpu) or cpu for cpu in cpus})


def memory_bytes(host: Host) -> int:
    total = host.read("/proc/meminfo").partition("MemTotal:")[2].split(maxsplit=1)
    if total and (kib := whole_number(total[0])):
        return kib * 1024
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return psutil.virtual_memory().total


def gpu_device_files(host: Host) -> list[str]:
    """List the device files, one for each NVIDIA or AMD card."""
    devices = host.numbered("/dev", "nvidia")
    if not devices and os.path.exists(f"{host.root}/dev/kfd"):
        renderers = host.numbered("/dev/dri", "renderD")
        devices = [f"dri/{n}" for n in renderers if host.read(f"/sys/class/drm/{n}/device/vendor").strip() == AMD]
    return [f"{host.root}/dev/{name}" for name in devices]


def count_usable(device_files: list[str]) -> int:
    # access() asks the devices cgroup too, and unlike open() does not wake the GPU.
    return sum(os.access(path, os.R_OK | os.W_OK) for path in device_files)


def may_use_mig(host: Host) -> bool:
    """Whether this process may open a MIG instance, which is one of several GPUs that a card is split into."""
    names = set(host.numbered("/dev/nvidia-caps", "nvidia-cap")) - _NOT_OF_AN_INSTANCE
    return any(os.access(f"{host.root}/dev/nvidia-caps/{name}", os.R_OK) for name in names)
