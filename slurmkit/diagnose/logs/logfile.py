"""A log as blocks of whole lines, however it was compressed or saved, in a few MB of memory."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import shutil
import stat
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from slurmkit.diagnose.logs import LogError

BLOCK_BYTES = 1 << 20
_TEXT = bytes(range(32, 256)) + b"\t\n\r\f\x1b"


def _zstd(file: IO[bytes]) -> Any:
    import zstandard

    return io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False))


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": _zstd,
}


class LogFile:
    """`name` is a path, or - for standard input."""

    def __init__(self, name: str) -> None:
        self.name = "stdin" if name == "-" else name
        self.notes: list[str] = []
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
            self._file, self.size = copy, copy.tell()

    def _chunks(self, progress: Callable[[int], None]) -> Iterator[bytes]:
        with open(self._path, "rb") if self._path else contextlib.nullcontext(self._file) as file:
            if self.size is not None:
                file.seek(0)
            head = file.peek(6)
            stream = next((opener(file) for magic, opener in _OPENERS.items() if head.startswith(magic)), file)
            # read1 hands over all that a damaged archive holds before it fails.
            read, decoder, done = stream.read if stream is file else stream.read1, None, 0
            while True:
                parts, size, damage = [], 0, None
                try:
                    while size < BLOCK_BYTES and (part := read(BLOCK_BYTES - size)):
                        parts.append(part)
                        size += len(part)
                except Exception as error:
                    if not isinstance(error, (OSError, EOFError, zlib.error, lzma.LZMAError)) and "zstd" not in str(
                        error
                    ):
                        raise
                    damage = error
                chunk = b"".join(parts)
                if not done and chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    decoder = codecs.getincrementaldecoder("utf-16")("replace")
                done += size
                progress(done if self.size is None else file.tell())
                if chunk:
                    yield decoder.decode(chunk).encode() if decoder else chunk
                if damage and not done:
                    raise LogError(f"cannot read {self.name}: {damage}")
                if damage:
                    self._note(f"{self.name} is damaged or cut short ({damage}); only its start was read.")
                if damage or size < BLOCK_BYTES:
                    return

    def _note(self, text: str) -> None:
        self.notes += [] if text in self.notes else [text]

    def _check_start(self, chunk: bytes) -> None:
        sample = chunk[:8192].replace(b"\0", b"")
        if len(sample.translate(None, _TEXT)) * 20 > len(sample) or chunk[:512].count(b"\0") > 128:
            raise LogError(
                f"{self.name} is binary, not a log; give it as text, or compressed by gzip, xz, bzip2 or zstd"
            )
        if len(chunk) > BLOCK_BYTES // 2 and b"\n" not in chunk and b"\r" not in chunk:
            raise LogError(f"{self.name} starts with a line of over 512 KiB, so it is not one of Slurm's logs")

    def blocks(self, progress: Callable[[int], None]) -> Iterator[bytes]:
        """Each block ends with a line end. `progress` is told how many of the file's bytes have been read."""
        carried, started, only_cr, any_bytes = b"", False, False, False
        for chunk in self._chunks(progress):
            any_bytes = True
            if not started:
                # logrotate's copytruncate can leave a hole of NULs at the start.
                chunk = chunk.lstrip(b"\0").removeprefix(codecs.BOM_UTF8)  # noqa: PLW2901
                if not chunk.strip():
                    carried += b"\n" * min(chunk.count(b"\n"), BLOCK_BYTES - len(carried))
                    continue
                self._check_start(chunk)
                started, only_cr = True, b"\n" not in chunk and b"\r" in chunk
            text = chunk.replace(b"\r", b"\n") if only_cr else chunk
            if end := text.rfind(b"\n") + 1:
                yield b"".join((carried, memoryview(text)[:end]))
                carried = text[end:]
            elif len(carried) < 4096:
                carried += text[:4096] if len(text) == BLOCK_BYTES else text
            if not end and len(text) == BLOCK_BYTES:
                self._note(f"{self.name} has a line of over 1 MiB; only its start was read.")
        if not started:
            raise LogError(
                f"{self.name} is {'blank, or all NUL bytes' if any_bytes else 'empty'}; give the log that has the job"
            )
        if carried:
            yield carried + b"\n"
