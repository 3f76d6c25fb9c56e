"""The #SBATCH lines of a job script."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

LARGEST_SCRIPT = 4 << 20  # sbatch's own default limit
_PREFIX = "#SBATCH"
_DIRECTIVE = re.compile(rf"{_PREFIX}(\s|-|$)")
_NEEDS_SHLEX = re.compile(r"""["'#\\]""")
_SEPARATORS = ("hetjob", "packjob")


def split_words(text: str) -> list[str]:
    if not _NEEDS_SHLEX.search(text):
        return text.split()  # as shlex would, in a twentieth of the time
    try:
        return shlex.split(text, comments=True)
    except ValueError:
        return text.split()


def is_directive(line: str) -> bool:
    return bool(_DIRECTIVE.match(line))


def read_directives(text: str) -> dict[int, list[str]]:
    """The words of each, by its line. sbatch reads none after the first command."""
    directives = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if is_directive(line):
            directives[number] = split_words(line.removeprefix(_PREFIX))
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return directives


def has_foreign_directives(text: str) -> bool:
    """sbatch translates those of PBS and LSF into options of its own, and we do not."""
    return bool(re.search(r"^#(PBS|BSUB)\s", text, re.M))


def as_command_line(directives: Iterable[list[str]]) -> list[str]:
    """The words that would say the same after `sbatch`."""
    return [":" if word.lower() in _SEPARATORS else word for words in directives for word in words]
