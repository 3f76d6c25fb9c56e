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


def _read_chunk(stream: Any) -> tuple[bytearray, Exception | None]:
    """Into a buffer of ours, so that we keep what a damaged archive gave before it failed."""
    chunk, size = bytearray(BLOCK_BYTES), 0
    try:
        while size < BLOCK_BYTES and (count := stream.readinto1(memoryview(chunk)[size:])):
            size += count
    except Exception as error:  # each decompressor has errors of its own
        return chunk.rstrip(b"\0"), error
    return (chunk if size == BLOCK_BYTES else chunk[:size]), None


def _narrowed(chunks: Iterator[bytearray]) -> Iterator[bytes | bytearray]:
    """UTF-16 and UTF-32 become UTF-8. Any other log stays as it is, since only the lines that match are decoded."""
    first = next(chunks)
    whole = itertools.chain([first], chunks)
    if (encoding := encoding_of(bytes(first[:4]))) in WIDE_ENCODINGS:
        return map(str.encode, codecs.iterdecode(map(bytes, whole), encoding, "replace"))
    return whole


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

    def _chunks(self, progress: Callable[[int], None]) -> Iterator[bytearray]:
        """All but the last have BLOCK_BYTES."""
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(self._path, "rb")) if self._path else self._file
            # Opened again without its name, so that its content tells the compression and not its ending.
            file = stack.enter_context(open(file.fileno(), "rb", closefd=False))
            if self.size is not None:
                file.seek(0)
            stream, done = stack.enter_context(xopen(file, "rb", threads=0)), 0
            while True:
                chunk, damage = _read_chunk(stream)
                done += len(chunk)
                progress(done if self.size is None else file.tell())
                if damage and not done:
                    raise LogError(f"cannot read {self.name}: {damage}")
                if damage:
                    self._note(f"{self.name} is damaged or cut short ({damage}); only its start was read.")
                yield chunk
                if damage or len(chunk) < BLOCK_BYTES:
                    return

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def blocks(self, progress: Callable[[int], None]) -> Iterator[bytes]:
        """Each block ends with a line end. `progress` is told how many of the file's bytes have been read."""
        carried, started = b"", False
        for chunk in _narrowed(self._chunks(progress)):
            text = chunk if b"\n" in chunk else chunk.replace(b"\r", b"\n")
            if not started:
                text = text.lstrip(b"\0")  # logrotate's copytruncate can leave a hole of NULs at the start
                started, self.starts_like_binary = bool(text.strip()), b"\0" in text[:512]
                if len(text) > BLOCK_BYTES // 2 and b"\n" not in text:
                    raise LogError(f"{self.name} starts with a line of over 512 KiB, so it is not one of Slurm's logs")
            if end := text.rfind(b"\n") + 1:
                yield b"".join((carried, memoryview(text)[:end]))
                carried = bytes(text[end:])
            elif len(text) < BLOCK_BYTES:
                carried += text
            else:
                carried = (carried + text)[:KEPT_OF_A_LONG_LINE]
                self._note(f"{self.name} has a line of over 1 MiB; only its start was read.")
        if not started:
            raise LogError(f"{self.name} is empty or blank; give the log that has the job")
        if carried:
            yield carried + b"\n"
