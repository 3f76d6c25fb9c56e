"""Noticing that Slurm has ended a step of a task which returns all the same, with a result that may be partial.

A signal that Slurm sends to the worker's own step ends the worker too. One to another step only shows in the status
of srun, which is 128 and the signal's number, as is that of a shell around it.
"""

from __future__ import annotations

import functools
import mmap
import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slurmkit.errors import SlurmkitError
from slurmkit.escaping import printable

_FROM_SLURM = {128 + number: number.name for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)}
_OF_MPICH = {status - 128: name for status, name in _FROM_SLURM.items()} | {255: "a lost step"}
_LAUNCHER = re.compile(r"\b(srun|mpirun|mpiexec)\b")
_KILL = re.compile(r"(^|[\s;&|(/])(p?kill|killall|timeout --preserve-status)\s")
_EXIT_SECONDS = 0.2  # from the end of a launcher's output to its exit

_running: dict[int, str] = {}  # the commands of the task's programs, by their PIDs
_dropped: list[Any] = []  # launchers for which it did not wait
_first_ending = mmap.mmap(-1, 1024)  # which a fork shares


def words_of(command: Any) -> list[str]:
    """Return a program's arguments as text. A shell's command is one word."""
    return list(map(os.fsdecode, [command] if isinstance(command, (str, bytes, os.PathLike)) else command))


def _note_start(command: str) -> None:
    """A program that the task has another one kill has not been ended by Slurm."""
    if killer := _KILL.search(command):
        words, is_by_name = re.findall(r"[\w.]+", command[killer.end() :]), killer[2] in ("pkill", "killall")
        for pid, other in list(_running.items()):
            if (other.partition(" ")[0] if is_by_name else str(pid)) in words:
                _running.pop(pid, None)


def _note_end(command: str, status: int) -> None:
    is_a_launcher = _LAUNCHER.search(command)
    if status in _FROM_SLURM and (is_a_launcher or not _KILL.search(command)):
        cause = _FROM_SLURM[status]
    elif status in _OF_MPICH and is_a_launcher and is_a_launcher[0] != "srun":
        cause = _OF_MPICH[status]
    else:
        return
    if not _first_ending[0]:
        ending = f"`{printable(command[:200])}` exited with {status}, which stands for {cause}"
        text = ending.encode(errors="replace")[: len(_first_ending) - 1]
        _first_ending[: len(text) + 1] = text + b"\0"


def _after(plain: Callable[..., Any], note: Callable[..., object]) -> Any:
    """Wrap a function, so that `note` gets its result and then its arguments."""

    @functools.wraps(plain)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = plain(*args, **kwargs)
        note(result, *args)
        return result

    return watched


def _started(_: None, process: Any, *_arguments: object) -> None:
    _note_start(command := " ".join(words_of(process.args)))
    _running[process.pid] = command


def _polled(_: object, process: Any) -> None:
    if process.returncode is not None and (command := _running.pop(process.pid, None)):
        _note_end(command, process.returncode)


def _waited(result: tuple[int, int], *_arguments: object) -> None:
    if command := _running.pop(result[0], None):
        _note_end(command, os.WEXITSTATUS(result[1]))


def _ran(status: int, command: Any = "") -> None:
    _note_start(text := os.fsdecode(command))
    _note_end(text, os.WEXITSTATUS(status) if status > 0 else 0)


def _signalled(_: None, target: int, number: int) -> None:
    if number and not _running.pop(abs(target), None):  # it may be a child of any program but a launcher
        for pid in [pid for pid, command in list(_running.items()) if not _LAUNCHER.search(command)]:
            _running.pop(pid, None)


def _collected(_: None, process: Any) -> None:
    if _LAUNCHER.search(_running.get(getattr(process, "pid", 0), "")):
        _dropped.append(process)


@functools.cache
def _install_hooks() -> None:
    if "SLURM_JOB_ID" not in os.environ:
        return
    from subprocess import Popen

    hooks: list[tuple[Any, str, Callable[..., object]]] = [
        (Popen, "__init__", _started),
        (Popen, "poll", _polled),
        (Popen, "__del__", _collected),
        (os, "waitpid", _waited),  # `Popen.wait` and asyncio call this
        (os, "system", _ran),
        (os, "kill", _signalled),
        (os, "killpg", _signalled),
    ]
    for owner, name, note in hooks:
        setattr(owner, name, _after(getattr(owner, name), note))


def begin_task() -> None:
    _install_hooks()
    _running.clear()
    _dropped.clear()
    _first_ending[0] = 0


def interruption() -> SlurmkitError | None:
    """Return the error for a task that has just returned, if a signal from outside has ended one of its steps."""
    while _dropped:
        from subprocess import TimeoutExpired

        with suppress(TimeoutExpired):
            (process := _dropped.pop()).wait(_EXIT_SECONDS)
        _polled(None, process)
    if not _first_ending[0]:
        return None
    ending = _first_ending[: _first_ending.find(b"\0", 0)].decode(errors="replace")
    return SlurmkitError(
        f"{ending}, and the task returned all the same. Its result may be partial, so the journal does not keep it. "
        "Run the script again"
    )
