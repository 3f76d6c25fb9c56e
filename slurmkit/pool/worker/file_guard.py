"""The library that is preloaded into a worker, so that Python hears what C code is about to do to a file.

Audit hooks show only Python's own calls. The source is c_ext/file_guard.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from types import FrameType
from typing import Any

REMOVES = -1  # in place of the flags of `os.open`
_PRELOAD = "LD_PRELOAD"


@functools.cache
def _library() -> str | None:
    """Return its path, if it was built and the loader can take that path."""
    spec = find_spec(f"{__package__}._file_guard")
    return spec.origin if spec and not re.search("[ :]", str(spec.origin)) else None


def with_preload(environment: Mapping[str, str]) -> Mapping[str, str]:
    """Return the variables with which a worker's process loads the library."""
    if not (library := _library()):
        return environment
    return {**environment, _PRELOAD: f"{environment[_PRELOAD]}:{library}" if _PRELOAD in environment else library}


def forget_preload() -> None:
    """Undo `with_preload` in the worker, so that tasks and their programs see the user's own variable."""
    users, colon, last = os.environ.get(_PRELOAD, "").rpartition(":")
    if last == _library() and colon:
        os.environ[_PRELOAD] = users
    elif last == _library():
        del os.environ[_PRELOAD]


class FileGuard:
    """`check` gets a path, the flags with which it is to be opened or REMOVES, and the frame that has led to the call.

    If it raises, the call fails with EPERM.
    """

    def __init__(self, check: Callable[[str, int, FrameType], None]) -> None:
        import ctypes

        question = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
        self._check, self._question = check, question(self._must_refuse)
        self._set: Any = getattr(ctypes.CDLL(None), "slurmkit_guard_files", lambda _: None)
        self._watched: list[tuple[int, list[Exception]]] = []  # each block's thread, and what was raised in it

    def _must_refuse(self, caller: int, folder: int, path: bytes, flags: int) -> bool:
        frames = sys._current_frames()
        for thread, refusals in self._watched[-1:]:
            full = os.path.join(f"/proc/self/fd/{folder}" if folder >= 0 else "", os.fsdecode(path))
            try:
                self._check(full, flags, frames.get(caller) or frames[thread])  # polars writes in threads of its own
            except Exception as refusal:
                refusals.append(refusal)
                return True
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check the calls of this block. A refusal is raised at its end, as C code may hide that a call failed."""
        refusals: list[Exception] = []
        self._watched.append(block := (threading.get_ident(), refusals))
        self._set(self._question)
        try:
            yield
        finally:
            self._watched = [each for each in self._watched if each is not block]
            self._set(self._question if self._watched else None)
            if refusals:
                raise refusals[0]
