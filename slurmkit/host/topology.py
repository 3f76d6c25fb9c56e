"""Which Linux CPUs share a core and a socket, and how busy each has been."""

from __future__ import annotations

import glob
import re

from slurmkit.host import Host
from slurmkit.notation.cpulist import parse_cpu_list

Sockets = list[list[list[int]]]  # Linux CPU numbers by socket, then core

_SYSTEM = "/sys/devices/system"


def read_sockets(host: Host) -> Sockets:
    """Read which CPUs share a core and a socket.

    In hwloc's logical order, in which Slurm counts its CPU ids: at each level, the lowest Linux CPU goes first.
    """
    online = parse_cpu_list(host.read(f"{_SYSTEM}/cpu/online")) or tuple(cpu_ticks(host))
    numa_lists = glob.glob(f"{glob.escape(host.root)}{_SYSTEM}/node/node*/cpulist")
    numa = {cpu: path for path in numa_lists for cpu in parse_cpu_list(host.read(path.removeprefix(host.root)))}
    lowest: dict[tuple[str, ...], int] = {}
    places = []
    for cpu in online:
        files = ("topology/physical_package_id", "cache/index3/shared_cpu_list", "topology/thread_siblings_list")
        socket, cache, core = (host.read(f"{_SYSTEM}/cpu/cpu{cpu}/{name}") for name in files)
        levels = (socket, numa.get(cpu, ""), cache, core or str(cpu))
        places.append([*(lowest.setdefault(levels[:depth], cpu) for depth in (1, 2, 3, 4)), cpu])
    sockets: dict[int, dict[int, list[int]]] = {}
    for first_of_socket, _, _, first_of_core, cpu in sorted(places):
        sockets.setdefault(first_of_socket, {}).setdefault(first_of_core, []).append(cpu)
    return [list(cores.values()) for cores in sockets.values()]


def in_slurm_order(sockets: Sockets) -> list[int]:
    """List the Linux CPU numbers, so that item i is the CPU that Slurm calls i."""
    return [cpu for socket in sockets for core in socket for cpu in core]


def cpu_ticks(host: Host) -> dict[int, tuple[int, int]]:
    """Read each Linux CPU's busy ticks and all its ticks since boot."""
    ticks = {}
    for cpu, numbers in re.findall(r"^cpu(\d+)((?: \d+){8})", host.read("/proc/stat"), re.M | re.A):
        user, nice, system, idle, iowait, irq, softirq, steal = map(int, numbers.split())
        busy = user + nice + system + irq + softirq
        ticks[int(cpu)] = busy, busy + idle + iowait + steal
    return ticks
