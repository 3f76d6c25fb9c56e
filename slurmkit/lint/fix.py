"""Faults that an editor or a web page puts into a script, each with the edit that `--fix` makes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from slurmkit.findings import Finding
from slurmkit.lint.catalog import Position, brief, finding
from slurmkit.lint.spelling import DASHES
from slurmkit.notation.directives import PREFIXES, Word
from slurmkit.notation.options import long_matches, options_of
from slurmkit.notation.releases import Release
from slurmkit.notation.shell import Command

_SPACES = "\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000"
_WITHOUT_WIDTH = "\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff"
_INVISIBLE = re.compile(f"[{_SPACES}{_WITHOUT_WIDTH}]+")
_INDENT = re.compile(rf"^[ \t{_SPACES}{_WITHOUT_WIDTH}]+")
_OPTION = re.compile(rf"(?:(?<!\S)|(?<=#SBATCH))([-{DASHES}]{{1,3}})([A-Za-z][\w{DASHES}-]*)")
_DASH_IN_NUMBERS = re.compile(rf"(?<=\d)[{DASHES}](?=\d)")
_EQUALS = re.compile(r"(?:(?<!\S)|(?<=#SBATCH))(?:(--[\w-]+)(?: +=| *=(?= +[^\s#-])) *|(-[A-Za-z]) *= *)(?=[^\s#])")
_QUOTED = re.compile(r"""\\.|"(?:[^"\\]|\\.)*"?|'[^']*'?|(?<!^)#.*""", re.S)
_SLURM_COMMANDS = ("srun", "sbatch", "salloc")


class Repair(NamedTuple):
    finding: Finding
    """Its line and column are where the edit starts."""
    old: str
    new: str


def apply(line: str, repairs: Iterable[Repair]) -> str:
    """Apply a line's repairs, which are in order from left to right."""
    pieces, position = [], 0
    for repair in repairs:
        start = (repair.finding.column or 1) - 1
        if start >= position:
            pieces += [line[position:start], repair.new]
            position = start + len(repair.old)
    return "".join([*pieces, line[position:]])


def _unquoted_matches(pattern: re.Pattern[str], word: Word) -> Iterator[tuple[Position, re.Match[str]]]:
    """Yield the matches outside quotes and comments, which are the author's own text."""
    masked = _QUOTED.sub(lambda match: ("#" if match[0][0] == "#" else "'") * len(match[0]), word.text)
    return ((Position(word.line, word.column + match.start()), match) for match in pattern.finditer(masked))


def _invisible(place: Position, characters: str, new: str) -> Repair:
    message = f"there is an invisible character here, U+{ord(characters[0]):04X}"
    fix = "type a plain space in its place" if new else "delete it"
    return Repair(finding("invisible_character", place, message, fix), characters, new)


def _space_or_nothing(place: Position, characters: str) -> Repair:
    return _invisible(place, characters, " " if re.search(f"[{_SPACES}]", characters) else "")


def _invisible_characters(word: Word, release: Release) -> Iterator[Repair]:
    for place, match in _unquoted_matches(_INVISIBLE, word):
        yield _space_or_nothing(place, match[0])


def _invisible_in_command(word: Word, is_program: bool) -> Iterator[Repair]:
    """Yield repairs for the invisible characters in a word of a command.

    A space in the middle of an argument may be part of a file's name, and half of that name may be another file.
    """
    for place, match in _unquoted_matches(_INVISIBLE, word):
        repair = _space_or_nothing(place, match[0])
        before, after = word.text[: match.start()][-80:], word.text[match.end() : match.end() + 1]
        is_beside_option = after in f"-{DASHES}" or re.fullmatch(rf"[-{DASHES}][\w{DASHES}-]+", before)
        if is_program or not repair.new or not before or is_beside_option:
            yield repair
        else:
            fix = "type a plain space in its place, or put the word in quotes if it is one name"
            yield Repair(replace(repair.finding, fix=fix), match[0], match[0])


def _plain_hyphen(place: Position, dash: str) -> Repair:
    found = finding("typographic_dash", place, "this is a typographic dash", "type a plain hyphen in its place")
    return Repair(found, dash, "-")


def _minus_sign(word: Word) -> Iterator[Repair]:
    if re.match(rf"[{DASHES}]\.?\d", word.text):
        yield _plain_hyphen(Position(word.line, word.column), word.text[0])


def _dashes_meant(dashes: str, name: str, command: str | None, release: Release) -> str | None:
    """Return the dashes that the author typed, if they can be told.

    A word processor makes one dash of two. So the count is known only from the option's name.
    """
    if len(dashes) > 1 or (command and len(name) > 1 and long_matches(name, options_of(command, release))):
        return "--"
    return "-" if command or len(name) == 1 or dashes == "-" else None


def _dashes(word: Word, release: Release, command: str | None = "sbatch") -> Iterator[Repair]:
    for place, match in _unquoted_matches(_OPTION, word):
        if not set(match[0]) & set(DASHES):
            continue
        name, message = re.sub(f"[{DASHES}]", "-", match[2]), f"{brief(match[0])} has a typographic dash"
        if dashes := _dashes_meant(match[1], name, command, release):
            value = re.split(r"\s", word.text[match.end() : match.end() + 80])[0]
            new, fix = dashes + name, f"write {brief(dashes + name + value)}, with plain hyphens"
        else:
            new, fix = match[0], f"type it again with plain hyphens, as -{brief(name)} or --{brief(name)}"
        yield Repair(finding("typographic_dash", place, f"{message}, so it is not an option", fix), match[0], new)


def _dashes_in_numbers(word: Word, release: Release) -> Iterator[Repair]:
    for place, match in _unquoted_matches(_DASH_IN_NUMBERS, word):
        yield _plain_hyphen(place, match[0])


def _equals_signs(word: Word, release: Release) -> Iterator[Repair]:
    for place, match in _unquoted_matches(_EQUALS, word):
        if match[1]:
            new, message = f"{match[1]}=", f"the = of {brief(match[1])} can have no space beside it"
        else:
            new, message = f"{match[2]} ", f"after a short option such as {match[2]}, an = becomes part of the value"
        value = word.text[match.end() : match.end() + 80].split()[0]
        yield Repair(finding("misplaced_equals", place, message, f"write {brief(new + value)}"), match[0], new)


def _repair_directive(
    line: str, number: int, release: Release, is_refused: Callable[[str], bool], is_on: Callable[[Finding], bool]
) -> tuple[str, list[Finding]]:
    repaired, findings = line, []
    for find in (_invisible_characters, _dashes, _equals_signs, _dashes_in_numbers):
        repairs = [repair for repair in find(Word(repaired, number, 1), release) if is_on(repair.finding)]
        if repairs and (find is not _dashes_in_numbers or is_refused(repaired)):
            repaired = apply(repaired, repairs)
            findings += [repair.finding for repair in repairs]
    if findings and is_refused(repaired) and not is_refused(line):
        return line, []  # such as a no-break space inside a job's name
    return repaired, findings


def repair_header(
    lines: list[str], release: Release, is_refused: Callable[[str], bool], is_on: Callable[[Finding], bool]
) -> list[Finding]:
    """Repair the header in `lines`, and return what was found. `is_refused` tells whether sbatch refuses one line."""
    findings = []
    for index, line in enumerate(lines):
        visible = _INDENT.sub("", line)
        if visible[:1] not in ("", "#"):
            break
        if invisible := line.removesuffix(visible).strip(" \t"):  # to sbatch a command, which ends the directives
            found = _invisible(Position(index + 1), invisible, "").finding
            if is_on(found):
                findings.append(found)
                lines[index] = visible
        if lines[index].startswith(PREFIXES):
            lines[index], more = _repair_directive(lines[index], index + 1, release, is_refused, is_on)
            findings += more
    return findings


def repairs_of_commands(commands: Iterable[Command], release: Release) -> Iterator[Repair]:
    for command in commands:
        if command.is_plain_exit:
            return
        if command.only_prints:
            continue
        for word in command.typed:
            if not word.text.isascii() and not re.search(r"\n|`|\$\(", word.text):
                # After srun's options come those of the program that it starts.
                is_slurms = command.program in _SLURM_COMMANDS and _is_slurm_option(word, command.program, release)
                yield from _dashes(word, release, command.program if is_slurms else None)
                yield from _minus_sign(word)
                yield from _invisible_in_command(word, is_program=word is command.typed[0])


def _is_slurm_option(word: Word, command: str, release: Release) -> bool:
    name = re.split(r"[^\w-]", re.sub(f"[{DASHES}]", "-", word.text).lstrip("-"))[0]
    return name in options_of(command, release) or bool(re.fullmatch(r"[A-Za-z]\d*", name))
