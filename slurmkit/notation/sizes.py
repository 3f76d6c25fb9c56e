"""Amounts of memory. As in Slurm, every unit is a power of 1024."""

from __future__ import annotations

import re
from fractions import Fraction

from slurmkit.errors import BadValueError, quoted

MIB = 1 << 20
_PREFIXES = "KMGTP"
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([KMGTP])(?:i?B|i)?|(B))?\s*", re.I | re.A)


def parse_bytes(value: object, name: str) -> int:
    """`"1.5G"` in bytes. `name` is the argument that an error should blame."""
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    match = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if is_number or (match and not match[2] and not match[3]):
        cause = "has no unit, and a bare number is MiB to Slurm but bytes to Python"
    elif not match:
        cause = "is not an amount of memory"
    elif size := int(Fraction(match[1]) * 1024 ** (_PREFIXES.index(match[2].upper()) + 1 if match[2] else 0)):
        return size
    else:
        cause = "must be more than zero"
    raise BadValueError(f"{name}={quoted(value)} {cause}; write it like '500M' or '1.5G'")


def format_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1]}iB" if power else f"{size} B"
