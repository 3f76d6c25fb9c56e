"""What a program's command shows that it will do to files."""

from __future__ import annotations

import glob
import os
import shlex
from collections.abc import Iterator

_REMOVING = frozenset({"rm", "unlink", "shred", "mv", "truncate"})  # each of whose paths loses its contents
_ONLY_READING = frozenset(
    "[ basename cat cd date df dirname du echo file free grep head hostname id ldd ls lscpu md5sum mkdir nproc "
    "nvidia-smi printenv printf pwd readlink realpath rocm-smi sacct sha256sum sinfo squeue stat tail test tr true "
    "uname wc which whoami".split()
)
_GIT_QUERIES = frozenset({"describe", "diff", "log", "rev-parse", "rev-list", "show", "status"})
_SHELLS = ("sh", "bash", "dash", "zsh")
_OVERWRITING = (">", "&>", ">|")


def simple_commands(command: str | list[str]) -> Iterator[list[str]]:
    """Split a program's arguments, or a shell's text, into the words of each command."""
    if isinstance(command, list):
        is_a_script = len(command) > 2 and os.path.basename(command[0]) in _SHELLS and command[1].endswith("c")
        yield from simple_commands(command[2]) if is_a_script else [command]
        return
    lexer = shlex.shlex(os.path.expandvars(command).replace("\n", ";"), posix=True, punctuation_chars=True)
    lexer.whitespace_split, words = True, []
    try:
        tokens = list(lexer)
    except ValueError:  # a quote is not closed
        tokens = command.split()
    for token in (*tokens, ";"):
        if token.strip(";&|()"):
            words.append(token)
        elif words:
            yield words
            words = []


def destroyed_by(words: list[str], folder: str) -> list[str]:
    """Return the existing paths that this command surely removes or overwrites."""
    program, paths = os.path.basename(words[0]), [word for word in words[1:] if not word.startswith("-")]
    doomed = paths if program in _REMOVING else paths[:1] if program == "find" and "-delete" in words else []
    doomed = doomed + [path for before, path in zip(words, words[1:]) if before in _OVERWRITING]
    return [found for path in doomed for found in glob.glob(os.path.join(folder, os.path.expanduser(path)))]


def only_reads(words: list[str]) -> bool:
    program = os.path.basename(words[0])
    is_a_query = words[1:] == ["--version"] or (program == "git" and not _GIT_QUERIES.isdisjoint(words))
    return (is_a_query or program in _ONLY_READING) and ">>" not in words
