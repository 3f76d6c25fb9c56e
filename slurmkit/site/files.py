"""Replacing files in Slurm's configuration directory while Slurm reads them."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
from pathlib import Path

from slurmkit.site import PolicyError


def back_up(path: Path) -> Path:
    """Copy a file, or a symbolic link as such, to a name that holds no earlier backup."""
    names = (path.with_name(f"{path.name}.backup-{number}") for number in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    shutil.copy2(path, backup, follow_symlinks=False)
    return backup


def replace(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part. Every user's srun reads it, whatever root's umask is."""
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
            try:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                os.chmod(file.name, 0o644)
                os.replace(file.name, path)
            except BaseException:
                os.unlink(file.name)
                raise
    except OSError as error:
        raise PolicyError(f"cannot write {path}: {error.strerror}; it is unchanged") from None
