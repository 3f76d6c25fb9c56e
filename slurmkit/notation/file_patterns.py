"""The patterns in --output and --error, such as `slurm-%j.out` and `%x-%A_%3a.log`."""

from __future__ import annotations

import re
from collections.abc import Mapping

_WIDEST = 10  # Slurm pads no number further


def expand_file_pattern(pattern: str, values: Mapping[str, object]) -> str:
    """Fill in a file's pattern from `values`, which are by letter. A letter that has none stays as it is."""
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def expand(found: re.Match[str]) -> str:
        value = "%" if found[2] == "%" else values.get(found[2], found[0])
        return str(value).zfill(min(int(found[1] or 0), _WIDEST) if isinstance(value, int) else 0)

    return re.sub(r"%(\d{0,4})([A-Za-z%])", expand, pattern, flags=re.A)
