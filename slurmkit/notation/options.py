"""The command lines of sbatch, salloc and srun, read as their getopt reads them."""

from __future__ import annotations

import enum
import functools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.notation.option_table import ALIASES, ROWS
from slurmkit.notation.releases import RELEASES, Release

COMMANDS = ("sbatch", "salloc", "srun")
SET = "set"  # the value of an option that was given none, as Slurm shows it to Lua


class Option(NamedTuple):
    name: str
    letter: str
    needs_value: bool
    takes_value: bool


class Fault(enum.Enum):
    UNKNOWN = enum.auto()
    AMBIGUOUS = enum.auto()
    NEEDS_VALUE = enum.auto()
    TAKES_NO_VALUE = enum.auto()


class Use(NamedTuple):
    """One option, as it was given."""

    typed: str  # such as --cpus or -c
    option: Option | None
    value: str | None = None
    takes_next_word: bool = False
    fault: Fault | None = None


@dataclass
class CommandLine:
    """One component of a command line."""

    command: str
    options: dict[str, str] = field(default_factory=dict)
    """By their long names."""
    argv: list[str] = field(default_factory=list)
    not_understood: list[str] = field(default_factory=list)
    """Words that are a SPANK plugin's options, or that Slurm refuses."""


@functools.cache
def options_of(command: str, release: Release) -> Mapping[str, Option]:
    """By every long name that the command takes."""
    found = {}
    for commands, since, before, words in ROWS:
        if command in commands.split() and release.is_within(since, before):
            for word in words.split():
                letter, _, name = word.rstrip("[=]").rpartition("|")
                found[name] = Option(ALIASES.get(name, name), letter, word.endswith("="), "=" in word)
    return found


@functools.cache
def all_option_names() -> frozenset[str]:
    """Of any command, in any release."""
    return frozenset(name for command in COMMANDS for release in RELEASES for name in options_of(command, release))


def spellings(*names: str) -> list[str]:
    """These options with their older names, which Slurm shows to Lua as options of their own."""
    return [*names, *(alias for alias, name in ALIASES.items() if name in names)]


def long_matches(typed: str, known: Mapping[str, Option]) -> list[str]:
    """The names that `--typed` can mean. Any beginning of a name will do, if no other name begins so."""
    return [typed] if typed in known else [name for name in known if name.startswith(typed)]


def _with_next_word(typed: str, option: Option, following: str | None) -> Use:
    if following is None:
        return Use(typed, option, fault=Fault.NEEDS_VALUE)
    return Use(typed, option, following, takes_next_word=True)


def _read_long_option(word: str, following: str | None, known: Mapping[str, Option]) -> Use:
    typed, equals, value = word.partition("=")
    matches = long_matches(typed[2:], known)
    if len(matches) != 1:
        return Use(typed, None, fault=Fault.AMBIGUOUS if matches else Fault.UNKNOWN)
    option = known[matches[0]]
    if equals:
        return Use(typed, option, value, fault=None if option.takes_value else Fault.TAKES_NO_VALUE)
    return _with_next_word(typed, option, following) if option.needs_value else Use(typed, option)


def _read_letters(word: str, following: str | None, known: Mapping[str, Option]) -> list[Use]:
    """The first letter that takes a value takes the rest of the word."""
    uses: list[Use] = []
    for end, letter in enumerate(word[1:], start=2):
        typed, option = f"-{letter}", next((option for option in known.values() if option.letter == letter), None)
        if not option:
            return [*uses, Use(typed, None, fault=Fault.UNKNOWN)]
        if option.takes_value and end < len(word):
            return [*uses, Use(typed, option, word[end:])]
        uses.append(_with_next_word(typed, option, following) if option.needs_value else Use(typed, option))
    return uses


def read_option(word: str, following: str | None, known: Mapping[str, Option]) -> list[Use]:
    """The options in one word that starts with a dash. Only the last can have a fault, or take the next word."""
    if word.startswith("--"):
        return [_read_long_option(word, following, known)]
    return _read_letters(word, following, known)


def parse_command_line(
    command: str, words: Sequence[str], release: Release, *, unknown_takes_value: bool = False
) -> list[CommandLine]:
    """The components of `command WORDS`. There is more than one for a heterogeneous job or step.

    Nothing tells whether a SPANK plugin's `--option` takes the next word; `unknown_takes_value` assumes so.
    """
    known, components, rest = options_of(command, release), [CommandLine(command)], deque(words)
    while rest:
        word, line = rest.popleft(), components[-1]
        if word == ":" and (command == "srun" or not line.argv):
            components.append(CommandLine(command))
        elif line.argv or not word.startswith("-") or word == "-":
            line.argv.append(word)
        elif word == "--":
            if rest:
                line.argv.append(rest.popleft())
        else:
            for use in read_option(word, rest[0] if rest else None, known):
                if use.option and not use.fault:
                    line.options[use.option.name] = SET if use.value is None else use.value
            if use.fault:
                line.not_understood.append(word)
            may_have_value = use.fault and word.startswith("--") and "=" not in word
            if use.takes_next_word or (unknown_takes_value and may_have_value and rest and rest[0][:1] != "-"):
                rest.popleft()
    return components


def as_word(name: str, value: str) -> str:
    """The word that gives an option this value."""
    return f"--{name}" if value == SET or name == value == "exclusive" else f"--{name}={value}"
