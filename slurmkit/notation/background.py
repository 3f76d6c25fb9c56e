"""The commands that a script starts with & and does not wait for. Slurm kills them when the script ends."""

from __future__ import annotations

import math
from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.shell import Command, Shell

_QUICK = frozenset(
    ". : [ test cd pushd popd date echo printf exit export set hostname pwd ls mkdir module ml conda source deactivate"
    " true read let expr seq basename dirname continue break shift disown".split()
)
_LONGEST_QUICK_SLEEP = 10
_MOST_STARTED = 20  # each is compared with the rest of the script
_STOPPERS = ("kill", "pkill", "killall", "scancel")


class Unawaited(NamedTuple):
    command: Command
    is_cut_off: bool
    """Whether the script ends at once. Otherwise it has other work, which may outlast the command."""


def is_quick(command: Command, background: Command) -> bool:
    """Tell whether it ends at once. A short sleep does not, in a loop that `background` is not in."""
    if command.program != "sleep":
        return command.program in _QUICK and not (command.program in (".", "source") and command.words[1:])
    seconds = whole_number(command.words[-1].removesuffix("s").partition(".")[0] or "0")
    is_polling = bool(command.scope.loops - background.scope.loops)
    return seconds is not None and seconds <= _LONGEST_QUICK_SLEEP and not is_polling


def _is_work(command: Command) -> bool:
    return not is_quick(command, command) if command.program == "sleep" else command.program not in (*_QUICK, "wait")


def _sees_to(later: Command, started: Command, is_latest: bool) -> bool:
    """Tell whether a later command waits for every run of a background one, or stops it."""
    if later.program != "wait":
        return later.program in _STOPPERS
    own, its = later.scope, started.scope
    is_now_and_then = own.follows_a_test or own.branches.keys() - its.branches.keys()
    if own.subshell != its.started_in or (is_now_and_then and own.loops & its.restarted_by):
        return False
    is_for_one = later.words[1:] == ["$!"] or (later.words[1:2] == ["-n"] and not own.loops - its.loops)
    return not is_for_one or (is_latest and its.restarted_by <= own.loops and later.words[1] == "$!")


def unawaited(shell: Shell) -> Unawaited | None:
    """Find the last background command that the script neither waits for nor stops."""
    commands = shell.commands
    waits_elsewhere = (one.program == "trap" or (one.program == "wait" and one.scope.function) for one in commands)
    if not shell.is_understood or any(waits_elsewhere) or "lastpipe" in shell.code:
        return None
    commands = [command for command in commands if not command.scope.function]
    started = [one for one in commands if one.scope.in_background and _is_work(one)]
    for index, command in enumerate(reversed(started[-_MOST_STARTED:])):
        place, start = command.typed[0][1:], command.scope.started_in
        later = [one for one in commands if one.typed[0][1:] > place]
        next_start = next((one.line for one in started if one.line > command.line), math.inf)
        if not any(_sees_to(one, command, is_latest=one.line < next_start) for one in later):
            later = [one for one in later if not one.scope.in_background]
            is_cut_off = all(is_quick(one, command) or (one.program == "wait" and start >= 0) for one in later)
            return Unawaited(command, is_cut_off and not index)
    return None
