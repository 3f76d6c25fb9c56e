"""A report as the dicts and lists that JSON has, for `--json` and for `to_dict()`."""

from __future__ import annotations

import dataclasses
from typing import Any

from slurmkit.escaping import without_surrogates
from slurmkit.findings import Finding


def plain_data(value: Any) -> Any:
    """Return a copy in which the fields of dataclasses and named tuples have become keys."""
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, str):
        return without_surrogates(value)
    if isinstance(value, Finding):
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain_data(item) for key, item in value.items()}
    return [plain_data(item) for item in value] if isinstance(value, (list, tuple)) else value
