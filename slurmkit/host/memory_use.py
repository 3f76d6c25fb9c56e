"""How much memory a cgroup and the machine have in use, read often. Only what the kernel cannot drop is counted."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from typing import NamedTuple

from slurmkit.host import Host
from slurmkit.host.scan_twin import keyed
from slurmkit.host.twin import find_directory, parse_number

_MOST_BYTES = 16384


class KernelFile:
    """A small file that is kept open, so that reading it again takes one call. It is empty if it cannot be read."""

    def __init__(self, path: str) -> None:
        self._descriptor = -1
        with suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read(self) -> bytes:
        try:
            return os.pread(self._descriptor, _MOST_BYTES, 0)
        except OSError:
            return b""


def kib_field(text: bytes, name: bytes) -> int:
    """Return in bytes a field of /proc/meminfo or /proc/PID/status, or 0."""
    words = text.partition(name + b":")[2].split(maxsplit=1)
    return max(parse_number(words[0]), 0) * 1024 if words else 0


class MemoryCgroup(NamedTuple):
    limit_bytes: int
    stat: KernelFile
    is_killed_whole: bool  # when it runs out, as with Slurm's OOMKillStep

    def used_bytes(self) -> int:
        text = self.stat.read()
        names = (b"total_rss", b"total_shmem") if b"total_rss " in text else (b"anon", b"shmem", b"pagetables")
        return sum(max(keyed(text, name), 0) for name in names)


def _directories(host: Host) -> list[str]:
    """List this process's memory cgroup and those above it, the outermost first."""
    mount, below, _ = find_directory(os.fsencode(host.root), host.membership, b"memory") or (b"", b"", False)
    names = os.fsdecode(below).split("/")
    return [os.fsdecode(mount) + "/".join(names[: depth + 1]) for depth in range(len(names))] if mount else []


def memory_cgroups(host: Host, machine_bytes: int) -> list[MemoryCgroup]:
    """Return those over this process that can run out before an outer one or the machine does."""
    found, outer_bytes, directories = [], machine_bytes, _directories(host)

    def number(directory: str, name: str) -> int:
        return parse_number(KernelFile(f"{directory}/{name}").read().strip())

    is_killed_whole = any(number(directory, "memory.oom.group") > 0 for directory in directories)
    for directory in directories:
        limits = [number(directory, name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        if (limit := min((it for it in limits if it > 0), default=outer_bytes)) < outer_bytes:
            found.append(MemoryCgroup(outer_bytes := limit, KernelFile(f"{directory}/memory.stat"), is_killed_whole))
    return found


class KillCounter:
    """Counts the processes of this process's cgroup that the kernel has killed for lack of memory."""

    def __init__(self, host: Host) -> None:
        names = ("memory.events", "memory.oom_control")
        files = (KernelFile(f"{directory}/{name}") for directory in reversed(_directories(host)) for name in names)
        self._file = next((file for file in files if b"oom_kill " in file.read()), None)

    def read(self) -> int:
        return keyed(self._file.read(), b"oom_kill") if self._file else 0
