"""Changing this process's environment."""

from __future__ import annotations

import os
from collections.abc import Mapping


def assign(values: Mapping[str, str | None]) -> None:
    """None unsets a variable."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
