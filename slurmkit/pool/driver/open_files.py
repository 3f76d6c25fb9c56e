"""The files that the driver is writing to, which a worker must not empty by importing a module."""

from __future__ import annotations

import fcntl
import os
import sys
from contextlib import suppress

_STDERR = 2
_DESCRIPTORS = "/dev/fd" if sys.platform == "darwin" else "/proc/self/fd"


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"{_DESCRIPTORS}/{descriptor}")


def files_being_written() -> list[str]:
    """Return the real paths of the regular files that are open for writing. psutil would be slow to import.

    The standard streams are left out, or the workers of every batch job would pay for watching its output file.
    """
    paths = set()
    with suppress(OSError):
        for descriptor in map(int, os.listdir(_DESCRIPTORS)):
            with suppress(OSError):  # it has been closed since
                if descriptor > _STDERR and fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                    paths.add(_path_of(descriptor))
    return sorted(filter(os.path.isfile, paths))
