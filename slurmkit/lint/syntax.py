"""Syntax errors, as bash itself finds them. Our own parser rejects some scripts that bash takes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from slurmkit.errors import SlurmCommandError
from slurmkit.findings import Finding
from slurmkit.lint.catalog import Place, brief, finding
from slurmkit.lint.parse.script import Script, is_shell
from slurmkit.slurm.commands import run, run_for_stderr

_PLAIN_BASH = {"BASH_ENV": "", "LC_ALL": "C"}
_OTHER_SHELLS = re.compile(r"#!.*\b[zk]sh\b")
_COMPLAINT = re.compile(r"^.*?: line (\d+): (warning: here-document at line (\d+))?(.*)", re.M)


@functools.cache
def _has_modern_bash() -> bool:
    """macOS has bash 3, which rejects syntax that every cluster takes."""
    try:
        return run(["bash", "-c", "echo $((BASH_VERSINFO >= 4))"], variables=_PLAIN_BASH).strip() == "1"
    except SlurmCommandError:
        return False


def _ask_bash(text: str) -> str:
    """With -n, bash runs nothing."""
    try:
        return run_for_stderr(["bash", "-O", "extglob", "-n"], stdin=text.encode(), variables=_PLAIN_BASH, timeout=10)
    except SlurmCommandError as error:
        return error.stderr


def _last_line_read(script: Script) -> int | None:
    lines = script.text.split("\n")
    exits = (command.line for command in script.shell.commands if command.is_plain_exit)
    return next((line for line in exits if not lines[line - 2].endswith(("&&", "||", "\\"))), None)


def syntax_errors(script: Script) -> Iterator[Finding]:
    if not is_shell(script.text) or _OTHER_SHELLS.match(script.text) or not _has_modern_bash():
        return
    lines = script.text.rstrip("\n").split("\n")[: _last_line_read(script)]
    if not (complaint := _COMPLAINT.search(_ask_bash("\n".join(lines) + "\n"))):
        return
    place = Place(max(1, min(int(complaint[3] or complaint[1]), len(lines))))
    if complaint[2]:
        message, fix = "this here-document never ends", "put its closing word alone on a line, with no space around it"
    else:
        message = f"bash stops here: {brief(complaint[4])}"
        fix = "look at this line and above it for a quote, a bracket or a block that is not closed"
    yield finding("shell_syntax", place, message, fix)
