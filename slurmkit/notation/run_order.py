"""A script's commands in the order in which they run, with those of its functions, EXIT traps and other scripts."""

from __future__ import annotations

import bisect
import dataclasses
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.notation.shell import Command, CommandScope, Shell, ShellAssignment, is_shell, read_shell

ReadScript = Callable[[str, bool], "str | None"]
"""Gives the text at a path, and None if a script there cannot be read. Unless told that a shell reads the file, it
gives an empty text for one that does not look like a script."""

LONE_AMPERSAND = re.compile(r"(?<![&<>|])&(?![&>])")
_MOST_FILES = 32
_MOST_UNFOLDED, _DEEPEST_CALL = 20_000, 8
_BYTES_OF_A_COMMAND = 10  # at which reading a file again is counted
_MOST_TEXTS = 200  # of traps, `eval` and `sh -c`, as each is parsed
_LONGEST_PATH = 4096
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_LAUNCHERS = "srun mpirun mpiexec apptainer singularity xargs parallel taskset numactl setsid".split()
_SUFFIX = re.compile(r"\.(sh|bash|slurm|sbatch)$")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}|^(~)(?=/|$)")
_LOOP_VARIABLE = re.compile(r"\bfor +(\w+)")
_QUICK = frozenset(
    ". : [ test cd pushd popd date echo printf exit export set hostname pwd ls mkdir module ml conda source deactivate"
    " true read let expr seq basename dirname continue break shift disown trap return".split()
)


def ends_at_once(command: Command) -> bool:
    return command.program in _QUICK and not (command.program in (".", "source") and command.words[1:])


class Call(NamedTuple):
    command: Command
    """Its scope includes that of whatever ran it."""
    file: str = ""
    """The other script that has it, as that was named."""
    is_unfolded: bool = False
    """It stands for the commands before it, which are its body."""
    is_in_trap: bool = False
    pid_name: str = ""
    """The variable that is given its `$!`, and never anything else."""


class Files(NamedTuple):
    """Where a script's other scripts are found."""

    read: ReadScript
    directory: str
    variables: Mapping[str, str]


@dataclasses.dataclass
class _Process:
    """What one shell keeps. Directories and traps are by subshell, and a directory of None is not known."""

    directories: dict[int, str | None]
    variables: dict[str, str | None]
    functions: dict[str, tuple[list[Call], str]] = dataclasses.field(default_factory=dict)
    exit_traps: dict[int, tuple[str, CommandScope]] = dataclasses.field(default_factory=dict)

    def directory(self, subshell: int) -> str | None:
        return self.directories.get(subshell, next(iter(self.directories.values())))

    def expand(self, word: str, subshell: int) -> str | None:
        known = {**self.variables, "PWD": self.directory(subshell), "~": self.variables.get("HOME")}
        text = _VARIABLE.sub(lambda found: known.get(found[found.lastindex or 0]) or "$", word)
        return None if re.search(r"[$`*?{]", text) or len(text) > _LONGEST_PATH else text

    def path(self, word: str, subshell: int) -> str | None:
        text = self.expand(word, subshell)
        path = text and os.path.join(self.directory(subshell) or "", text)
        return path if path and os.path.isabs(path) else None


def _within(inner: CommandScope, outer: CommandScope, base: int) -> CommandScope:
    """Join a command's scope to its caller's. `base` keeps its offsets apart from those of any other call."""

    def shell(offset: int) -> int:
        return outer.subshell if offset < 0 else base + offset

    joined = outer._replace(
        loops=outer.loops | {base + loop for loop in inner.loops},
        branches={**outer.branches, **{base + at: branch for at, branch in inner.branches.items()}},
        subshell=shell(inner.subshell),
        follows_a_test=inner.follows_a_test or (outer.follows_a_test and not inner.loops),
    )
    if not inner.in_background:
        return joined
    return joined._replace(
        in_background=True,
        restarted_by=outer.loops | {base + loop for loop in inner.restarted_by},
        started_in=shell(inner.started_in),
        started_at=base + inner.started_at,
    )


def _calls_of(shell: Shell) -> list[Call]:
    starts = {one.scope.started_at: (one.line, one.column) for one in shell.commands[::-1] if one.scope.in_background}
    in_order = sorted(starts, key=starts.__getitem__)
    places = [starts[start] for start in in_order]
    times_set = Counter([*(one.name.rstrip("+") for one in shell.assignments), *_LOOP_VARIABLE.findall(shell.code)])
    first = {}
    for one in reversed(shell.assignments):
        if "$!" in one.value and (at := bisect.bisect(places, (one.line, one.column))):
            first[in_order[at - 1]] = one
    names = {at: one.name for at, one in first.items() if one.value == "$!" and times_set[one.name] == 1}
    return [Call(one, pid_name=names.get(one.scope.started_at, "")) for one in shell.commands]


def _as_code(command: Command, start: int, stop: int | None = None) -> str:
    """Return some of its words as the shell passes them on."""
    typed = " ".join(word.text for word in command.typed[start:stop])
    try:
        return " ".join(shlex.split(typed))
    except ValueError:
        return typed


def _script_at(command: Command) -> int | None:
    """Find the word that is a shell, or may be the path of a script."""
    words = command.words if command.program in _LAUNCHERS else command.words[:1]
    operands = [(at, word) for at, word in enumerate(words) if not word.startswith("-")]
    sure = (at for at, word in operands if os.path.basename(word) in _SHELLS or _SUFFIX.search(word))
    paths = (at for at, word in operands if "/" in word and os.path.basename(word) not in _LAUNCHERS)
    return next(sure, next(paths, None))


class RunOrder:
    """Without `files`, only the script's own functions and traps are unfolded."""

    def __init__(self, shell: Shell, files: Files | None = None) -> None:
        self.calls: list[Call] = []
        self.unread: list[str] = []
        """The code that may start or wait for commands, and was not followed. The script itself has an empty name."""
        self._files, self._bases = files, 0
        self._room, self._texts_left = len(shell.commands) + _MOST_UNFOLDED, _MOST_TEXTS
        self._texts: dict[tuple[str, bool], str | None] = {}
        self._parsed: dict[str, Shell | None] = {}
        process = _Process({-1: files.directory if files else None}, dict(files.variables if files else {}))
        self._run_process(shell, Call(Command([], [], CommandScope())), process, 0)

    def _new_base(self) -> int:
        self._bases += 1
        return self._bases << 32

    def _has_room(self, commands: float, caller: Call) -> bool:
        """Count that much work against the limit, which a script that runs itself would pass."""
        if commands > self._room:
            self.unread.append(caller.file)
            return False
        self._room -= int(commands)
        return True

    def _parse(self, text: str, name: str) -> Shell | None:
        if text not in self._parsed and self._texts_left:
            self._texts_left -= 1
            try:
                self._parsed[text] = read_shell(text)
            except BadValueError:
                self._parsed[text] = None
        if not (shell := self._parsed.get(text)):
            self.unread.append(name)
        return shell

    def _run_process(self, shell: Shell, caller: Call, process: _Process, depth: int) -> None:
        self._run_file(shell, caller, process, depth)
        for handler, scope in list(process.exit_traps.values()):
            if parsed := self._parse(handler, caller.file):
                on_exit = Call(Command([], [], scope), caller.file, is_in_trap=True)
                self._run_file(parsed, on_exit, process, depth + 1)

    def _run_file(self, shell: Shell, caller: Call, process: _Process, depth: int) -> None:
        # With lastpipe, the last stage of a pipe is no subshell.
        if (not shell.is_understood or "lastpipe" in shell.code) and LONE_AMPERSAND.search(shell.bare_code):
            self.unread.append(caller.file)
            return
        if depth and not self._has_room(len(shell.code) // _BYTES_OF_A_COMMAND + len(process.functions), caller):
            return
        bodies: dict[str | None, list[Call]] = {}
        for call in _calls_of(shell):
            bodies.setdefault(call.command.scope.function, []).append(call)
        process.functions |= {name: (body, caller.file) for name, body in bodies.items() if name}
        self._note_variables(shell.assignments if self._files else [], process)
        self._run(bodies.get(None, []), caller, process, depth)

    @staticmethod
    def _note_variables(assignments: list[ShellAssignment], process: _Process) -> None:
        """Keep those with one value. Which of several holds at a command is not followed."""
        for one in assignments:
            value = None if "PWD" in one.value else process.expand(one.value, -1)
            process.variables[one.name] = value if process.variables.get(one.name, value) == value else None

    def _run(self, body: list[Call], caller: Call, process: _Process, depth: int) -> None:
        base = self._new_base()
        for at, written in enumerate(body):
            if written.command.is_plain_exit or not self._has_room(1 if depth <= _DEEPEST_CALL else math.inf, caller):
                return
            scope = _within(written.command.scope, caller.command.scope, base)
            call = caller._replace(
                command=dataclasses.replace(written.command, scope=scope),
                pid_name=written.pid_name if written.command.scope.in_background else caller.pid_name,
            )
            # What sets up an environment is not followed, unless it is all that the script has left to do.
            is_set_up = call.command.program in (".", "source") and not call.command.sources_own_code
            is_skipped = is_set_up and not all(ends_at_once(one.command) for one in body[at + 1 : at + 100])
            unread_before = len(self.unread)
            is_unfolded = not is_skipped and self._unfold(call, process, depth + 1, is_set_up)
            self.calls.append(call._replace(is_unfolded=is_unfolded and len(self.unread) == unread_before))

    def _in_own_shell(self, call: Call) -> Call:
        scope = call.command.scope._replace(subshell=self._new_base())
        return call._replace(command=dataclasses.replace(call.command, scope=scope))

    def _unfold(self, call: Call, process: _Process, depth: int, is_set_up: bool) -> bool:
        """Add the commands that this one runs, and tell whether those are all that it does."""
        command, subshell = call.command, call.command.scope.subshell
        words = [word for word in command.words[1:] if word != "--"]
        here = self._in_own_shell(call) if command.scope.in_background else call
        if command.words[0] in process.functions:
            body, file = process.functions.pop(command.words[0])  # so that it cannot call itself
            self._run(body, here._replace(file=file), process, depth)
            process.functions[command.words[0]] = body, file
            return True
        if command.program == "trap" and {"EXIT", "SIGEXIT", "0"} & set(map(str.upper, words[1:])):
            at = len(command.words) - len(words)
            process.exit_traps[subshell] = _as_code(command, at, at + 1), command.scope
        elif command.program in ("cd", "pushd", "popd"):
            is_named = words and not words[-1].startswith(("-", "+")) and not command.scope.branches
            process.directories[subshell] = process.path(words[-1], subshell) if is_named else None
        elif self._files and command.program in (".", "source", "eval") and words:
            if command.program == "eval":
                shell = self._parse(_as_code(command, 1), call.file)
            else:
                here = here._replace(file=words[0])
                shell = self._read(words[0], process, subshell, is_script=True, is_missed=not is_set_up)
            if shell:
                self._run_file(shell, here, process, depth)
            return bool(shell)
        elif self._files and (start := _script_at(command)) is not None:
            return self._run_child(call, start, process, depth) and not start
        return False

    def _run_child(self, call: Call, at: int, process: _Process, depth: int) -> bool:
        words, subshell = call.command.words, call.command.scope.subshell
        if is_script := os.path.basename(words[at]) in _SHELLS:
            start, at = at, at + 1
            while at < len(words) and re.match(r"[-+]", words[at]):
                at += 2 if re.fullmatch(r"[-+][a-z]*[oO]", words[at]) else 1
            if at >= len(words):
                self.unread += [] if "--version" in words else [f"the input of {words[start]}"]
                return False
            if any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in words[start:at]):
                shell = self._parse(_as_code(call.command, at, at + 1), call.file)
                return self._run_as_child(shell, call, process, depth)
        is_script |= bool(_SUFFIX.search(words[at]))
        shell = self._read(words[at], process, subshell, is_script=is_script, is_missed=True)
        return self._run_as_child(shell, call._replace(file=words[at]), process, depth)

    def _run_as_child(self, shell: Shell | None, call: Call, parent: _Process, depth: int) -> bool:
        if shell and self._has_room(len(parent.variables) + len(parent.functions), call):
            directory = parent.directory(call.command.scope.subshell)
            child = _Process({-1: directory}, dict(parent.variables), dict(parent.functions))
            self._run_process(shell, self._in_own_shell(call), child, depth)
        return bool(shell)

    def _read(self, word: str, process: _Process, subshell: int, *, is_script: bool, is_missed: bool) -> Shell | None:
        """`is_script` says that a shell reads the file, and `is_missed` that it matters if that cannot be read."""
        assert self._files
        text: str | None = None if is_script else ""
        if path := process.path(word, subshell):
            if (path, is_script) not in self._texts and len(self._texts) < _MOST_FILES:
                self._texts[path, is_script] = self._files.read(path, is_script)
            text = self._texts.get((path, is_script), text)
        if text is None and is_missed:
            self.unread.append(word)
        return self._parse(text, word) if text and is_shell(text) else None
