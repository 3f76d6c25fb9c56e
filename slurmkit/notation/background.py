"""The commands that a script starts with & and does not wait for. Slurm kills them when the script ends."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.run_order import Call, ends_at_once
from slurmkit.notation.shell import Command

_LONGEST_QUICK_SLEEP = 10
_MOST_STARTED = 20  # each is compared with the rest of the script
_STOPPERS = ("kill", "pkill", "killall", "scancel")
_ONE_VARIABLE = re.compile(r"\$\{?(\w+|!)\}?")
_DETACHES = re.compile(r"screen( -\w+)* -d ?-?m|tmux new(-session)?( -s \S+)? -d|setsid (-f|--fork) ")


class Unawaited(NamedTuple):
    command: Command
    is_cut_off: bool
    """Whether the script ends at once. Otherwise it has other work, which may outlast the command."""
    file: str = ""
    """The other script that starts it."""


def is_quick(command: Command, background: Command) -> bool:
    """Tell whether it ends at once. A short sleep does not, in a loop that `background` is not in."""
    if command.program != "sleep":
        return ends_at_once(command)
    seconds = whole_number(command.words[-1].removesuffix("s").partition(".")[0] or "0")
    is_polling = bool(command.scope.loops - background.scope.loops)
    return seconds is not None and seconds <= _LONGEST_QUICK_SLEEP and not is_polling


def _is_work(command: Command) -> bool:
    return command.program != "wait" and not is_quick(command, command)


def _takes_time(later: Call, started: Command) -> bool:
    """Tell whether a later command may keep the script going while the background one works."""
    command, its = later.command, started.scope
    if later.is_unfolded or (command.scope.in_background and command.scope.started_in == its.started_in):
        return False
    if command.program == "wait":
        return command.scope.subshell == its.started_in
    is_tidying = command.program in _STOPPERS or (later.is_in_trap and command.program != "sleep")
    return not is_tidying and not is_quick(command, started)


def _is_for_others(later: Command, own_names: set[str], all_names: frozenset[str]) -> bool:
    """Tell whether a `wait` or a `kill` names only the process ids of other commands."""
    variables = [_ONE_VARIABLE.fullmatch(word) for word in later.words[1:] if not word.startswith("-")]
    return bool(variables) and all(one and one[1] in all_names and one[1] not in own_names for one in variables)


def _waits_for(later: Command, started: Command, *, follows_wait_n: bool) -> bool:
    """Tell whether a `wait` is for every run of a background command."""
    own, its = later.scope, started.scope
    is_now_and_then = own.follows_a_test or own.branches.keys() - its.branches.keys()
    if own.subshell != its.started_in or (is_now_and_then and own.loops & its.restarted_by):
        return False
    if later.words[1:2] == ["-n"]:
        # In the loop that starts them, it only keeps their number down.
        is_throttle = its.restarted_by and its.restarted_by <= own.loops
        return not is_throttle and bool(own.loops - its.loops or follows_wait_n)
    return later.words[1:] != ["$!"] or its.restarted_by <= own.loops


def _left_running(started: Call, rest: Sequence[Call], all_names: frozenset[str]) -> Unawaited | None:
    awaited, is_cut_off, is_latest, follows_wait_n = started, True, True, False
    for call in rest:
        later, its = call.command, awaited.command.scope
        if later.scope.in_background and later.scope.started_in == its.started_in:
            is_latest &= later.scope.started_at == its.started_at or not later.can_meet(awaited.command)
        own_names = {awaited.pid_name, "!" if is_latest else ""}
        if later.program in ("wait", *_STOPPERS) and not _is_for_others(later, own_names, all_names):
            if later.program != "wait":
                # Cleaning up stops a helper once the work is done. With no work between, this was the work.
                is_conditional = later.scope.follows_a_test or later.scope.branches.keys() - its.branches.keys()
                if not (is_cut_off and (call.is_in_trap or is_conditional)):
                    return None
            elif _waits_for(later, awaited.command, follows_wait_n=follows_wait_n):
                if not later.scope.in_background:
                    return None
                awaited, is_latest = call, True  # that `wait` must be waited for in turn
                continue
            follows_wait_n |= later.words[:2] == ["wait", "-n"] and later.scope.loops.isdisjoint(its.restarted_by)
        is_cut_off &= not _takes_time(call, awaited.command)
    return Unawaited(started.command, is_cut_off, started.file)


def unawaited(calls: Sequence[Call]) -> Iterator[Unawaited]:
    """Find the background commands that the script neither waits for nor stops, the last first."""
    # Of all that one & starts, the last command stands for the rest.
    started = {
        call.command.scope.started_at: at
        for at, call in enumerate(calls)
        if call.command.scope.in_background and _is_work(call.command) and not call.is_in_trap
    }
    all_names = frozenset(["!", *(call.pid_name for call in calls)])
    for at in sorted(started.values(), reverse=True)[:_MOST_STARTED]:
        if found := _left_running(calls[at], calls[at + 1 :], all_names):
            yield found


def detached(calls: Sequence[Call]) -> Iterator[Unawaited]:
    """Find the commands that put their work in the background themselves, as `screen -dm` does."""
    for at in [at for at, call in enumerate(calls) if _DETACHES.match(" ".join(call.command.words))][-_MOST_STARTED:]:
        command, rest = calls[at].command, calls[at + 1 :]
        if not any(one.command.program in (*_STOPPERS, command.program) for one in rest):
            is_cut_off = not any(_takes_time(one, command) for one in rest if one.command.program != "wait")
            yield Unawaited(command, is_cut_off, calls[at].file)
