"""Faults that an editor or a web page puts into a script."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

from slurmkit.escaping import quoted
from slurmkit.findings import Finding
from slurmkit.lint.script import TYPOGRAPHIC_DASHES, Script

_DASH = re.compile(rf"-?[{TYPOGRAPHIC_DASHES}]+-?[A-Za-z]|--[a-z-]+[{TYPOGRAPHIC_DASHES}]")


def check_bytes(data: bytes) -> Iterator[Finding]:
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        message = "sbatch refuses a script that starts with a byte-order mark"
        yield Finding("bom", message, "save it as UTF-8 with no BOM", line=1)
    if crlf := re.search(rb"\r\0?\n|\A[^\n]*\r", data):
        line = data.count(b"\n", 0, crlf.start()) + 1
        yield Finding("crlf", "sbatch refuses a script with CRLF line ends", "convert it with dos2unix", line)


def check_directives(script: Script) -> Iterator[Finding]:
    for line in script.late_directives:
        message = "sbatch ignores #SBATCH after the first command"
        yield Finding("late_directive", message, "move it above that command, or write ##SBATCH to disable it", line)
    lines = list(script.directives.items())
    lines += [(command.line, command.words) for command in script.commands if command.program not in ("echo", "printf")]
    for line, words in lines:
        if word := next(filter(_DASH.match, words), None):
            message = f"{quoted(word)} has a typographic dash, so it is not an option"
            yield Finding("typographic_dash", message, "type the dashes again as plain hyphens", line)
