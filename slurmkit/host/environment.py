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


def raw_environment() -> Mapping[object, object]:
    """The variables, only to compare with an earlier copy. Through `os.environ` that takes fifty times as long."""
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]


def working_folder() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None
