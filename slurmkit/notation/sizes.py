"""Amounts of memory. As in Slurm, every unit is a power of 1024."""

from __future__ import annotations

import re
from fractions import Fraction

from slurmkit.errors import BadValueError
from slurmkit.escaping import quoted

MIB = 1 << 20
_PREFIXES = "KMGTP"
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([KMGTP])(?:i?B|i)?|(B))?\s*", re.I | re.A)


def _in_bytes(match: re.Match[str]) -> int:
    power = _PREFIXES.index(match[2].upper()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * 1024**power)


def parse_bytes(value: object, name: str) -> int:
    """Read `"1.5G"` as bytes. `name` is the argument that an error should blame."""
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    match = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if is_number or (match and not match[2] and not match[3]):
        cause = "has no unit, and a bare number is MiB to Slurm but bytes to Python"
    elif not match:
        cause = "is not an amount of memory"
    elif size := _in_bytes(match):
        return size
    else:
        cause = "must be more than zero"
    raise BadValueError(f"{name}={quoted(value)} {cause}; write it like '500M' or '1.5G'")


def parse_slurm_memory(text: str) -> int | None:
    """Return the bytes in `--mem=2G` or a TRES such as `mem=1.50G`. A bare number is MiB. None if it is not a size."""
    if not (match := _SIZE.fullmatch(text)):
        return None
    return _in_bytes(match) if match[2] or match[3] else int(Fraction(match[1]) * MIB)


def _in_largest_unit(size: int, least_power: int) -> tuple[float, str]:
    power = min(max((size.bit_length() - 1) // 10, least_power), len(_PREFIXES))
    return size / 1024**power, _PREFIXES[power - 1] if power else ""


def format_bytes(size: int) -> str:
    """Write a size for a sentence: "1.5 GiB"."""
    number, prefix = _in_largest_unit(size, least_power=0)
    return f"{number:.4g} {prefix}iB" if prefix else f"{size} B"


def format_bytes_briefly(size: int) -> str:
    """Write a size for a table, in at most five characters: "1.5G"."""
    number, prefix = _in_largest_unit(size, least_power=1)
    return f"{number:.{1 if number < 9.95 else 0}f}{prefix}" if size else "0"


def format_slurm_memory(mib: int) -> str:
    """Write a size for an option such as --mem: "300M" or "4G"."""
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"
