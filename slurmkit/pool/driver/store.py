"""The pickles of waiting tasks. Equal parts are kept once, and the memory that they take is bounded."""

from __future__ import annotations

import functools
import os
import pickle
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Union

import xxhash

from slurmkit.notation.sizes import MIB, format_bytes
from slurmkit.pool.errors import TransferError
from slurmkit.pool.wire import payload
from slurmkit.pool.wire.arrays import ARRAY_BYTES, is_array
from slurmkit.pool.wire.blocks import BLOCK_BYTES, Copy, make_copy

PART_BYTES = 4096  # a smaller part of a pickle is not worth looking up
COPIES_BYTES = 256 * MIB
COPIES_SHARE_OF_MEMORY = 1 / 8
SPILL_SHARE_OF_MEMORY = 1 / 4  # since the temporary directory may be in memory too
SPILL_FILE_BYTES = 256 * MIB
MOST_ADDRESSES = 4096

Parts = Sequence[Any]  # bytes, or views of them


def _digest(parts: Iterable[Any]) -> int:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.intdigest()


class _SpillFile:
    """It has no name, and is gone when the last of its parts is."""

    def __init__(self) -> None:
        self._file, self.size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, parts: Parts) -> Callable[[], Iterator[bytes]]:
        """Returns a function that reads them again."""
        start = self._file.seek(self.size)
        self._file.writelines(parts)
        self._file.flush()
        stop = self.size = self._file.tell()
        step = payload.PIECE_BYTES
        return lambda: (os.pread(self._file.fileno(), min(step, stop - at), at) for at in range(start, stop, step))


class Part:
    """Some bytes of a pickle. Until they are copied, they are in a spill file or in the user's own array."""

    __slots__ = ("__weakref__", "_changes", "copy", "digest", "read", "size")

    def __init__(self, digest: int, size: int, changes: deque[int]) -> None:
        self.digest, self.size, self._changes = digest, size, changes
        self.copy: bytes | Copy | None = None
        self.read: Callable[[], Iterable[Any]] = tuple

    def hold(self, copy: bytes | Copy) -> None:
        self.copy, self.read = copy, tuple
        self._changes.append(self.size)

    def __del__(self) -> None:
        if self.copy is not None:
            self._changes.append(-self.size)


class LargePickle(NamedTuple):
    stream: list[bytes | Part]
    buffers: list[Part]


StoredPickle = Union[bytes, LargePickle]


def digest_of(pickled: StoredPickle) -> Hashable:
    if isinstance(pickled, bytes):
        return pickled
    return tuple(part if isinstance(part, bytes) else part.digest for part in (*pickled.stream, *pickled.buffers))


def stream_bytes(pickled: StoredPickle) -> int:
    """What a worker must read to load it, which leaves out its arrays."""
    if isinstance(pickled, bytes):
        return len(pickled)
    return sum(len(part) if isinstance(part, bytes) else part.size for part in pickled.stream)


def parts_of(pickled: StoredPickle) -> list[Part]:
    if isinstance(pickled, bytes):
        return []
    return [part for part in (*pickled.stream, *pickled.buffers) if isinstance(part, Part)]


class Recorder:
    """A file for a pickler, which copies nothing."""

    def __init__(self) -> None:
        self.writes: list[Any] = []
        self.buffers: list[memoryview] = []
        self.scattered: dict[int, Any] = {}  # the user's arrays that have gaps, by the ids of their packed copies
        self.packed: list[Any] = []
        self.size = 0
        self.most_bytes = payload.LIMIT_BYTES

    def write(self, data: Any) -> None:
        self.writes.append(data := data.raw() if type(data) is pickle.PickleBuffer else data)
        self.size += len(data)
        if self.size > self.most_bytes:
            raise payload.too_large()

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < ARRAY_BYTES:
            return True
        self.buffers.append(view)
        self.size += len(view)
        if self.size > self.most_bytes:
            raise payload.too_large()
        return False

    def truncate(self, size: int, buffers: int) -> None:
        """Go back to when it had this size and so many buffers."""
        del self.buffers[buffers:]
        self.size = sum(map(len, (*self.writes, *self.buffers)))
        while self.size > size:
            self.size -= len(self.writes.pop())


def _segments(writes: Sequence[Any]) -> Iterator[list[Any]]:
    """A large string is written alone. So are the first and last frames, where tasks' small arguments differ."""
    run: list[Any] = []
    for index, data in enumerate(writes):
        if len(data) >= BLOCK_BYTES or index in (0, len(writes) - 1):
            if run:
                yield run
            yield [data]
            run = []
        else:
            run.append(data)


def _address(array: Any) -> Hashable:
    return (array.__array_interface__["data"][0], array.shape, array.strides) if is_array(array) else id(array)


def _contents(array: Any) -> list[memoryview]:
    has_gaps = is_array(array) and not array.flags.forc
    return [pickle.PickleBuffer(array.copy() if has_gaps else array).raw()]


def _copy(size: int, parts: Iterable[Any]) -> bytes | Copy:
    return b"".join(parts) if size < BLOCK_BYTES else make_copy(size, parts)


class Store:
    """One thread at a time may call `add`, and any may call `copy_of`.

    Parts are copied until the copies fill their share of memory. Further ones go to a spill file. So does an array that
    the driver is seen to fill anew, but any other array stays where it is until its task starts.
    """

    def __init__(self, memory_bytes: int) -> None:
        self._most_bytes = min(COPIES_BYTES, memory_bytes * COPIES_SHARE_OF_MEMORY)
        self._most_spilled_bytes = memory_bytes * SPILL_SHARE_OF_MEMORY
        self._parts: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        self._copies: weakref.WeakValueDictionary[int, Copy] = weakref.WeakValueDictionary()  # an agent may have more
        self._spill_files: weakref.WeakSet[_SpillFile] = weakref.WeakSet()
        self._digests_by_address: dict[Hashable, int] = {}
        self._held_bytes = 0
        self._changes: deque[int] = deque()  # to that number, from any thread
        self.reread_bytes = 0  # of the parts that were added while they were here already

    def add(self, recorder: Recorder) -> StoredPickle:
        if recorder.size < PART_BYTES:
            return b"".join(recorder.writes)
        stream: list[bytes | Part] = [
            self._add(segment, None) if sum(map(len, segment)) >= PART_BYTES else b"".join(segment)
            for segment in _segments(recorder.writes)
        ]
        buffers = [self._add([view], recorder.scattered.get(id(view.obj), view.obj)) for view in recorder.buffers]
        return LargePickle(stream, buffers)

    def digest_of_plain(self, value: object, most_bytes: int) -> int | None:
        """Digest containers of numbers and text, in a third of the time of their pickle.

        Returns None for anything else.
        """
        pickler = payload.PlainPickler(recorder := Recorder())
        pickler.fast, recorder.most_bytes = True, most_bytes  # with no memo, a shared part is written each time
        try:
            pickler.dump(value)
        except Exception:
            return None
        self.reread_bytes += recorder.size
        return _digest(recorder.writes)

    def _add(self, parts: Parts, array: Any) -> Part:
        digest = _digest(parts)
        was_refilled = array is not None and self._was_refilled(array, digest)
        if part := self._parts.get(digest):
            self.reread_bytes += part.size
            return part
        part = Part(digest, sum(map(len, parts)), self._changes)
        while self._changes:
            self._held_bytes += self._changes.popleft()
        if (copy := self._copies.get(digest)) is not None:
            part.hold(copy)
        elif self._held_bytes < self._most_bytes:
            self._hold(part, _copy(part.size, parts))
        elif not ((array is None or was_refilled) and self._spill(part, parts)):
            if array is not None:
                part.read = functools.partial(_contents, array)
                return part  # no other task may rely on that array
            self._hold(part, _copy(part.size, parts))
        self._parts[digest] = part
        return part

    def _was_refilled(self, array: Any, digest: int) -> bool:
        if len(self._digests_by_address) > MOST_ADDRESSES:
            self._digests_by_address.clear()
        address = _address(array)
        before, self._digests_by_address[address] = self._digests_by_address.get(address, digest), digest
        return before != digest

    def _hold(self, part: Part, copy: bytes | Copy) -> bytes | Copy:
        part.hold(copy)
        if isinstance(copy, Copy):
            self._copies[part.digest] = copy
        return copy

    def _spill(self, part: Part, parts: Parts) -> bool:
        files = list(self._spill_files)
        with suppress(OSError):
            spilled = sum(file.size for file in files) + part.size
            if spilled < min(self._most_spilled_bytes, shutil.disk_usage(tempfile.gettempdir()).free):
                file = next((file for file in files if file.size < SPILL_FILE_BYTES), None) or _SpillFile()
                self._spill_files.add(file)
                part.read = file.append(parts)
                return True
        return False

    def copy_of(self, part: Part) -> bytes | Copy:
        """Raises TransferError if it was left in an array that has changed since."""
        if part.copy is not None:
            return part.copy
        if (held := self._copies.get(part.digest)) is not None:
            return self._hold(part, held)
        if _digest([copy := _copy(part.size, part.read())]) != part.digest:
            raise TransferError(
                f"an array of {format_bytes(part.size)} was changed while this task waited, and there was no room to "
                "keep it as it had been. Wait for the tasks that use an array before you change it"
            )
        return self._hold(part, copy)
