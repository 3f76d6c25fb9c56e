"""A job's memory on one node, with need told from page cache. c_ext/spank/meter.c does the same to each sample."""

from __future__ import annotations

from typing import NamedTuple

from slurmkit.host.processes import Cgroup


class Memory(NamedTuple):
    anonymous_bytes: int
    shared_bytes: int
    cache_bytes: int
    peak_with_cache_bytes: int | None  # old kernels keep no peak in cgroup v2

    @property
    def held_bytes(self) -> int:
        return self.anonymous_bytes + self.shared_bytes

    @property
    def peak_bytes(self) -> int | None:
        """The kernel's peak, less the cache that it has now. It is too low if the cache grew after the peak."""
        if self.peak_with_cache_bytes is None:
            return None
        return max(self.peak_with_cache_bytes - self.cache_bytes, self.held_bytes)


def split_memory(group: Cgroup) -> Memory:
    shared = max(group.shared_bytes, 0)
    peak = None if group.peak_bytes < 0 else group.peak_bytes
    return Memory(group.anonymous_bytes, shared, max(group.file_bytes - shared, 0), peak)
