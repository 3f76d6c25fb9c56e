"""Searching large blocks of bytes, in C where it is built."""

from __future__ import annotations

from slurmkit.host import native_library, uses_native


def find(block: bytes, needle: bytes) -> int:
    if not uses_native():
        return block.find(needle)
    return int(native_library().sk_find(block, len(block), needle, len(needle)))


def count_lines(block: bytes) -> int:
    if not uses_native():
        return block.count(b"\n")
    return int(native_library().sk_count_lines(block, len(block)))
