"""Replacing files in Slurm's configuration directory while Slurm reads them."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import os
import shutil
import stat
from dataclasses import dataclass, field
from pathlib import Path

from slurmkit.findings import Finding
from slurmkit.site import PolicyError
from slurmkit.textfile import read_bytes, write_atomically


@dataclass
class InstallReport:
    """What an install did. This record is `--json` of `policy install` and `spank install`."""

    changed: bool = False
    """In a dry run, whether a real one would change anything."""
    dry_run: bool = False
    messages: list[str] = field(default_factory=list)
    diff: list[str] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """What stopped the install."""


def diff(name: str, old: str, new: str) -> list[str]:
    labels = f"{name} (installed)", f"{name} (new)"
    return list(difflib.unified_diff(old.splitlines(), new.splitlines(), *labels, lineterm=""))


def read_if_there(path: Path) -> bytes | None:
    return read_bytes(path) if path.exists() else None


def users_can_read(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IROTH)


def is_up_to_date(path: Path, data: bytes) -> bool:
    return read_if_there(path) == data and users_can_read(path)


def require_writable(directory: Path) -> None:
    if not directory.is_dir():
        raise PolicyError(f"there is no directory {directory}; make it first")
    if os.statvfs(directory).f_flag & os.ST_RDONLY:
        fix = "run this where it can be written, or stage the files with --root"
        raise PolicyError(f"{directory} is on a read-only file system; {fix}")
    if not os.access(directory, os.W_OK):
        raise PolicyError(f"{directory} is read-only for you; run this as root, or give another --conf-dir")


def copy(path: Path, target: Path) -> None:
    """Copy a file with its owner, or a symbolic link as such."""
    shutil.copy2(path, target, follow_symlinks=False)
    with contextlib.suppress(PermissionError):
        os.chown(target, path.lstat().st_uid, path.lstat().st_gid, follow_symlinks=False)


def back_up(path: Path) -> Path:
    """Copy a file, or a symbolic link as such, to a name that holds no earlier backup."""
    require_writable(path.parent)
    names = (path.with_name(f"{path.name}.backup-{number}") for number in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    try:
        copy(path, backup)
    except OSError as error:
        raise PolicyError(f"cannot back up {path}: {error.strerror}; it is unchanged") from None
    return backup


def replace(path: Path, data: bytes, owner: int | None = None) -> None:
    """Replace a file. Every user can read it, whatever the umask, unless it is for `owner` alone."""
    require_writable(path.parent)
    try:
        if owner is None:
            write_atomically(path, data, 0o644)
        else:
            write_atomically(draft := path.with_name(f".{path.name}.new"), data, 0o600)
            os.chown(draft, owner, -1)
            os.replace(draft, path)
    except OSError as error:
        raise PolicyError(f"cannot write {path}: {error.strerror}; it is unchanged") from None
