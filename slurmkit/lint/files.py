"""Finding job scripts in folders, and writing repaired ones back."""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from slurmkit.errors import BadValueError
from slurmkit.lint.saved_text import read_saved_text
from slurmkit.textfile import read_bytes, write_atomically

_SUFFIXES = (".sbatch", ".slurm", ".sl", ".sb")
_BYTES_LOOKED_AT = 16384
_STARTS_AS_A_SCRIPT = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(#!|#SBATCH)")


def is_job_script(path: Path) -> bool:
    """By its suffix, or else by an #SBATCH line before its first command. A manual that shows one is no script."""
    if not path.is_file() or not path.stat().st_size:
        return False
    if path.suffix in _SUFFIXES:
        return True
    start = read_bytes(path, _BYTES_LOOKED_AT).replace(b"\0", b"")
    if not (match := _STARTS_AS_A_SCRIPT.match(start)):
        return False
    lines = start[match.start(2) :].splitlines()
    is_shell = lines[0].startswith(b"#SBATCH") or bool(re.search(rb"sh\b", lines[0]))
    for line in lines:
        if line.startswith(b"#SBATCH"):
            return True
        if line.strip()[:1] not in (b"", b"#") and (not is_shell or b"<<" in line):
            return False  # what follows may be another job's script, which this one writes
    return False


def files_under(folder: Path, on_error: Callable[[str], None]) -> Iterator[Path]:
    """Hidden files and folders are left out, and links to folders are not followed."""

    def fail(error: OSError) -> None:
        on_error(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def rewrite(path: Path, data: bytes) -> None:
    """The file keeps its mode, and a link to it stays a link."""
    target = path.resolve()
    if not target.is_file() or not os.access(target, os.W_OK):
        raise BadValueError("cannot be written, so it is unchanged; make it writable, or use --diff")
    try:
        write_atomically(target, data, stat.S_IMODE(target.stat().st_mode))
    except OSError as error:
        raise BadValueError(f"cannot be written ({error.strerror}), so it is unchanged") from None


def _lines_as_saved(data: bytes) -> list[str]:
    saved = read_saved_text(data)
    lines = [line + end.removesuffix("\n") for line, end in zip(saved.lines, [*saved.line_ends, ""])]
    if saved.has_bom:
        lines[0] = f"\ufeff{lines[0]}"
    return lines if lines[-1] else lines[:-1]


def diff(name: str, old: bytes, new: bytes) -> Iterator[str]:
    """Yield a unified diff. A repair adds and removes no line, so lines are compared in pairs.

    difflib would take seconds for some thousands of lines, since its time grows with the square of the changes.
    """
    old_lines, new_lines = _lines_as_saved(old), _lines_as_saved(new)
    changed = [pair[0] != pair[1] for pair in zip(old_lines, new_lines)]
    if any(changed):
        yield from (f"--- {name}", f"+++ {name} (fixed)")
    start = 0
    for is_changed, run in itertools.groupby(changed):
        end = start + len(list(run))
        if is_changed:
            yield f"@@ -{start + 1},{end - start} +{start + 1},{end - start} @@"
            yield from (f"-{line}" for line in old_lines[start:end])
            yield from (f"+{line}" for line in new_lines[start:end])
        start = end
