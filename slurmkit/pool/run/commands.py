"""A file of shell commands, one to a line."""

from __future__ import annotations

import codecs
import os
import shutil
import signal
import subprocess
import time
from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.textfile import WIDE_ENCODINGS, encoding_of

SIGNAL_SECONDS = 1.0


class ShellCommand(NamedTuple):
    number: int
    command: bytes  # as in the file, since the names in it need not be UTF-8

    @property
    def text(self) -> str:
        return self.command.decode(errors="replace")


def parse_commands(data: bytes, name: str) -> list[ShellCommand]:
    """Leaves out blank lines and comments. `name` is the file's, for errors."""
    if (encoding := encoding_of(data)) in WIDE_ENCODINGS:  # a shell reads the others as they are
        data = data.decode(encoding).encode()
    lines = []
    # Old editors end a file with Ctrl-Z. A lone CR ends a line only where nothing else does.
    for number, raw in enumerate(data.rstrip(b"\x1a").split(b"\n" if b"\n" in data else b"\r"), 1):
        # Files joined by cat have a BOM in the middle.
        line = ShellCommand(number, raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r"))
        if b"\0" in raw:
            raise BadValueError(
                f"{name}, line {number}, has a NUL byte, as in damaged UTF-16; give a text file, saved as UTF-8"
            )
        if line.text.strip()[:1] in ("", "#"):
            continue
        if (len(line.command) - len(line.command.rstrip(b"\\"))) % 2:
            raise BadValueError(f"{name}, line {number}, ends in a backslash; each line runs alone, so join the two")
        lines.append(line)
    return lines


def run_command(command: bytes) -> int:
    """In a worker. Returns the exit status, which is negative for a signal."""
    status = subprocess.call([shutil.which("bash") or "sh", "-c", "--", os.fsdecode(command)])
    if status in (-signal.SIGTERM, 128 + signal.SIGTERM):
        time.sleep(SIGNAL_SECONDS)  # if Slurm is ending the job this worker is next, and the line must be run again
    return status
