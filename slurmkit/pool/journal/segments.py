"""The format of a journal's files. Each is written by one run, from its start to its end, and never changed.

A file is `HEADER` and then records. A record is its head, the head's checksum, the files that its task used as JSON,
and the result's pickle. One with the key 0 describes a version instead, as JSON.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from slurmkit.escaping import printable
from slurmkit.pool.errors import JournalError
from slurmkit.pool.wire.payload import PIECE_BYTES

FORMAT = 1
HEADER = b"slurmkit results %d\n" % FORMAT
MARK = b"\xf5sk\x01"
# The mark, the key, the version, the two lengths, the checksum of what follows, and that of the head with its offset.
_HEAD = struct.Struct("<4s16sQIQQQ")
_CHECKED_BYTES = _HEAD.size - 8
NO_KEY = bytes(16)


class Head(NamedTuple):
    offset: int
    key: bytes
    version: int
    files_bytes: int


class Record(NamedTuple):
    key: bytes
    version: int
    files: bytes
    pieces: Sequence[Any]  # of its pickle


def check_private(found: os.stat_result, path: Path) -> None:
    """Raises JournalError if anyone else could have written it, since loading a result runs code."""
    name = printable(str(path))
    if found.st_uid != os.geteuid():
        raise JournalError(f"{name} is another user's, and loading it would run their code. Name a journal of your own")
    if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise JournalError(
            f"other users can write to {name}, and loading it runs code. If nobody else has, run chmod go-w on it; "
            "otherwise name another journal"
        )


def _check_header(start: bytes, path: Path) -> None:
    name = printable(str(path))
    if (found := re.match(rb"slurmkit results (\d+)\n", start)) and int(found[1]) != FORMAT:
        raise JournalError(f"{name} has format {int(found[1])}, and this slurmkit reads {FORMAT}; upgrade it")
    # After a crash, a file system can leave NULs in place of a write.
    if not (found or start.endswith(MARK) or HEADER.startswith(start.partition(b"\0")[0])):
        raise JournalError(f"{name} is not a file of a journal; move it away, or name another journal")


def _unpack(head: bytes, offset: int) -> tuple[Any, ...] | None:
    if len(head) == _HEAD.size:
        fields = _HEAD.unpack(head)
        if fields[-1] == xxhash.xxh3_64_intdigest(head[:_CHECKED_BYTES], offset):
            return fields
    return None


def _next_mark(file: IO[bytes], offset: int, size: int) -> int:
    while offset < size:
        file.seek(offset)
        if (at := file.read(4096 + len(MARK)).find(MARK)) >= 0:
            return offset + at
        offset += 4096
    return size


class Segment:
    """One file, for reading. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self.path, self.size, self.is_damaged = path, 0, False
        self._file: IO[bytes] | None = None
        self._lock = threading.RLock()

    def _open(self) -> IO[bytes]:
        check_private(os.lstat(self.path), self.path)
        return open(self.path, "rb")

    def heads(self) -> Iterator[Head]:
        """Yield the head of each whole record. A torn end is passed over, and so is damage, which is noted."""
        with nullcontext(self._file) if self._file else self._open() as file:
            file.seek(0)
            self.size = size = os.fstat(file.fileno()).st_size
            _check_header(file.read(len(HEADER) + len(MARK)), self.path)
            offset, has_skipped = len(HEADER), False
            while offset < size:
                file.seek(offset)
                if not (fields := _unpack(file.read(_HEAD.size), offset)):
                    offset, has_skipped = _next_mark(file, offset + 1, size), True
                    continue
                self.is_damaged |= has_skipped
                start, offset = offset, offset + _HEAD.size + fields[3] + fields[4]
                if offset <= size:
                    yield Head(start, *fields[1:4])

    def read(self, offset: int, with_pickle: bool = True) -> tuple[bytes, bytes] | None:
        """Return a record's files and pickle, or None if it is damaged. Without the pickle, that cannot be told."""
        with self._lock:
            file = self._file = self._file or self._open()
            file.seek(offset)
            if not (fields := _unpack(file.read(_HEAD.size), offset)):
                return None
            files = file.read(fields[3]) if fields[3] else b""
            if not with_pickle:
                return files, b""
            pickled = file.read(fields[4])
        return (files, pickled) if xxhash.xxh3_64_intdigest(pickled, _seed_of(files)) == fields[5] else None

    def hold(self) -> bool:
        """Keep to the file that now has its name. Returns False if that has changed, or its run still goes on."""
        self._file = file = self._file or self._open()
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # a file system may have no locks, and then only growth shows a run
        return os.fstat(file.fileno()).st_size == self.size

    def close(self) -> None:
        """A later read opens it again."""
        if self._file:
            self._file.close()
            self._file = None

    __del__ = close


def _seed_of(files: bytes) -> int:
    return xxhash.xxh3_64_intdigest(files) if files else 0


def _checksum(record: Record) -> int:
    if len(record.pieces) == 1:
        return xxhash.xxh3_64_intdigest(record.pieces[0], _seed_of(record.files))
    checksum = xxhash.xxh3_64(seed=_seed_of(record.files))
    for piece in record.pieces:
        checksum.update(piece)
    return checksum.intdigest()


class SegmentWriter:
    """A new file. Raises FileExistsError if there is one, so no two runs share a file, with or without locks."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, stat.S_IRUSR | stat.S_IWUSR)
        self._file = open(descriptor, "ab", buffering=PIECE_BYTES // 4)  # noqa: SIM115
        with suppress(OSError):  # Lustre may be mounted without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._offset = self._file.write(HEADER)

    def append(self, records: Iterable[Record]) -> None:
        """When it returns, the records outlive this process. Raises OSError, after which it must not be used."""
        for record in records:
            size = sum(map(len, record.pieces))
            head = _HEAD.pack(MARK, record.key, record.version, len(record.files), size, _checksum(record), 0)
            checksum = xxhash.xxh3_64_intdigest(head := head[:_CHECKED_BYTES], self._offset)
            self._file.writelines((head, checksum.to_bytes(8, "little"), record.files, *record.pieces))
            self._offset += _HEAD.size + len(record.files) + size
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        if not os.fstat(self._file.fileno()).st_nlink:
            raise FileNotFoundError(0, "its file has been deleted")

    def close(self) -> None:
        self._file.close()
