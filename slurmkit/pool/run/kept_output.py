"""A private copy of what a run prints in a job, to print again if it is lost.

Slurm empties a job's output file on a requeue, and so does a script's `>`, while the journal still has the lines as
done. The copy is a series of pieces, each a row of JSON and then the bytes that were printed.
"""

from __future__ import annotations

import io
import json
import os
import stat
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from slurmkit.pool.run.privacy import open_private

MOST_BYTES = 1 << 30  # past this, only checksums are kept


class Piece(NamedTuple):
    """One write to stdout or stderr."""

    stream: str
    job: str
    restarts: str
    file: str | None  # None for a pipe
    end: int  # its offset in that file
    size: int
    checksum: int
    is_kept: bool


def write_all(file: IO[bytes], data: bytes) -> None:
    """An unbuffered file may take only a part at a time."""
    while data:
        data = data[file.write(data) :]


def _pieces(path: Path) -> Iterator[tuple[Piece, bytes]]:
    """Yield the pieces before the first that is torn, and none if the copy is another user's."""
    with suppress(FileNotFoundError, PermissionError, ValueError, TypeError), path.open("rb") as file:
        while row := file.readline():
            piece = Piece(**json.loads(row))
            data = file.read(piece.size) if piece.is_kept else b""
            if piece.is_kept and zlib.crc32(data) != piece.checksum:
                return
            yield piece, data


class _Destination:
    """Where stdout or stderr goes."""

    def __init__(self, stream: TextIO, undo: ExitStack) -> None:
        self.stream = stream
        self.file: str | None = None
        self._reader: IO[bytes] | None = None
        mode = os.fstat(stream.fileno()).st_mode if stream else stat.S_IFCHR
        self.is_device = stat.S_ISCHR(mode)  # a terminal, /dev/null, or closed
        if stat.S_ISREG(mode):
            with suppress(OSError):
                self.file = os.readlink(link := f"/proc/self/fd/{stream.fileno()}")
                self._reader = undo.enter_context(io.FileIO(link))

    def has(self, piece: Piece) -> bool:
        if not self._reader or piece.end < piece.size:
            return False
        found = os.pread(self._reader.fileno(), piece.size, piece.end - piece.size)
        return len(found) == piece.size and zlib.crc32(found) == piece.checksum

    def write(self, data: bytes) -> int:
        """Returns the offset of its end in the file."""
        self.stream.flush()
        self.stream.buffer.write(data)
        self.stream.flush()
        return os.lseek(self.stream.fileno(), 0, os.SEEK_CUR) if self.file else 0


class _Tee(io.RawIOBase):
    def __init__(self, output: KeptOutput, stream: str) -> None:
        self._output, self._stream = output, stream

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._output.print(self._stream, bytes(data))
        return len(data)


class KeptOutput:
    """Make it in a job, with the journal locked. Close it afterwards."""

    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self._path = path
        self._job, self._restarts = environ["SLURM_JOB_ID"], environ.get("SLURM_RESTART_COUNT", "0")
        self._undo = ExitStack()
        self._destinations = {name: _Destination(getattr(sys, name), self._undo) for name in ("stdout", "stderr")}
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._bytes = 0
        self._is_synced = True
        self._error: OSError | None = None

    def _is_lost(self, piece: Piece) -> bool:
        """Whether this run's output should have it and does not. What an earlier job put in a pipe may be lost."""
        destination = self._destinations[piece.stream]
        was_requeued = piece.job == self._job and piece.restarts != self._restarts
        # A pipe may lead to the same file as before, as with tee. That chance is not worth running every line again.
        is_same_place = piece.file == destination.file and (piece.file or (piece.job != self._job and piece.is_kept))
        belongs_here = was_requeued or bool(is_same_place)
        return belongs_here and not destination.is_device and not destination.has(piece)

    def can_restore(self) -> bool:
        """Tell whether all can be printed again. It cannot if something is lost that there was no room to keep."""
        return not any(not piece.is_kept and self._is_lost(piece) for piece, _ in _pieces(self._path))

    def restore(self) -> bool:
        """Print what is lost, and note where it now is. Returns whether any was. Raises OSError if either fails."""
        # All are looked for first, as printing one could put the same bytes in the place of another.
        lost = [self._is_lost(piece) for piece, _ in _pieces(self._path)]
        if not lost:
            self._path.unlink(missing_ok=True)
            return False
        draft = self._path.with_name(f"{self._path.name}.new")
        self._create(draft)
        for is_lost, (piece, data) in zip(lost, _pieces(self._path)):
            if is_lost:
                self.print(piece.stream, data)
            else:
                self._add(piece, data)
        self.sync()
        draft.replace(self._path)
        return any(lost)

    def _create(self, path: Path) -> IO[bytes]:
        path.unlink(missing_ok=True)
        self._file = self._undo.enter_context(io.FileIO(path, "x", opener=open_private))
        return self._file

    def _add(self, piece: Piece, data: bytes) -> None:
        with self._lock:
            if self._error:
                return
            try:
                write_all(self._file or self._create(self._path), json.dumps(piece._asdict()).encode() + b"\n" + data)
            except OSError as error:
                self._error = error
            self._bytes += len(data)
            self._is_synced = False

    def print(self, stream: str, data: bytes) -> None:
        destination = self._destinations[stream]
        end, is_kept = destination.write(data), self._bytes + len(data) <= MOST_BYTES
        piece = Piece(stream, self._job, self._restarts, destination.file, end, len(data), zlib.crc32(data), is_kept)
        self._add(piece, data if is_kept else b"")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep what is written to `sys.stdout` and `sys.stderr` meanwhile."""
        with ExitStack() as undo:
            for name, redirect in (("stdout", redirect_stdout), ("stderr", redirect_stderr)):
                if not (destination := self._destinations[name]).is_device:
                    encoding, errors = destination.stream.encoding, destination.stream.errors
                    tee: Any = _Tee(self, name)
                    undo.enter_context(redirect(io.TextIOWrapper(tee, encoding, errors, write_through=True)))
            yield

    def sync(self) -> None:
        """Make the copy outlast this node. Raises OSError if some of it could not be written."""
        with self._lock:
            if self._error:
                raise self._error
            file, self._is_synced = None if self._is_synced else self._file, True
        if file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._undo.close()
