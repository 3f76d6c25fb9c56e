"""What a scan finds, in C or in Python."""

from __future__ import annotations

from typing import NamedTuple


class Process(NamedTuple):
    """A process, or with a `tid` one of the threads of a process that has several."""

    pid: int
    tid: int
    parent: int
    session: int
    uid: int
    threads: int
    cpu: int  # the Linux CPU that it last ran on
    ticks: int
    children_ticks: int  # of the children that it has waited for
    start_ticks: int
    rss_pages: int
    state: bytes
    name: bytes


class Resident(NamedTuple):
    """The memory that a process has resident."""

    pid: int
    parent: int  # 0 for a process at which the scan began
    pages: int
    shared_pages: int  # those of them that are of a file or of shared memory


class Cgroup(NamedTuple):
    """-1 is unknown."""

    path: bytes  # below the mount
    cpuset: bytes  # empty if none is set here
    pids: tuple[int, ...] | None  # None if they may not be read; 0 stands for one in another PID namespace
    cpu_microseconds: int = -1
    anonymous_bytes: int = -1
    shared_bytes: int = -1
    file_bytes: int = -1  # the page cache, which includes shared memory
    peak_bytes: int = -1  # the most that it has ever held, with the page cache and swap
    mapped_bytes: int = -1  # of the page cache, what is mapped or locked, which may include shared memory
    slab_bytes: int = -1  # the kernel's caches, as of file names, which it can drop
    swap_bytes: int = -1
    oom_kills: int = -1  # in v1, only of its own processes
