"""Directives that sbatch passes over without a word."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurmkit.findings import Finding
from slurmkit.lint.catalog import Position, brief, finding
from slurmkit.lint.parse.header import GivenOption, last_uses, read_header
from slurmkit.lint.parse.script import JobScript
from slurmkit.lint.spelling import closest, value_meant
from slurmkit.notation.directives import PREFIXES, header_lines
from slurmkit.notation.shell import is_shell
from slurmkit.notation.values import MAIL_TYPES

_LIKE_A_DIRECTIVE = re.compile(r"([ \t]*)([#$!%@]+[ \t]*|)([A-Za-z]{4,8})([:;,]?)[ \t]+(--?[A-Za-z].*)")
_ONLY_ON_THE_COMMAND_LINE = ("help", "usage", "version", "quiet", "verbose", "wrap")
_ADDING_UP = ("mail-type", "profile", "gres-flags", "mem-bind", "signal", "verbose")
_RIVALS_OF_HINT = ("threads-per-core", "ntasks-per-core", "extra-node-info")


def late_directives(script: JobScript) -> Iterator[Finding]:
    if not is_shell(script.text) and not script.header.lines:
        return  # a program that writes job scripts
    if script.text.startswith(("!/", "!#/")):
        return  # the first command is a mistyped #! line, which no_shebang reports
    end_of_header = max((number for number, _ in header_lines(script.text)), default=0)
    for comment in script.shell.comments:
        if comment.line > end_of_header and comment.column == 1 and re.match(r"#SBATCH\s*-", comment.text):
            message = f"sbatch ignores #SBATCH after the first command, which is on line {end_of_header + 1}"
            fix = "move it above that command, or write ##SBATCH to disable it"
            yield finding("late_directive", comment, message, fix)


def _holds_only_options(text: str, script: JobScript) -> bool:
    """Tell whether the text is nothing but options, unlike a comment that shows how to submit the script."""
    header = read_header(f"#SBATCH {text}", script.release, lambda name: False)
    return not (header.faults or header.strays or header.unreadable)


def ignored_directives(script: JobScript) -> Iterator[Finding]:
    lines, header = script.text.split("\n"), list(header_lines(script.text))
    for number, line in enumerate(lines[: len(header) + 1], start=1):  # `SBATCH -n1` is the first command
        if line.startswith(PREFIXES) or not (match := _LIKE_A_DIRECTIVE.match(line)):
            continue
        indent, mark, name, punctuation, options = match.groups()
        is_disabled = mark.count("#") > 1 or ("SBATCH" in name.upper() and len(name) > len("SBATCH"))
        is_command = not mark and name.islower()
        if is_disabled or is_command or not closest(name, ["SBATCH"], 0.8) or not _holds_only_options(options, script):
            continue
        # People turn a directive off with `# SBATCH` or `#!SBATCH`, but only beside others that are on.
        may_be_meant = mark.startswith("#") and mark != "#" and bool(script.header.lines)
        if mark == "#" and name == "SBATCH":
            message = "sbatch ignores an #SBATCH line that is indented"
        else:
            message = f"sbatch ignores this line, since it starts with {mark}{name}{punctuation} and not #SBATCH"
        fix = f"start the line with #SBATCH {brief(options.split()[0])}, or with ##SBATCH to disable it"
        yield finding("ignored_directive", Position(number, len(indent) + 1), message, fix, is_sure=not may_be_meant)


def directives_on_one_line(script: JobScript) -> Iterator[Finding]:
    lines = script.text.split("\n")
    for number in script.header.lines:
        if second := re.match(r"#SBATCH[^#'\"]*[^#'\"\s][ \t]+(#SBATCH +-)", lines[number - 1]):
            message, fix = "sbatch takes a second #SBATCH on a line for a comment", "put it on a line of its own"
            yield finding("ignored_directive", Position(number, second.start(1) + 1), message, fix)


def _unknown_mail_types(given: GivenOption, script: JobScript) -> Iterator[Finding]:
    items = [item for item in (given.value or "").split(",") if item]
    unknown = [item for item in items if item.upper() not in MAIL_TYPES]
    if unknown and len(unknown) < len(items):
        meant = value_meant("mail-type", unknown[0], script.release)
        fix = f"write {meant} in its place" if meant else f"choose from {', '.join(MAIL_TYPES)}"
        yield finding("ignored_option", given, f"sbatch ignores {brief(unknown[0])} in {given}", fix)


def ignored_options(script: JobScript) -> Iterator[Finding]:
    for component in script.header.components:
        last = last_uses(component)
        for given in component:
            winner = last[given.name]
            if given.name in _ONLY_ON_THE_COMMAND_LINE:
                message = f"sbatch ignores --{given.name} in a script"
                fix = "give it on the command line, or take it out"
                yield finding("ignored_option", given, message, fix, is_sure=given.name == "wrap")
            elif given.name == "autocomplete":
                message = "sbatch ignores the script, since --autocomplete is for a shell's completion"
                yield finding("ignored_option", given, message, "take it out")
            elif given.name == "mail-type":
                yield from _unknown_mail_types(given, script)
            elif given.value != winner.value and given.name not in _ADDING_UP:
                message = f"{given} is overridden by {winner} on line {winner.line}"
                yield finding("ignored_option", given, message, "keep one of the two")
        if "hint" in last and (rival := next((name for name in _RIVALS_OF_HINT if name in last), None)):
            message = f"sbatch ignores {last['hint']} beside {last[rival]}"
            yield finding("ignored_option", last["hint"], message, "keep one of the two")


def swallowed_options(script: JobScript) -> Iterator[Finding]:
    for given in script.header.all_given():
        if given.next_word and re.match("--?[A-Za-z]", given.next_word.text):
            message = f"{given.typed} has no value, so it takes {brief(given.next_word.text)} as one"
            yield finding("swallowed_option", given, message, f"give {given.typed} a value, or take it out")
