"""The #SBATCH lines of a job script, split into words as sbatch splits them. That is nearly as a shell would."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from slurmkit.notation.releases import Release

LARGEST_SCRIPT = 4 << 20  # sbatch's own default limit
PREFIXES = ("#SBATCH", "#SLURM")  # no space need follow
_SPACE = " \t\r\v\f"
_SEPARATOR = re.compile("hetjob|packjob", re.I | re.A)
_WORD = r"""\s*((?:[^\s"'\\#]+|\\{escaped}?|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')*)"""
_WORD_BY_ESCAPED_SPACE = {
    False: re.compile(_WORD.format(escaped=r"\S"), re.A),
    True: re.compile(_WORD.format(escaped=r"[\S ]"), re.A),
}
_QUOTING = re.compile(r"""\\(.?)|"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'""")


class Word(NamedTuple):
    text: str
    """Without its quotes."""
    line: int
    column: int
    """Both count from 1."""


class Directive(NamedTuple):
    line: int
    words: list[Word]
    starts_component: bool = False
    unreadable: Word | None = None
    """The rest of the line, from a quote that is not closed or a word that starts with a colon. sbatch stops there."""


def _unquote(quoting: re.Match[str]) -> str:
    if quoting[1] is not None:
        return quoting[1]
    return re.sub(r"\\(.)", r"\1", quoting[2] or quoting[3] or "")


@functools.lru_cache(maxsize=256)  # `replay` meets the same lines in script after script
def _read_directive(line: str, number: int, release: Release) -> Directive:
    pattern = _WORD_BY_ESCAPED_SPACE[release.directives_can_escape_spaces]
    position = next(len(prefix) for prefix in PREFIXES if line.startswith(prefix))
    starts_component = release.hetjob_counts_anywhere_in_line and bool(_SEPARATOR.search(line))
    words: list[Word] = []
    while match := pattern.match(line, position):
        start, position = match.span(1)
        if match[1].startswith(":") or line.startswith(("'", '"'), position):
            return Directive(number, words, starts_component, Word(line[start:], number, start + 1))
        if _SEPARATOR.fullmatch(match[1]):
            return Directive(number, words, starts_component or not words)
        if not (text := _QUOTING.sub(_unquote, match[1])):  # a comment, the end of the line, or ""
            break
        words.append(Word(text, number, start + 1))
    return Directive(number, words, starts_component)


def header_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines before the first command, with their numbers. sbatch reads no further."""
    for number, line in enumerate(text.split("\n"), start=1):
        if line.lstrip(_SPACE)[:1] not in ("", "#"):
            return
        yield number, line


def read_directives(text: str, release: Release) -> list[Directive]:
    return [_read_directive(line, number, release) for number, line in header_lines(text) if line.startswith(PREFIXES)]


def has_foreign_directives(text: str) -> bool:
    """Tell whether there are #PBS or #BSUB lines. sbatch translates them into options, and we do not."""
    return bool(re.search(r"^#(PBS|BSUB)\s", text, re.M))


def as_command_line(text: str, release: Release) -> list[str]:
    """Return the words that would say the same after `sbatch` as this script's directives."""
    words = []
    for directive in read_directives(text, release):
        if directive.starts_component:
            words.append(":")
        words += [word.text for word in directive.words]
    return words
