"""Keeping a worker from emptying the driver's open files, as it runs the top-level code of a module again."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from slurmkit.pool.worker.script import EditedError

_paths: set[str] = set()


class OpenFileError(EditedError):
    """It is no OSError, which a module might answer by deleting the file or choosing another."""


def protect(paths: list[str]) -> None:
    """Refuse from now on to empty these files, in an import or for a log handler. A task's own `open` may do so."""
    if paths and not _paths:  # a hook cannot be removed, and slows calls such as id()
        sys.addaudithook(_refuse_emptying)
    _paths.update(paths)


def _refuse_emptying(event: str, args: tuple[Any, ...]) -> None:
    if event != "open" or not args[2] & os.O_TRUNC or not isinstance(args[0], (str, bytes, os.PathLike)):
        return
    if (path := os.path.realpath(os.fsdecode(args[0]))) in _paths and (cause := _cause(sys._getframe(1))):
        raise OpenFileError(
            f"{cause} in a worker would empty {path}, which the driver has open. "
            "Open it in a function that only the driver calls, or with mode 'a'"
        )


def _cause(opener: FrameType) -> str | None:
    """Name the import or the log handler that is opening a file. One with `delay=True` does so after its import."""
    frame = opener
    while caller := frame.f_back:
        if frame.f_code.co_name == "<module>" and caller.f_code.co_name == "_call_with_frames_removed":
            return f"importing {frame.f_globals.get('__name__')}"
        frame = caller
    return "a log handler" if opener.f_globals.get("__name__") == "logging" else None
