"""Reading the kernel's small files."""

import os

CPUSET, QUOTA, MEMORY = range(3)  # the limits in a cgroup's files, as enum sk_resource
MOST_BYTES = 16 << 20


def read_file(path: "str | bytes") -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    except (OSError, ValueError):
        return b""
    try:
        chunks, left = [], MOST_BYTES
        while left and (chunk := os.read(fd, min(left, 65536))):
            chunks.append(chunk)
            left -= len(chunk)
        return b"".join(chunks)
    except OSError:
        return b""
    finally:
        os.close(fd)
