"""A log as blocks of whole lines, however it was compressed or saved, in a few MB of memory."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from xopen import xopen

from slurmkit.diagnose.logs import LogError
from slurmkit.textfile import WIDE_ENCODINGS, encoding_of

BLOCK_BYTES = 1 << 20
KEPT_OF_A_LONG_LINE = 4096


class LogFile:
    """`name` is a path, or - for standard input."""

    def __init__(self, name: str) -> None:
        self.name = "stdin" if name == "-" else name
        self.notes: list[str] = []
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

    def _read(self, file: Any) -> Iterator[bytes]:
        """In UTF-8, or else as it is. read1 hands over all that a damaged archive holds before it fails."""
        # A file object without a name, so that its content tells the compression, and not its ending.
        with open(file.fileno(), "rb", closefd=False) as nameless, xopen(nameless, "rb", threads=0) as opened:
            stream: Any = opened
            pieces = iter(lambda: stream.read1(BLOCK_BYTES), b"")
            first = next(pieces, b"")
            pieces = itertools.chain([first], pieces)
            if (encoding := encoding_of(first[:4])) in WIDE_ENCODINGS:
                pieces = map(str.encode, codecs.iterdecode(pieces, encoding, "replace"))
            yield from pieces

    def _chunks(self, progress: Callable[[int], None]) -> Iterator[bytes]:
        """All but the last have at least BLOCK_BYTES."""
        with open(self._path, "rb") if self._path else contextlib.nullcontext(self._file) as file:
            if self.size is not None:
                os.lseek(file.fileno(), 0, os.SEEK_SET)
            parts, size, done = [], 0, 0
            try:
                for part in self._read(file):
                    parts.append(part)
                    size, done = size + len(part), done + len(part)
                    if size >= BLOCK_BYTES:
                        progress(done if self.size is None else os.lseek(file.fileno(), 0, os.SEEK_CUR))
                        yield b"".join(parts)
                        parts, size = [], 0
            except Exception as error:  # each decompressor has errors of its own
                if not done:
                    raise LogError(f"cannot read {self.name}: {error}") from None
                self._note(f"{self.name} is damaged or cut short ({error}); only its start was read.")
            if size:
                yield b"".join(parts)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def blocks(self, progress: Callable[[int], None]) -> Iterator[bytes]:
        """Each block ends with a line end. `progress` is told how many of the file's bytes have been read."""
        carried, started = b"", False
        for chunk in self._chunks(progress):
            text = chunk if b"\n" in chunk else chunk.replace(b"\r", b"\n")
            if not started:
                text = text.lstrip(b"\0")  # logrotate's copytruncate can leave a hole of NULs at the start
                started, self.starts_like_binary = bool(text.strip()), b"\0" in text[:512]
                if len(text) > BLOCK_BYTES // 2 and b"\n" not in text:
                    raise LogError(f"{self.name} starts with a line of over 512 KiB, so it is not one of Slurm's logs")
            if end := text.rfind(b"\n") + 1:
                yield b"".join((carried, memoryview(text)[:end]))
                carried = text[end:]
            elif len(text) < BLOCK_BYTES:
                carried += text
            else:
                carried = (carried + text)[:KEPT_OF_A_LONG_LINE]
                self._note(f"{self.name} has a line of over 1 MiB; only its start was read.")
        if not started:
            raise LogError(f"{self.name} is empty or blank; give the log that has the job")
        if carried:
            yield carried + b"\n"
