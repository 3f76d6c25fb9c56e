"""Blocks are the large parts of tasks' pickles. A node keeps one copy of each, which its workers map into memory."""

from __future__ import annotations

import errno
import mmap
import os
import pickle
import socket
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Union

from slurmkit.pool.wire import payload, stand_ins
from slurmkit.pool.wire.payload import Pieces

BLOCK_BYTES = 1 << 20  # the smallest
MOST_MAPPINGS = 128  # of files, in one process: each holds a descriptor or two
PIECES_IN_A_TRIM = 8
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Split(NamedTuple):
    """A pickle in parts. A number is the digest of a block."""

    stream: list[bytes | int]
    buffers: list[bytes | int]  # arrays, which are used where they lie


TaskPickle = Union[bytes, Split]


class Copy(mmap.mmap):
    """A block's bytes. Its file has no name, so it needs no room in /dev/shm and cannot be left behind."""

    descriptor: int | None = None  # None if it is in private memory, and so must be sent to each worker

    def pieces(self) -> Pieces:
        view, step = memoryview(self), payload.PIECE_BYTES
        return Pieces(len(view), (view[start : start + step] for start in range(0, len(view), step)))


class _PrivateMapping(mmap.mmap):
    """Its type tells an array on it from one on memory that is shared."""


@contextmanager
def _as_memory_error(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise payload.no_room(size) from None
        raise


def _copy_in_a_file(size: int) -> Copy:
    descriptor = os.memfd_create("slurmkit-block")
    try:
        os.ftruncate(descriptor, size)
        copy = Copy(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    copy.descriptor = descriptor
    weakref.finalize(copy, os.close, descriptor).atexit = False
    _mappings.add(copy)
    return copy


def _empty_copy(size: int) -> Copy:
    if hasattr(os, "memfd_create") and len(_mappings) < MOST_MAPPINGS:
        with suppress(OSError):  # as under a limit on the size of files
            return _copy_in_a_file(size)
    return Copy(-1, size)


def make_copy(size: int, parts: Iterable[Any]) -> Copy:
    with _as_memory_error(size):
        copy = _empty_copy(size)
        for part in parts:
            if copy.descriptor is None:
                copy.write(part)
            else:
                # Twice as fast as through the mapping, and running out of memory is an error and not a signal.
                with open(copy.descriptor, "wb", closefd=False) as file:
                    file.write(part)
    return copy


def _take_and_free(pieces: Pieces) -> Iterator[Any]:
    """Yield the pieces and free their memory.

    glibc would keep the memory of those that were taken, and the job would be charged for the block twice.
    """

    for count, piece in enumerate(pieces.take(), 1):
        yield piece
        if count % PIECES_IN_A_TRIM == 0:
            trim_heap()


def trim_heap() -> None:
    """Give back to the system the memory that has been freed, which glibc would keep."""
    import ctypes

    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def store(pieces: Pieces) -> Copy | Pieces:
    """Keep a block in the agent.

    If there is no room, the pieces come back empty, which fails only the tasks that need them.
    """
    with suppress(MemoryError):
        pieces.check_whole()
        return make_copy(pieces.size, _take_and_free(pieces))
    return Pieces(pieces.size, ())


def for_a_worker(copies: Mapping[int, Copy | Pieces]) -> tuple[dict[int, Pieces | None], list[int]]:
    """What goes into a batch's message, and the descriptors that follow it: one for each None."""
    listed: dict[int, Pieces | None] = {}
    descriptors = []
    for number, copy in copies.items():
        if isinstance(copy, Pieces):
            listed[number] = copy
        elif copy.descriptor is None:
            listed[number] = copy.pieces()
        else:
            listed[number] = None
            descriptors.append(copy.descriptor)
    return listed, descriptors


def send_descriptors(connection: socket.socket, descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        socket.send_fds(connection, [b"."], [descriptor])


class ReceivedBlocks:
    """In a worker: those of one batch."""

    def __init__(self, listed: Mapping[int, Pieces | None], connection: socket.socket) -> None:
        self._pieces = {number: pieces for number, pieces in listed.items() if pieces is not None}
        self._descriptors: dict[int, int] = {}
        for number in listed:
            if number not in self._pieces:
                for descriptor in socket.recv_fds(connection, 1, 1)[1]:
                    os.set_inheritable(descriptor, False)
                    self._descriptors[number] = descriptor

    def _file(self, number: int) -> tuple[int, int]:
        """Return the descriptor and size of a block's file."""
        if (descriptor := self._descriptors.get(number)) is None:  # the kernel had no room for it
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return descriptor, os.fstat(descriptor).st_size

    def _read(self, stream: Iterable[bytes | int]) -> Iterator[Any]:
        """Read a block unmapped, since a site that limits resident memory would count a mapping for each worker."""
        for part in stream:
            if isinstance(part, bytes):
                yield part
            elif part in self._pieces:
                self._pieces[part].check_whole()
                yield from self._pieces[part].pieces
            else:
                descriptor, size = self._file(part)
                for start in range(0, size, payload.PIECE_BYTES):
                    yield os.pread(descriptor, payload.PIECE_BYTES, start)

    def _open(self, number: bytes | int) -> mmap.mmap | bytearray:
        """Return a block as memory of the caller's own. A mapped page is copied only when it is written to."""
        if isinstance(number, bytes):
            return bytearray(number)
        if number in self._pieces:
            self._pieces[number].check_whole()
            return bytearray().join(self._pieces[number].pieces)
        descriptor, size = self._file(number)
        with _as_memory_error(size):
            mapping = _PrivateMapping(descriptor, size, access=mmap.ACCESS_COPY)
        if len(_mappings) >= MOST_MAPPINGS:
            return bytearray(mapping)
        _mappings.add(mapping)
        return mapping

    def load(self, pickled: TaskPickle) -> Any:
        return stand_ins.loads(pickled) if isinstance(pickled, bytes) else self.open(pickled).load()

    def open(self, pickled: TaskPickle) -> pickle.Unpickler:
        """Open several values that were pickled one after another."""
        if isinstance(pickled, bytes):
            return stand_ins.open_bytes(pickled)
        return payload.open_parts(self._read(pickled.stream), map(self._open, pickled.buffers))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self._pieces.clear()
