"""Text files as editors save them: scripts, settings, lists of commands and logs."""

from __future__ import annotations

import math
import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, cast

from slurmkit.errors import BadValueError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

WIDE_ENCODINGS = ("utf_32", "utf_16")  # these fit only a file that starts with their byte-order mark
_ENCODINGS = [*WIDE_ENCODINGS, "utf_8", "cp1252", "latin_1"]  # the last fits any bytes


def _decoded(data: bytes) -> CharsetMatch:
    from charset_normalizer import from_bytes  # slow to import, and most commands read no text file

    # A sample of one byte makes it go by what decodes. It would otherwise rank by language, which misreads scripts.
    matches = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return cast("CharsetMatch", matches.best())


def encoding_of(data: bytes) -> str:
    return _decoded(data).encoding


def decode(data: bytes) -> str:
    """Return the text, with Unix line ends and without a byte-order mark."""
    return re.sub(r"\r\r?\n|\r", "\n", str(_decoded(data)))


def read_bytes(path: Path, most_bytes: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most_bytes)
    except OSError as error:
        raise BadValueError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    return decode(read_bytes(path))


def write_atomically(path: Path, data: bytes, mode: int) -> None:
    """Replace a file in one step. Readers see the old file or the new one, never a part."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name[:100]}.", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.chmod(file.name, mode)
            os.replace(file.name, path)
        except BaseException:
            os.unlink(file.name)
            raise
