"""Changing this process's environment."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping


def assign(values: Mapping[str, str | None]) -> None:
    """Set the variables. None unsets a variable."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def raw_environment() -> Mapping[object, object]:
    """The variables, only to compare with an earlier copy. Through `os.environ` that takes fifty times as long."""
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]


def folder_reader() -> Callable[[], object]:
    """A function whose result changes with the working directory. Unlike `os.getcwd`, it lets no other thread run."""
    import ctypes

    getcwd, buffer = ctypes.PyDLL(None).getcwd, ctypes.create_string_buffer(1 << 16)
    getcwd.restype, size = ctypes.c_char_p, ctypes.c_size_t(len(buffer))
    return lambda: getcwd(buffer, size)


def working_folder() -> str | None:
    """Return the working directory. None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None
