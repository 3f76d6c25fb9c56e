"""A log as blocks of whole lines, however it was compressed or saved, in a few MB of memory."""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, Optional, cast

from slurmkit.diagnose.logs import LogError
from slurmkit.diagnose.logs.lines import as_written
from slurmkit.textfile import WIDE_ENCODINGS, encoding_of

BLOCK_BYTES = 1 << 17  # small enough for each pass over it to find it in the CPU's cache
LONGEST_LINE = 1 << 20
LARGEST_COMPRESSED_READ = 1 << 15
KEPT_OF_A_LONG_LINE = 4096
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
OnProgress = Callable[[str, int, Optional[int]], None]  # a file's name, the bytes read of it, and its size


def _decompressed(file: io.BufferedReader) -> Any:
    # The last xopen for Python 3.9 takes a zstd file that is cut short for a whole one.
    if sys.version_info < (3, 10) and file.peek(4).startswith(_ZSTD_MAGIC):
        return importlib.import_module("backports.zstd").open(file)
    from xopen import xopen  # slow to import, and most users can read no log

    return xopen(file, "rb", threads=0)


def _pieces(file: io.BufferedReader) -> Iterator[bytes]:
    with _decompressed(file) as opened:
        stream, done = cast(io.BufferedIOBase, opened), 0
        # A damaged archive loses all of its last read, so each read is small beside what has been read already.
        while piece := stream.read1(BLOCK_BYTES if opened is file else min(done // 1000 + 4, LARGEST_COMPRESSED_READ)):
            done += len(piece)
            yield piece


def _in_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Convert UTF-16 and UTF-32 to UTF-8. Of any other log, just the lines that match are ever decoded."""
    first = next(pieces, b"")
    pieces = itertools.chain([first], pieces)
    if (encoding := encoding_of(first[:4])) in WIDE_ENCODINGS:
        return map(str.encode, codecs.iterdecode(pieces, encoding, "replace"))
    return pieces


class LogFile:
    """A log to read. `name` is a path, or - for standard input."""

    def __init__(self, name: str, progress: OnProgress = lambda name, done, size: None) -> None:
        self.name, self._progress = "stdin" if name == "-" else name, progress
        self.notes: set[str] = set()
        self.starts_like_binary = False
        try:
            self._file: Any = sys.stdin.buffer if name == "-" else open(name, "rb")  # noqa: SIM115
        except OSError as error:
            raise LogError(f"cannot read {name}: {error.strerror}") from None
        status = os.fstat(self._file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.modified = status.st_mtime if self.size else time.time()
        self._path = name if self.size is not None and name != "-" else None
        if self._path:  # a cluster can have more logs than a process may hold open
            self._file.close()

    def keep_for_rereading(self) -> None:
        if self.size is None:
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(self._file, copy)
            copy.flush()
            self._file, self.size = copy, copy.tell()

    def _chunks(self) -> Iterator[bytes]:
        """Yield the decompressed bytes.

        All but the last have at least BLOCK_BYTES. The first is larger, so that a pasted mail is in one piece.
        """
        # Opened by its descriptor, so that its content tells the compression and not the end of its name.
        with open(os.open(self._path, os.O_RDONLY) if self._path else os.dup(self._file.fileno()), "rb") as file:
            if self.size is not None:
                file.seek(0)
            pieces, size, done, wanted = [], 0, 0, 8 * BLOCK_BYTES
            try:
                for piece in _in_utf8(_pieces(file)):
                    pieces.append(piece)
                    size, done = size + len(piece), done + len(piece)
                    if size >= wanted:
                        self._progress(self.name, done if self.size is None else file.tell(), self.size)
                        yield b"".join(pieces)
                        pieces, size, wanted = [], 0, BLOCK_BYTES
            except Exception as error:  # each decompressor has errors of its own
                if not done:
                    raise LogError(f"cannot read {self.name}: {error}") from None
                self.notes.add(f"{self.name} is damaged or cut short ({error}); only its start was read.")
            yield b"".join(pieces)

    def blocks(self) -> Iterator[bytes]:
        """Yield the log in blocks, each of which ends with a line end."""
        carried, started = b"", False
        for chunk in self._chunks():
            text = chunk if b"\n" in chunk else chunk.replace(b"\r", b"\n")
            if not started:
                text = text.lstrip(b"\0")  # logrotate's copytruncate can leave a hole of NULs at the start
                started, self.starts_like_binary = bool(text.strip()), b"\0" in text[:512]
                if len(text) > LONGEST_LINE // 2 and b"\n" not in text:
                    raise LogError(f"{self.name} starts with a line of over 512 KiB, so it is not one of Slurm's logs")
            if end := text.rfind(b"\n") + 1:
                yield as_written(b"".join((carried, memoryview(text)[:end])))
                carried = text[end:]
            elif len(carried) + len(text) < LONGEST_LINE:
                carried += text
            else:
                carried = (carried + text)[:KEPT_OF_A_LONG_LINE]
                self.notes.add(f"{self.name} has a line of over 1 MiB; only its start was read.")
        if not started:
            raise LogError(f"{self.name} is empty or blank; give the log that has the job")
        if carried:
            yield as_written(carried + b"\n")
