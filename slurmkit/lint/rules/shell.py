"""Faults of the script as a shell script, where a batch job makes them likely or costly."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from slurmkit.findings import Finding
from slurmkit.lint.catalog import Place, brief, finding
from slurmkit.lint.parse.script import MPI_LAUNCHERS, Script
from slurmkit.lint.parse.shell import Command
from slurmkit.lint.spelling import CURLY_QUOTES
from slurmkit.notation import whole_number
from slurmkit.notation.directives import Word

_QUICK = frozenset(
    ". : [ test cd pushd popd date echo printf exit export set hostname pwd ls mkdir module ml conda source deactivate"
    " true read let expr seq basename dirname continue break shift disown".split()
)
_LONGEST_QUICK_SLEEP = 10
_OWN_FOLDER = re.compile(r"""dirname\b[^\n;|&]{0,60}?\$\{?(0\b|BASH_SOURCE)|\$\{(0|BASH_SOURCE(\[0\])?)%/\*\}""")
_OPENING_QUOTE = re.compile(rf"([\w-]+=)?[{CURLY_QUOTES}]")
_KNOWS_OF_THE_COPY = re.compile(r"SLURM_SUBMIT_DIR|scontrol|\bsbatch\b|\[.{0,20}SLURM_JOB_?ID")


def _place(text: str, offset: int) -> Place:
    return Place(text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def bad_interpreter(script: Script) -> Iterator[Finding]:
    first_line = script.text.partition("\n")[0]
    if not first_line.startswith("#!"):
        return
    path, *arguments = first_line[2:].split() or [""]
    name = os.path.basename(path.rstrip("/")) or "bash"
    if not path.startswith(("/", "./", "../")) or path.endswith("/"):
        message = f"{brief(first_line)} is not a program's full path, so the job fails as it starts"
        fix = "write #!/bin/bash" if name in ("bash", "env") else f"write #!/usr/bin/env {brief(name)}"
        yield finding("bad_interpreter", Place(), message, fix)
    elif name in ("bash", "sh", "env") and len(arguments) > 1 and not arguments[0].startswith("-S"):
        message = f"Linux passes {brief(' '.join(arguments))!r} to {name} as one word, so the job fails as it starts"
        yield finding("bad_interpreter", Place(), message, "keep one word after the path, and use `set` for options")


def broken_continuations(script: Script) -> Iterator[Finding]:
    if not script.shell.is_understood:
        return
    lines = script.shell.bare_code.split("\n")
    programs = [command.typed[0] for command in script.shell.commands]
    # The parser takes --name=value for an assignment, and bash does not.
    programs += [Word(one.name, one.line, one.column) for one in script.shell.assignments]
    for word in programs:
        if word.column > 200 or not re.match("--?[A-Za-z]", word.text):
            continue
        above = lines[word.line - 2] if word.line > 1 else ""
        if not lines[word.line - 1][: word.column - 1].strip() and not above.rstrip().endswith("\\"):
            message = f"the command above has ended, so the shell runs {brief(word.text)} as a program"
            fix = "end each line of the command with a backslash, and leave no comment or blank line between them"
            yield finding("broken_continuation", word, message, fix)
    for number, (line, below) in enumerate(zip(lines, lines[1:]), start=1):
        code = line.rstrip(" \t")
        if code != line and code.endswith("\\") and not code.endswith("\\\\") and below.strip():
            message = "there is a space after this backslash, so the command ends here"
            yield finding("broken_continuation", Place(number, len(code)), message, "delete all that follows it")


def comments_inside_commands(script: Script) -> Iterator[Finding]:
    """Where an option follows the comment, `broken_continuations` finds it."""
    code = script.shell.bare_code.split("\n")
    for comment in script.shell.comments:
        if not 1 < comment.line < len(code) or not comment.text.endswith("\\"):
            continue
        above, here, below = code[comment.line - 2 : comment.line + 1]
        if above.endswith("\\") and not here.strip() and re.match(r"\s+[^\s-]", below):
            message = "this comment ends the command above, so the shell runs the next line by itself"
            yield finding("broken_continuation", comment, message, "move it above the command")


def typographic_quotes(script: Script) -> Iterator[Finding]:
    words = [word for command in script.shell.commands if not command.only_prints for word in command.typed]
    words += [Word(one.value, one.line, one.column) for one in script.shell.assignments]
    words += [Word(given.value or "", given.line, given.column) for given in script.header.all_given()]
    code, directive_lines = script.shell.bare_code.split("\n"), set(script.header.lines)
    for word in {word.line: word for word in reversed(words) if _OPENING_QUOTE.match(word.text)}.values():
        if word.line in directive_lines or set(code[word.line - 1]) & set(CURLY_QUOTES):
            message = f"{brief(word.text)} has a typographic quote, which quotes nothing and stays in the text"
            yield finding("typographic_quote", word, message, "type plain quotes in their place")


def script_folder(script: Script) -> Iterator[Finding]:
    code = script.shell.code
    if script.header.lines and not _KNOWS_OF_THE_COPY.search(code) and (match := _OWN_FOLDER.search(code)):
        place = _place(code, match.start())
        if "_" not in script.shell.bare_code[match.start() : match.start() + 1]:
            message = "Slurm runs a copy of the script from its spool folder, so this is not the script's own folder"
            yield finding("script_folder", place, message, "use $SLURM_SUBMIT_DIR, the folder where sbatch was run")


def _is_quick(command: Command, background: Command) -> bool:
    if command.program != "sleep":
        return command.program in _QUICK and not (command.program in (".", "source") and command.words[1:])
    seconds = whole_number(command.words[-1].removesuffix("s").partition(".")[0] or "0")
    is_polling = bool(command.scope.loops - background.scope.loops)
    return seconds is not None and seconds <= _LONGEST_QUICK_SLEEP and not is_polling


def no_wait(script: Script) -> Iterator[Finding]:
    commands = script.shell.commands
    waits_elsewhere = (one.program == "trap" or (one.program == "wait" and one.scope.function) for one in commands)
    if not script.header.lines or not script.shell.is_understood or any(waits_elsewhere):
        return
    commands = [command for command in commands if not command.scope.function]
    started = [one for one in commands if one.scope.in_background and one.program not in (*_QUICK, "sleep", "wait")]
    if not started:
        return
    last = started[-1]
    later = (one for one in commands if one.typed[0][1:] > last.typed[0][1:] and not one.scope.in_background)
    if all(_is_quick(command, last) for command in later):
        message = "the script ends while this runs in the background, and Slurm then kills it"
        yield finding("no_wait", last, message, "add `wait` at the end of the script")


def loop_input_eaten(script: Script) -> Iterator[Finding]:
    for step in script.steps:
        if step.command.scope.shares_loop_input and "input" not in step.options:
            message = "srun reads the rest of the loop's input, so the loop skips lines or stops after one"
            yield finding("loop_input_eaten", step.command, message, "add --input=none to this srun")
    for command in script.shell.commands:
        if command.program in MPI_LAUNCHERS and command.scope.shares_loop_input and "none" not in command.words:
            message = f"{command.program} reads the rest of the loop's input, so the loop stops after one line"
            yield finding("loop_input_eaten", command, message, "add </dev/null to this command")
