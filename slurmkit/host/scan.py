"""Every process and thread on the machine, and Slurm's cgroups, in one pass each."""

from __future__ import annotations

import itertools
import os
import re
import struct
from collections.abc import Iterator

from slurmkit.host import Host, scan_twin
from slurmkit.host.processes import Cgroup, Process, Resident

_PROCESS = struct.Struct("=11qc31p")  # struct sk_process
_CGROUP = struct.Struct("=12q")  # struct sk_cgroup
_RESIDENT = struct.Struct("=4q")  # struct sk_resident
# Freezer comes first because in v1 it is the one that tracks processes.
_V1_CONTROLLERS = ("freezer", "cpuset", "cpuacct", "memory")


def _native_records(function: str, *arguments: object) -> bytes:
    from slurmkit.host import _native

    ffi, lib = _native.ffi, _native.lib
    records = ffi.new("struct sk_records *")
    try:
        getattr(lib, function)(*arguments, records)
        if records.out_of_memory:
            raise MemoryError
        return bytes(ffi.buffer(records.bytes, records.length))
    finally:
        lib.sk_free_records(records)


def unpack_processes(records: bytes) -> list[Process]:
    return list(map(tuple.__new__, itertools.repeat(Process), _PROCESS.iter_unpack(records)))  # twice as fast as _make


def unpack_cgroups(records: bytes) -> Iterator[Cgroup]:
    at = 0
    while at < len(records):
        *usage, path_length, cpuset_length, pid_count = _CGROUP.unpack_from(records, at)
        path_at = at + _CGROUP.size
        cpuset_at = path_at + path_length
        pids_at = cpuset_at + cpuset_length
        pids = None if pid_count < 0 else struct.unpack_from(f"={pid_count}q", records, pids_at)
        yield Cgroup(records[path_at:cpuset_at], records[cpuset_at:pids_at], pids, *usage)
        at = pids_at + 8 * max(pid_count, 0)


def scan_processes(host: Host) -> list[Process]:
    """A process comes before its threads."""
    proc = os.fsencode(f"{host.root}/proc")
    if host.native:
        return unpack_processes(_native_records("sk_scan_processes", proc))
    return list(scan_twin.processes(proc))


def unpack_trees(records: bytes) -> list[Resident]:
    return list(map(Resident._make, _RESIDENT.iter_unpack(records)))


def scan_trees(host: Host, roots: list[int]) -> list[Resident]:
    """Measure these processes and all below them. A parent comes before its children."""
    proc = os.fsencode(f"{host.root}/proc")
    if host.native and roots:
        return unpack_trees(_native_records("sk_scan_trees", proc, roots, len(roots)))
    return [process for root in roots for process in scan_twin.tree(proc, root)]


def scan_cgroups(host: Host, mount: str) -> list[Cgroup]:
    """The cgroups of one hierarchy whose path holds "slurm". A parent comes before its children."""
    path = os.fsencode(host.root + mount)
    if host.native:
        return list(unpack_cgroups(_native_records("sk_scan_cgroups", path)))
    return list(scan_twin.cgroups(path))


def cgroup_mounts(host: Host) -> list[str]:
    """Where the hierarchies that Slurm may use are mounted, the best for telling a job's processes first."""
    found: dict[str, str] = {}
    for line in host.read("/proc/self/mountinfo").split("\n"):
        fields, _, tail = (part.split(" ") for part in line.partition(" - "))
        if len(fields) < 5 or len(tail) < 3 or tail[0] not in ("cgroup", "cgroup2") or "\0" in line:
            continue
        mount = re.sub(r"\\([01][0-7]{2})", lambda escape: chr(int(escape[1], 8)), fields[4])
        for controller in tail[2].split(",") if tail[0] == "cgroup" else [""]:
            found.setdefault(controller, mount)
    return list(dict.fromkeys(found[controller] for controller in (*_V1_CONTROLLERS, "") if controller in found))
