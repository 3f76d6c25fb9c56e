"""A script's bytes as lines, and back. sbatch refuses the line ends and the marks that some editors save."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from slurmkit.findings import Finding
from slurmkit.lint.catalog import Place, finding
from slurmkit.textfile import WIDE_ENCODINGS, encoding_of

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
        return finding("bom", Place(), message, fix) if self.has_bom else None

    def _crlf(self) -> Finding | None:
        for index, end in enumerate(self.line_ends):
            if end != "\n":
                message = "sbatch refuses a script with CRLF line ends"
                if end == "\r":
                    message = "the lines end in CR alone, so Slurm sees one long line"
                place = Place(index + 1, len(self.lines[index]) + 1)
                return finding("crlf", place, message, "save it with Unix line ends, as `slurmkit lint --fix` does")
        return None

    def findings(self) -> Iterator[Finding]:
        return filter(None, (self._bom(), self._crlf()))

    def is_refused(self) -> bool:
        return self.has_bom or any(end.endswith("\r\n") for end in self.line_ends)

    def to_bytes(self, lines: list[str], is_on: Callable[[Finding], bool]) -> bytes:
        """These lines, saved as sbatch wants them. What a rule that is off would change is kept."""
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
