"""Job scripts as files: finding them, reading their lines however an editor saved them, and writing them back."""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from slurmkit.errors import BadValueError
from slurmkit.findings import Finding
from slurmkit.lint.catalog import Position, finding
from slurmkit.textfile import WIDE_ENCODINGS, encoding_of, read_bytes, write_atomically

_BOM = "\ufeff"


@dataclass
class SavedText:
    encoding: str
    has_bom: bool
    lines: list[str]
    line_ends: list[str]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def _bom(self) -> Finding | None:
        message = "sbatch refuses a script that starts with a byte-order mark"
        if self.encoding in WIDE_ENCODINGS:
            message += f", and this one is saved as {self.encoding.upper().replace('_', '-')}"
        fix = "save it as UTF-8 with no BOM, as `slurmkit lint --fix` does"
        return finding("bom", Position(), message, fix) if self.has_bom else None

    def _crlf(self) -> Finding | None:
        for index, end in enumerate(self.line_ends):
            if end != "\n":
                message = "sbatch refuses a script with CRLF line ends"
                if end == "\r":
                    message = "the lines end in CR alone, so Slurm sees one long line"
                place = Position(index + 1, len(self.lines[index]) + 1)
                return finding("crlf", place, message, "save it with Unix line ends, as `slurmkit lint --fix` does")
        return None

    def findings(self) -> Iterator[Finding]:
        return filter(None, (self._bom(), self._crlf()))

    def is_refused(self) -> bool:
        return self.has_bom or any(end.endswith("\r\n") for end in self.line_ends)

    def to_bytes(self, lines: list[str], is_on: Callable[[Finding], bool]) -> bytes:
        """Encode these lines as sbatch wants them. What a rule that is off would change is kept."""
        bom, crlf = self._bom(), self._crlf()
        ends = self.line_ends if crlf and not is_on(crlf) else ["\n"] * len(self.line_ends)
        text = "".join(line + end for line, end in itertools.zip_longest(lines, ends, fillvalue=""))
        keeps_bom = bom is not None and not is_on(bom)
        if self.encoding in WIDE_ENCODINGS:
            return text.encode(self.encoding if keeps_bom else "utf_8")
        return (_BOM + text if keeps_bom else text).encode(self.encoding)


def read_saved_text(data: bytes) -> SavedText:
    encoding = encoding_of(data)
    text = data.decode(encoding)
    has_bom = encoding in WIDE_ENCODINGS or text.startswith(_BOM)
    # A CR inside a line may be meant, as in `tr -d`. It ends lines only in a file whose first line ends so.
    has_cr_alone = re.match(r"[^\r\n]*\r(?!\r?\n)", text)
    pieces = re.split(r"(\r\n|\r|\n)" if has_cr_alone else r"(\r{0,3}\n)", text.removeprefix(_BOM))
    return SavedText(encoding, has_bom, pieces[::2], pieces[1::2])


_SUFFIXES = (".sbatch", ".slurm", ".sl", ".sb")
_TEMPLATE_SUFFIXES = frozenset(".j2 .jinja .jinja2 .tmpl .tpl .template .in .erb .mako .mustache".split())
_FIELD_OF_A_TEMPLATE = re.compile(
    rb"^#SBATCH[^#\n]{0,200}?(\{[{%]|(?<!\$)\{\w*\}|<%|\b__[A-Z]\w*__|=%s$|XXX\w+XXX|@\w+@|%\(\w+\))|^[ \t]*\{% ", re.M
)
_BYTES_LOOKED_AT = 16384
_STARTS_AS_A_SCRIPT = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(#!|#SBATCH)")


def is_job_script(path: Path) -> bool:
    """Tell a job script by its suffix, or by an #SBATCH line before its first command.

    A manual that shows one is none, and nor is a template for one.
    """
    if not path.is_file() or not path.stat().st_size or not _TEMPLATE_SUFFIXES.isdisjoint(path.suffixes):
        return False
    if _FIELD_OF_A_TEMPLATE.search(start := read_bytes(path, _BYTES_LOOKED_AT).replace(b"\0", b"")):
        return False
    if path.suffix in _SUFFIXES:
        return True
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
    """Yield the files under a folder. Hidden files and folders are left out, and links to folders are not followed."""

    def fail(error: OSError) -> None:
        on_error(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def rewrite(path: Path, data: bytes) -> None:
    """Replace a script's bytes. The file keeps its mode, and a link to it stays a link."""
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
