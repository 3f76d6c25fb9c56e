"""Searching large blocks of bytes, in C where it is built."""

from __future__ import annotations

from slurmkit import host


def find(block: bytes, needle: bytes) -> int:
    if not host.uses_native():
        return block.find(needle)
    return int(host._native.lib.sk_find(block, len(block), needle, len(needle)))


def count_lines(block: bytes) -> int:
    if not host.uses_native():
        return block.count(b"\n")
    return int(host._native.lib.sk_count_lines(block, len(block)))
