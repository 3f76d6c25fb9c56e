"""Warning signals that reach nothing or kill the script, and traps that do not run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from slurmkit.findings import Finding
from slurmkit.lint.catalog import finding
from slurmkit.lint.parse.script import JobScript, is_hidden
from slurmkit.lint.rules.launchers import ReadBeside, may_launch
from slurmkit.notation import whole_number
from slurmkit.notation.background import is_quick
from slurmkit.notation.shell import Command, is_shell
from slurmkit.notation.signal_names import signal_name
from slurmkit.notation.times import parse_duration
from slurmkit.notation.warning_signal import parse_warning_signal

_SPARE_THE_SHELL = ("INT", "QUIT", "URG", "CONT", "CHLD", "STOP", "TSTP", "TTIN", "TTOU")
_MOST_TRAPS = 100  # each is compared with the whole script
_EXEC = re.compile(r"(?<![\w-])exec +[^\s<>\d&{]")  # of a program, and not only a redirection
_REPORT = re.compile(r"slurmkit usage\b.{0,80} --trap")  # which adds to the trap that there is
_ONLY_SETS_A_FLAG = re.compile(r"\s*((\w+=\S*|echo\b[^;&|]*)\s*(;\s*|$))+")


class Trap(NamedTuple):
    command: Command
    handler: str  # empty to ignore the signal, and - to reset it
    signals: frozenset[str]


def _plain_name(signal: str) -> str:
    """Name a signal as `USR1`, however it is written."""
    number = whole_number(signal)
    return ("EXIT" if number == 0 else (number and signal_name(number)) or signal).upper().removeprefix("SIG")


def _traps(script: JobScript) -> list[Trap]:
    traps = []
    for command in script.shell.commands:
        if command.program == "trap" and (words := [word for word in command.words[1:] if word != "--"]):
            handler, *signals = words if len(words) > 1 else ["-", *words]
            traps.append(Trap(command, handler.strip(), frozenset(map(_plain_name, signals))))
    return traps


def _may_set_a_trap(command: Command) -> bool:
    return (
        command.sources_own_code
        or is_hidden(command.words[0])
        or (command.program == "trap" and any(map(is_hidden, command.words[2:])))
    )


def _for_the_script(script: JobScript, name: str, traps: list[Trap]) -> Iterator[Finding]:
    commands = script.shell.commands
    if _EXEC.search(script.shell.bare_code) or name == "KILL":
        return
    last_work = max((one.line for one in commands if not is_quick(one, one)), default=0)
    traps = [trap for trap in traps if trap.command.scope.function or trap.command.line <= last_work]
    runs_exit_trap = name not in _SPARE_THE_SHELL and any("EXIT" in trap.signals for trap in _traps(script))
    if not traps and not runs_exit_trap and not any(map(_may_set_a_trap, commands)):
        outcome = "no program hears it" if name in _SPARE_THE_SHELL else "the job ends there"
        message = f"B: sends {name} to the script alone, which has no trap for it, so {outcome}"
        fix = "start the last program with `exec`, or take out B: and start it with srun"
        yield finding("signal_not_trapped", script.given["signal"], message, fix)
    traps = [trap for trap in traps if trap.handler not in ("", "-") and not _ONLY_SETS_A_FLAG.fullmatch(trap.handler)]
    if traps and not any(command.program == "wait" or command.sources_own_code for command in commands):
        functions = {command.scope.function for command in commands}
        later = [
            one
            for one in commands
            if one.line > traps[0].command.line and not (one.scope.function or one.program in functions)
        ]
        long = [one for one in later if not one.scope.in_background and not is_quick(one, one)]
        if long and not any(one.scope.loops for one in long):
            place = max(long, key=lambda one: (one.program == "srun", len(one.words)))  # the likeliest
            message = f"the shell runs its trap for {name} only after a command in the foreground has ended"
            yield finding("trap_delayed", place, message, "end the long command with &, and put `wait` after it")


def warning_signals(script: JobScript, read_beside: ReadBeside) -> Iterator[Finding]:
    warning = parse_warning_signal(script.job.get("signal", ""))
    if not warning or not is_shell(script.text) or not script.shell.is_understood:
        return
    name, lead = _plain_name(warning.signal), warning.lead_seconds
    traps, given = [trap for trap in _traps(script) if name in trap.signals], script.given["signal"]
    has_steps = may_launch(script, read_beside)
    limit = parse_duration(script.job.get("time", ""))
    if limit and lead >= limit.total_seconds():
        message = f"{given} is due {lead} s before the time limit, so the job gets it as it starts"
        yield finding("signal_too_early", given, message, "ask for more --time, or for a later signal")
    if warning.is_for_script:
        yield from _for_the_script(script, name, traps)
    elif any(trap.handler not in ("", "-") for trap in traps) and not (has_steps and name in ("TERM", "INT")):
        message = f"without B:, Slurm sends {name} only to steps, so the script's trap does not get it"
        yield finding("signal_misses_script", given, message, f"write {given.with_value(f'B:{given.value}')}")
    elif not has_steps and script.shell.commands:
        message = f"without B:, Slurm sends {name} only to steps, and nothing here starts one"
        yield finding("signal_misses_script", given, message, "start the program with srun", is_sure=False)


def _words_run_by(handler: str, script: JobScript) -> set[str]:
    """Return the words of a trap's handler, with those of the functions that it calls."""
    words = set(re.findall(r"\w+", handler))
    inner = [command for command in script.shell.commands if command.scope.function in words]
    return words.union(*(re.findall(r"\w+", " ".join(command.words)) for command in inner))


def replaced_exit_traps(script: JobScript) -> Iterator[Finding]:
    """Find an EXIT trap that takes the place of another, whose work is then never done."""
    traps = [trap for trap in _traps(script) if "EXIT" in trap.signals and not trap.command.scope.function]
    traps = [trap for trap in traps if trap.command.scope.depth == len(trap.command.scope.branches)]  # in no subshell
    reports = (one for one in script.shell.commands if one.program == "eval" and _REPORT.search(" ".join(one.words)))
    if (report := next(reports, None)) and (later := [trap for trap in traps if trap.command.line > report.line]):
        message = f"a shell has one EXIT trap, so this replaces the usage report of line {report.line}"
        yield finding("exit_trap_replaced", later[0].command, message, "move that line below this one")
    for old, new in zip(traps[:_MOST_TRAPS], traps[1:]):
        is_replaced = {old.handler, new.handler}.isdisjoint(("", "-", "-p", ":")) and old.command.can_meet(new.command)
        between = (one for one in script.shell.commands if old.command.line < one.line < new.command.line)
        done = _words_run_by(new.handler, script).union(
            *(re.findall(r"\w+", " ".join(one.words)) for one in between if one.words[0] in old.handler.split())
        )
        if is_replaced and not is_hidden(new.handler.split()[0]) and not done >= set(re.findall(r"\w+", old.handler)):
            message = f"a shell has one EXIT trap, so this replaces the one on line {old.command.line}"
            is_sure = not _ONLY_SETS_A_FLAG.fullmatch(old.handler)  # one that only reports may be for its own phase
            yield finding("exit_trap_replaced", new.command, message, "put both commands in one trap", is_sure=is_sure)
