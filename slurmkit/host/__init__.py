"""What the kernel says. Nothing here raises: what cannot be read is empty or None."""

import os
import sys

from slurmkit.host.files import read_file
from slurmkit.notation import whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

DEEPEST_ANCESTOR = 32

try:
    from slurmkit.host import _native

    BUILT = True
except ImportError:
    BUILT = False


def native_library() -> "Any":
    """The functions of c_ext/reader/reader.h. None if they were not built, or are switched off."""
    return _native.lib if BUILT and os.environ.get("SLURMKIT_NATIVE", "").strip() != "0" else None


class Host:
    """This machine as this process sees it, for the length of one question. `root` is put before every path."""

    def __init__(self, root: str = "", native: "bool | None" = None) -> None:
        self.root = root
        self.native = native_library() is not None if native is None else BUILT and native
        self.membership = read_file(f"{root}/proc/self/cgroup")

    def read(self, path: str) -> str:
        return os.fsdecode(read_file(self.root + path))

    def cgroup_limits(self, first: int, last: int) -> "list[tuple[int, str] | None]":
        """Return the tightest limit over this process and its file, for each resource from `first` to `last`."""
        root, membership = os.fsencode(self.root), self.membership
        if not self.native:
            from slurmkit.host import twin

            return twin.cgroup_limits(root, membership, first, last)
        limits = _native.ffi.new("struct sk_limit[]", last - first + 1)
        _native.lib.sk_cgroup_limits(root, membership, len(membership), first, last, limits)
        return [(one.value, os.fsdecode(_native.ffi.string(one.file))) if one.value >= 0 else None for one in limits]

    def affinity(self, pid: int = 0) -> list[int]:
        """Return the Linux CPUs of a process, or of the calling thread. Empty where the system has no affinity."""
        try:
            return sorted(os.sched_getaffinity(pid))
        except (AttributeError, OSError):  # macOS and Windows have no such call
            return []

    def machine_cpus(self) -> int:
        # From Python 3.13, os.cpu_count() repeats PYTHON_CPU_COUNT, which a parent job may have set.
        return (os.cpu_count() or 1) if sys.platform == "win32" else max(os.sysconf("SC_NPROCESSORS_ONLN"), 1)

    def hostname(self) -> str:
        return self.read("/proc/sys/kernel/hostname").strip()

    def short_hostname(self) -> str:
        return self.hostname().partition(".")[0]

    def numbered(self, directory: str, prefix: str = "") -> list[str]:
        """The names in `directory` that are `prefix` and a number."""
        try:
            names = os.listdir(self.root + directory)
        except OSError:
            return []
        return [name for name in names if name.startswith(prefix) and name[len(prefix) :].isdigit()]

    def parent(self, pid: "int | str") -> "int | None":
        fields = self.read(f"/proc/{pid}/stat").rpartition(")")[2].split(maxsplit=2)
        parent = whole_number(fields[1]) if len(fields) > 1 else None
        return parent if parent and parent < 1 << 31 else None

    def ancestors(self, pid: "int | str") -> "Iterator[int]":
        """The nearest first."""
        for _ in range(DEEPEST_ANCESTOR):
            if not (parent := self.parent(pid)):
                return
            yield parent
            pid = parent

    def environment(self, pid: "int | str") -> dict[str, str]:
        """The variables that a process started with. Empty for another user's."""
        pairs = (item.partition("=") for item in self.read(f"/proc/{pid}/environ").split("\0") if item)
        return {name: value for name, _, value in pairs}
