"""The commands that a script starts with & and does not wait for. Slurm kills them when the script ends."""

from __future__ import annotations

from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.shell import Command, Shell

_QUICK = frozenset(
    ". : [ test cd pushd popd date echo printf exit export set hostname pwd ls mkdir module ml conda source deactivate"
    " true read let expr seq basename dirname continue break shift disown".split()
)
_LONGEST_QUICK_SLEEP = 10
_DEAL_WITH_IT = ("wait", "kill", "pkill", "killall", "scancel")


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


def unawaited(shell: Shell) -> Unawaited | None:
    """Find the last background command, if the script neither waits for it nor stops it."""
    commands = shell.commands
    waits_elsewhere = (one.program == "trap" or (one.program == "wait" and one.scope.function) for one in commands)
    if not shell.is_understood or any(waits_elsewhere):
        return None
    commands = [command for command in commands if not command.scope.function]
    started = [one for one in commands if one.scope.in_background and _is_work(one)]
    if not started:
        return None
    last = started[-1]
    later = [one for one in commands if one.typed[0][1:] > last.typed[0][1:] and not one.scope.in_background]
    if any(command.program in _DEAL_WITH_IT for command in later):
        return None
    return Unawaited(last, all(is_quick(command, last) for command in later))
