"""The command lines of sbatch, salloc and srun, read as their getopt reads them."""

from __future__ import annotations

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
        if command in commands.split() and (not since or since <= release) and (not before or release < before):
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


def _read_long_option(line: CommandLine, word: str, rest: deque[str], known: Mapping[str, Option]) -> bool:
    """Returns whether it was understood. Any beginning of a name will do, if no other name begins so."""
    typed, equals, value = word[2:].partition("=")
    matches = [known[typed]] if typed in known else [known[name] for name in known if name.startswith(typed)]
    if len(matches) != 1:
        return False
    option = matches[0]
    if equals and option.takes_value:
        line.options[option.name] = value
    elif equals or (option.needs_value and not rest):
        return False
    else:
        line.options[option.name] = rest.popleft() if option.needs_value else SET
    return True


def _read_letters(line: CommandLine, word: str, rest: deque[str], known: Mapping[str, Option]) -> bool:
    """Returns whether all were understood. The first letter that takes a value takes the rest of the word."""
    for end, letter in enumerate(word[1:], start=2):
        option = next((option for option in known.values() if option.letter == letter), None)
        if not option or (option.needs_value and not word[end:] and not rest):
            return False
        if option.takes_value:
            line.options[option.name] = word[end:] or (rest.popleft() if option.needs_value else SET)
            break
        line.options[option.name] = SET
    return True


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
        elif not word.startswith("--"):
            if not _read_letters(line, word, rest, known):
                line.not_understood.append(word)
        elif not _read_long_option(line, word, rest, known):
            line.not_understood.append(word)
            if unknown_takes_value and "=" not in word and rest and not rest[0].startswith("-"):
                rest.popleft()
    return components


def as_word(name: str, value: str) -> str:
    """The word that gives an option this value."""
    return f"--{name}" if value == SET or name == value == "exclusive" else f"--{name}={value}"
