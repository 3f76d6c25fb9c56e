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
from typing import Any, NamedTuple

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


class _Block(NamedTuple):
    thread: int
    other_threads: frozenset[int]  # that were running as it began
    refusals: list[Exception]


class FileGuard:
    """`check` gets a path, the flags with which it is to be opened or REMOVES, and the frame that has led to the call.

    If it raises, the call fails with EPERM.
    """

    def __init__(self, check: Callable[[str, int, FrameType], None]) -> None:
        import ctypes

        question = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
        self._check, self._question = check, question(self._must_refuse)
        self._set: Any = getattr(ctypes.CDLL(None), "slurmkit_guard_files", lambda _: None)
        self._blocks: list[_Block] = []

    def _own_block(self, thread: int) -> _Block | None:
        return next((block for block in reversed(self._blocks) if thread not in block.other_threads), None)

    def starting_frame(self) -> FrameType | None:
        """Return where the thread of a block is now, if this thread has started during that block."""
        block = self._own_block(threading.get_ident()) if self._blocks else None
        return sys._current_frames().get(block.thread) if block else None

    def note_refusal(self, refusal: Exception) -> None:
        """Have it raised at the end of the block, as C code or a thread may hide that a call failed."""
        if block := self._own_block(threading.get_ident()):
            block.refusals.append(refusal)

    def _must_refuse(self, caller: int, folder: int, path: bytes, flags: int) -> bool:
        if not (block := self._own_block(caller)):
            return False
        frames, inside = sys._current_frames(), f"/proc/self/fd/{folder}" if folder >= 0 else ""
        frames[threading.get_ident()] = sys._getframe().f_back or frames[block.thread]
        try:  # polars writes in threads of its own, which have no frame
            self._check(os.path.join(inside, os.fsdecode(path)), flags, frames.get(caller) or frames[block.thread])
        except Exception as refusal:
            block.refusals.append(refusal)
            return True
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check the calls of this block, and of the threads that start during it."""
        thread = threading.get_ident()
        self._blocks.append(block := _Block(thread, frozenset(sys._current_frames()) - {thread}, []))
        self._set(self._question)
        try:
            yield
        finally:
            self._blocks = [each for each in self._blocks if each is not block]
            self._set(self._question if self._blocks else None)
            if block.refusals:
                raise block.refusals[0]
