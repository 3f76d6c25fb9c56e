"""c_ext/reader/scan_*.c and counters.c in Python. Change both together: a property test holds them equal."""

from __future__ import annotations

import os
from collections.abc import Iterator

from slurmkit.host.files import read_file
from slurmkit.host.processes import Cgroup, Process, Resident
from slurmkit.host.twin import parse_number

DEEPEST = 24
STAT_BYTES = 2048
NAME_BYTES = 30


def _read_stat(directory: bytes, pid: int, tid: int, uid: int) -> Process | None:
    # A name may hold anything, even ") R 1 ", so it ends at the last parenthesis.
    head, _, rest = read_file(directory + b"/stat")[:STAT_BYTES].rpartition(b")")
    _, opened, name = head.partition(b"(")
    fields = [b"", b"", *rest.split(b" ", 38)]  # numbered as in proc(5)
    if not opened or len(fields) < 41 or len(fields[3]) != 1:
        return None
    numbers = [parse_number(fields[i]) for i in (4, 6, 20, 39, 14, 15, 16, 17, 22, 24)]
    if min(numbers) < 0:  # as while it is being reaped
        return None
    parent, session, threads, cpu, utime, stime, cutime, cstime, start, rss = numbers
    times = utime + stime, cutime + cstime, start
    return Process(pid, tid, parent, session, uid, threads, cpu, *times, rss, fields[3], name[:NAME_BYTES])


def _numbered(directory: bytes) -> list[tuple[int, bytes]]:
    try:
        return [
            (number, directory + b"/" + name) for name in os.listdir(directory) if (number := parse_number(name)) > 0
        ]
    except OSError:
        return []


def processes(proc: bytes) -> Iterator[Process]:
    for pid, directory in _numbered(proc):
        try:
            uid = os.stat(directory).st_uid
        except OSError:
            continue
        if process := _read_stat(directory, pid, 0, uid):
            yield process
            for tid, below in _numbered(directory + b"/task") if process.threads > 1 else ():
                if thread := _read_stat(below, pid, tid, uid):
                    yield thread


def tree(proc: bytes, pid: int, parent: int = 0, depth: int = 0) -> Iterator[Resident]:
    pages = list(map(parse_number, read_file(b"%s/%d/statm" % (proc, pid)).split(b" ", 3)[1:3]))
    if len(pages) == 2 and min(pages) >= 0:
        yield Resident(pid, parent, *pages)
        for _, thread in _numbered(b"%s/%d/task" % (proc, pid)) if depth < DEEPEST else ():
            for child in map(parse_number, read_file(thread + b"/children").split(b" ")):
                yield from tree(proc, child, pid, depth + 1) if child > 0 else ()


def keyed(lines: bytes, key: bytes) -> int:
    pairs = (line.partition(b" ") for line in lines.split(b"\n"))
    return next((parse_number(value) for name, _, value in pairs if name == key), -1)


def _read_cgroup(mount: bytes, path: bytes, name: bytes) -> Cgroup:
    def contents(file: bytes) -> bytes:
        return read_file(mount + path + b"/" + file).rstrip(b"\n")

    pids: tuple[int, ...] | None = tuple(p for p in map(parse_number, contents(b"cgroup.procs").split(b"\n")) if p >= 0)
    procs = mount + path + b"/cgroup.procs"
    if not pids and not os.access(procs, os.R_OK) and os.access(procs, os.F_OK):
        pids = None
    kills = keyed(contents(b"memory.events"), b"oom_kill")
    if kills < 0:
        kills = keyed(contents(b"memory.oom_control"), b"oom_kill")
    if name.startswith(b"task_") or name == b"slurm":
        return Cgroup(path, b"", pids, oom_kills=kills)
    cpuset = contents(b"cpuset.cpus")
    cpuset = cpuset and (contents(b"cpuset.cpus.effective") or cpuset)
    if name.startswith(b"step_") or name == b"user":
        return Cgroup(path, cpuset, pids, oom_kills=kills)
    microseconds = keyed(contents(b"cpu.stat"), b"usage_usec")
    if microseconds < 0:
        microseconds = parse_number(contents(b"cpuacct.usage")) // 1000
    swap, peak = (parse_number(contents(file)) for file in (b"memory.swap.current", b"memory.peak"))
    if peak >= 0:
        peak += max(parse_number(contents(b"memory.swap.peak")), swap, 0)
    else:
        peak = max(parse_number(contents(b"memory.%smax_usage_in_bytes" % kind)) for kind in (b"", b"memsw."))
    memory = contents(b"memory.stat")
    v1 = keyed(memory, b"total_rss") >= 0
    keys = (b"total_rss", b"total_shmem", b"total_cache") if v1 else (b"anon", b"shmem", b"file")
    anonymous, shared, files = (keyed(memory, key) for key in keys)
    active, inactive = keyed(memory, b"total_active_file"), keyed(memory, b"total_inactive_file")
    if shared < 0 and active >= 0 and inactive >= 0:
        shared = max(files - active - inactive, 0)
    locked = keyed(memory, b"total_unevictable" if v1 else b"unevictable") - max(anonymous, 0)
    mapped = max(keyed(memory, b"total_mapped_file" if v1 else b"file_mapped"), locked)
    slab, swap = keyed(memory, b"slab_reclaimable"), keyed(memory, b"total_swap") if v1 else swap
    return Cgroup(path, cpuset, pids, microseconds, anonymous, shared, files, peak, mapped, slab, swap, kills)


def cgroups(mount: bytes, path: bytes = b"") -> Iterator[Cgroup]:
    try:
        with os.scandir(mount + path) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except PermissionError:
        if b"slurm" in path:
            yield Cgroup(path, b"", None)
        return
    except OSError:
        return
    if b"slurm" in path:
        yield _read_cgroup(mount, path, path.rpartition(b"/")[2])
    for name in names if path.count(b"/") < DEEPEST else ():
        yield from cgroups(mount, path + b"/" + name)
