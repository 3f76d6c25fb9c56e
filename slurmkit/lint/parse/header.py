"""The options in a script's #SBATCH lines, among them a SPANK plugin's, and what sbatch cannot read there."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.lint.catalog import brief
from slurmkit.notation.directives import Word, read_directives
from slurmkit.notation.options import SET, Fault, OptionUse, options_of, read_option
from slurmkit.notation.releases import Release
from slurmkit.slurm.commands import run

IsPluginOption = Callable[[str], bool]


class GivenOption(NamedTuple):
    """One use of an option."""

    name: str
    typed: str
    value: str | None
    word: Word
    next_word: Word | None = None
    """The word after it, if that is its value."""

    @property
    def line(self) -> int:
        return self.word.line

    @property
    def column(self) -> int:
        return self.word.column

    def with_value(self, value: str) -> str:
        """Show the option with this value, as it should be typed."""
        shown = shlex.quote(value) if set(value) & set(" \t#'\"") else value
        return brief(f"{self.typed}={shown}" if self.typed.startswith("--") else f"{self.typed} {shown}")

    def __str__(self) -> str:
        return self.typed if self.value is None else self.with_value(self.value)


class StrayWords(NamedTuple):
    """Words that are neither options nor their values."""

    words: list[Word]
    after: GivenOption | None
    """The option before them on their line."""


@dataclass
class Header:
    components: list[list[GivenOption]] = field(default_factory=lambda: [[]])
    """There is more than one for a heterogeneous job."""
    faults: list[tuple[Word, OptionUse]] = field(default_factory=list)
    strays: list[StrayWords] = field(default_factory=list)
    unreadable: list[Word] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)

    def all_given(self) -> list[GivenOption]:
        return [given for component in self.components for given in component]


def last_uses(component: list[GivenOption]) -> dict[str, GivenOption]:
    return {given.name: given for given in component}


def values_of(component: list[GivenOption]) -> dict[str, str]:
    return {given.name: SET if given.value is None else given.value for given in component}


def _is_option(word: Word) -> bool:
    return word.text.startswith("-") and word.text not in ("-", "--")


def _add_stray(header: Header, word: Word) -> None:
    component = header.components[-1]
    if header.strays and header.strays[-1].words[0].line == word.line:
        header.strays[-1].words.append(word)
    else:
        header.strays.append(
            StrayWords([word], component[-1] if component and component[-1].line == word.line else None)
        )


def _read_component(header: Header, words: list[Word], release: Release, is_plugin_option: IsPluginOption) -> None:
    known, is_taken = options_of("sbatch", release), False
    for word, following in zip(words, [*words[1:], None]):
        if is_taken or (word.text == "--" and not following):
            is_taken = False
            continue
        if not _is_option(word):
            _add_stray(header, word)
            continue
        uses = read_option(word.text, following.text if following else None, known)
        for use in uses:
            if use.option and not use.fault:
                next_word = following if use.takes_next_word else None
                header.components[-1].append(GivenOption(use.option.name, use.typed, use.value, word, next_word))
        last = uses[-1]
        is_taken = last.takes_next_word
        if last.fault in (Fault.UNKNOWN, Fault.AMBIGUOUS):
            # We cannot know whether it takes a value, and must not blame one that follows it.
            is_beside = following is not None and following.line == word.line and not _is_option(following)
            is_taken = is_beside and "=" not in word.text
            if word.text.startswith("--") and is_plugin_option(last.typed[2:]):
                continue
        if last.fault:
            header.faults.append((word, last))


def read_header(text: str, release: Release, is_plugin_option: IsPluginOption) -> Header:
    """Read a script's #SBATCH lines. Unlike sbatch, this reads on after a fault."""
    header = Header()
    words: list[Word] = []
    for directive in read_directives(text, release):
        if directive.starts_component:
            _read_component(header, words, release, is_plugin_option)
            header.components.append([])
            words.clear()
        words += directive.words
        header.lines.append(directive.line)
        if directive.unreadable:
            header.unreadable.append(directive.unreadable)
    _read_component(header, words, release, is_plugin_option)
    return header


# Those of pyxis, Shifter, uenv, Singularity, auks, spank-x11 and the GPU mode plugin.
_COMMON = re.compile(
    r"(no-)?container-(image|mounts|workdir|name|save|mount-home|remap-root|entrypoint(-log)?|writable|readonly|env)"
    r"|image|volume|module|uenv|view|repo|environment|singularity-(container|bind|args)|auks|x11|gpu_cmode"
)


def parse_help(printed: str) -> list[str]:
    return re.findall(r"^\s+--([\w.-]+)", printed.partition("Options provided by plugins:")[2], re.M)


class PluginOptions:
    """The installed sbatch knows them. Without it, the common ones get the benefit of the doubt."""

    def __init__(self, listed: Collection[str] = (), *, asks_sbatch: bool = False) -> None:
        self._listed, self._asks_sbatch = listed, asks_sbatch

    @functools.cached_property
    def _installed(self) -> list[str] | None:
        try:
            return parse_help(run(["sbatch", "--help"], timeout=10)) if self._asks_sbatch else None
        except SlurmCommandError:
            return None

    def has(self, name: str) -> bool:
        if name in self._listed:
            return True
        if self._installed is None:
            return bool(_COMMON.fullmatch(name))
        return any(known.startswith(name) for known in self._installed)  # sbatch takes a name's beginning too
