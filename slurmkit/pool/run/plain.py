"""Lines that are only a program and its arguments. As in make, these start without a shell."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from contextlib import suppress

_PLAIN = re.compile(r"[ \t]*[\w./+-]+(?:[ \t]+[\w./+:=,@%-]+)*[ \t]*", re.A)
_QUESTION = "compgen -b -k -A function"
_SAME_AS_PROGRAMS = {"true", "false"}
# With these, bash does more than start the program.
_BASH_SETTINGS = ("BASH_ENV", "SHELLOPTS", "BASHOPTS", "EXECIGNORE")


@functools.cache
def _words_of(shell: str) -> frozenset[str] | None:
    """Return the builtins, keywords and inherited functions of a worker's shell, or None if every line needs it."""
    if any(name in os.environ for name in _BASH_SETTINGS):
        return None
    asked = subprocess.run([shell, "-c", _QUESTION], capture_output=True, check=False)
    return None if asked.returncode else frozenset(os.fsdecode(asked.stdout).split())


def shell_variables() -> dict[str, str]:
    """What bash would change in a program's environment: PWD, unless it names the working directory."""
    with suppress(OSError):
        if os.path.isabs(inherited := os.environ.get("PWD", "")) and os.path.samefile(inherited, "."):
            return {}
    return {"PWD": os.getcwd()}


def plain_words(shell: str, line: str) -> list[str] | None:
    """What `shell` would start for this line. None if it would do anything else."""
    if not _PLAIN.fullmatch(line) or (own := _words_of(shell)) is None:
        return None
    words = line.split()
    return words if words[0] not in own or line.strip() in _SAME_AS_PROGRAMS else None
