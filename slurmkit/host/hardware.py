"""The machine's cores, memory and GPUs."""

from __future__ import annotations

import os

from slurmkit.host import Host
from slurmkit.notation import whole_number

AMD = "0x1002"


def _siblings(host: Host, cpu: int) -> str:
    return host.read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").strip()


def threads_per_core(host: Host, cpu: int) -> int:
    threads = 0
    for item in _siblings(host, cpu).split(","):
        first, _, last = item.partition("-")
        threads += 1 + max((whole_number(last) or 0) - (whole_number(first) or 0), 0)
    return threads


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


def _listed(directory: str, prefix: str) -> list[str]:
    try:
        names = os.listdir(directory)
    except OSError:
        return []
    return [name for name in names if name.startswith(prefix) and name[len(prefix) :].isdigit()]


def usable_gpus(host: Host) -> int | None:
    """NVIDIA and AMD device files that this process may open, or None if there are none to ask about."""
    devices = _listed(f"{host.root}/dev", "nvidia")
    if not devices and os.path.exists(f"{host.root}/dev/kfd"):
        renderers = _listed(f"{host.root}/dev/dri", "renderD")
        devices = [f"dri/{n}" for n in renderers if host.read(f"/sys/class/drm/{n}/device/vendor").strip() == AMD]
    # access() asks the devices cgroup too, and unlike open() does not wake the GPU.
    return sum(os.access(f"{host.root}/dev/{name}", os.R_OK | os.W_OK) for name in devices) if devices else None
