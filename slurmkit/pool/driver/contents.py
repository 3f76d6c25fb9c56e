"""Telling whether some bytes are the same as a block that was sent before."""

from __future__ import annotations

import hashlib
import itertools
import weakref
import zlib
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from slurmkit.pool.wire.blocks import Copy, make_copy

SAMPLE_BYTES = 4096
COMPARED_BYTES = 1 << 17  # at a time, so that they stay in the CPU's cache

T = TypeVar("T")


def _digest(parts: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _equals(copy: Copy, parts: Sequence[memoryview]) -> bool:
    offset = 0
    for part in parts:
        for start in range(0, len(part), COMPARED_BYTES):
            piece = part[start : start + COMPARED_BYTES]
            # == on a memoryview goes a byte at a time.
            if not copy[offset : offset + len(piece)].startswith(piece):
                return False
            offset += len(piece)
    return True


class Content:
    """What the driver knows of a block. It has the bytes only while something else needs them."""

    def __init__(self, number: int, copy: Copy) -> None:
        self.number, self.size = number, len(copy)
        self.copy = weakref.ref(copy)
        self.digest: bytes | None = None

    def remember(self, copy: Copy) -> None:
        """For a block that goes to another machine, where it will outlast the driver's copy."""
        self.digest = self.digest or _digest([copy])


class Block(NamedTuple):
    content: Content
    copy: Copy | None  # None if the node that it is for has it already


class Submissions:
    """The numbers of the last call or map that was submitted, and of the one that is being pickled."""

    def __init__(self) -> None:
        self.last = self.current = -1


class Looks(Generic[T]):
    """What was found in arrays. A look serves all the tasks that were submitted before it, and none since."""

    def __init__(self, submissions: Submissions) -> None:
        self._submissions = submissions
        self._found: dict[int, tuple[weakref.ref[Any], int, T]] = {}  # by the array's id

    def get(self, view: memoryview) -> T | None:
        array, last, found = self._found.get(id(view.obj), (None, -1, None))
        is_valid = array and array() is view.obj and self._submissions.current <= last and _is_whole(view)
        return found if is_valid else None

    def add(self, view: memoryview, found: T) -> T:
        key, table = id(view.obj), self._found
        with suppress(TypeError):  # bytes cannot be referred to weakly, so they are read each time
            if _is_whole(view):
                table[key] = weakref.ref(view.obj, lambda _: table.pop(key, None)), self._submissions.last, found
        return found


def _is_whole(view: memoryview) -> bool:
    return memoryview(view.obj).nbytes == view.nbytes


class Contents:
    def __init__(self, submissions: Submissions) -> None:
        self._numbers = itertools.count()
        self._samples: weakref.WeakKeyDictionary[Content, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._looks: Looks[weakref.ref[Content]] = Looks(submissions)
        self.copied_bytes = 0

    def block_of(self, parts: Sequence[memoryview], held: Container[Content]) -> Block:
        """`held` is what the node that will get it has."""
        look = self._looks.get(parts[0]) if len(parts) == 1 else None
        if content := look() if look else None:
            return self._as_block(parts, content, held)
        block = self._as_block(parts, self._find(parts), held)
        if len(parts) == 1:
            self._looks.add(parts[0], weakref.ref(block.content))
        return block

    def _find(self, parts: Sequence[memoryview]) -> Content | None:
        sample, digest = _sample(parts), None
        for content in [content for content, its_sample in self._samples.items() if its_sample == sample]:
            if (copy := content.copy()) is not None:
                if _equals(copy, parts):
                    return content
            elif content.digest and content.digest == (digest := digest or _digest(parts)):
                return content
        return None

    def _as_block(self, parts: Sequence[memoryview], content: Content | None, held: Container[Content]) -> Block:
        if content and ((copy := content.copy()) is not None or content in held):
            return Block(content, copy)
        copy = make_copy(sum(map(len, parts)), parts)
        self.copied_bytes += len(copy)
        # Another thread may have changed the array since it was looked at.
        if content and content.digest and content.digest == _digest([copy]):
            content.copy = weakref.ref(copy)
        else:
            content = Content(next(self._numbers), copy)
            self._samples[content] = _sample([memoryview(copy)])
        return Block(content, copy)


def _sample(parts: Sequence[memoryview]) -> tuple[int, int]:
    """Blocks whose samples differ need not be compared."""
    start = b""
    for part in parts:
        start += part[: SAMPLE_BYTES - len(start)]
    return sum(map(len, parts)), zlib.crc32(start)
