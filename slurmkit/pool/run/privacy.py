"""Keeping the commands' text, which may hold secrets, from users who cannot read the file of commands."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OWNER_ONLY = 0o600
# bash quotes a command that a signal has ended, unless it has a trap for that signal.
_TRAP = "trap : KILL ABRT SEGV BUS FPE ILL XCPU XFSZ ALRM TRAP SYS"
# A subshell inherits no trap but DEBUG, which sets the others again. The last argument keeps $_ as it was.
_TRAP_IN_SUBSHELLS = (
    f'_slurmkit_quiet() {{ [ "${{_slurmkit_quieted-}}" = "$BASHPID" ] || {_TRAP}; _slurmkit_quieted=$BASHPID; }}; '
    """set -T; trap '_slurmkit_quiet "$_"' DEBUG"""
)
_UNPARSED = "echo 'slurmkit: bash cannot parse this line, which is private; run bash -n on the file' >&2; exit 2"


def unquotable(script: str, line: str, parses: Callable[[str], bool]) -> str:
    """Change the `script` that runs `line` so that bash's own messages leave out its text."""
    if not parses(line):
        return _UNPARSED
    # A subshell with a trap forks for its last command, and then $! is no longer that command's process.
    has_subshells = re.search(r"[(|&]", line) and not re.search(r"\$\{?!", line)
    return f"{_TRAP_IN_SUBSHELLS if has_subshells else _TRAP}; {script}"


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """An opener for `open`, with which only the owner can read a new file."""
    return os.open(path, flags, OWNER_ONLY)


def _has_acl(path: Path) -> bool:
    """Tell whether the file has an ACL, in which case its mode does not tell who can read it."""
    with suppress(OSError, AttributeError):  # only Linux has listxattr
        return "system.posix_acl_access" in os.listxattr(path)
    return False


class Readers(NamedTuple):
    """Who can read the file of commands, besides its owner. The default is nobody, as for standard input."""

    group: int | None = None
    others: bool = False
    closed_folder: Path | None = None  # the nearest above it that not everyone can enter

    @classmethod
    def of(cls, path: Path) -> Readers:
        with suppress(OSError):
            path = path.resolve()
            status = path.stat()
            if status.st_mode & stat.S_IRGRP and not _has_acl(path):
                closed = (folder for folder in path.parents if folder.stat().st_mode & 0o011 != 0o011)
                return cls(status.st_gid, bool(status.st_mode & stat.S_IROTH), next(closed, None))
        return cls()

    def _excess_bits(self, path: Path) -> int:
        """The permissions of each class of user that can read `path`, and perhaps not the commands."""
        path = path.resolve()
        status = path.stat()
        is_as_hidden = not self.closed_folder or path.is_relative_to(self.closed_folder)
        if not stat.S_ISREG(status.st_mode) or (is_as_hidden and self.others):
            return 0
        has_same_group = is_as_hidden and status.st_gid == self.group and not _has_acl(path)
        group = stat.S_IRWXG if status.st_mode & stat.S_IRGRP and not has_same_group else 0
        return group | (stat.S_IRWXO if status.st_mode & stat.S_IROTH else 0)

    def cover(self, path: Path) -> bool:
        """Whether all who can read `path` can read the commands too. True if it is no file, as for a terminal."""
        try:
            return not self._excess_bits(path)
        except OSError as error:
            return isinstance(error, FileNotFoundError)  # which a pipe is, once its name is resolved

    def restrict(self, path: Path) -> None:
        """Change the file's mode, if need be, so that nobody else can read it."""
        if excess := self._excess_bits(path):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~excess)
