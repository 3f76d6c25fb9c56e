"""Noticing that Slurm has ended a program of a task which returns all the same, with a result that may be partial."""

from __future__ import annotations

import functools
import os
import re
import signal
from collections.abc import Callable
from typing import Any

from slurmkit.errors import SlurmkitError
from slurmkit.escaping import printable

_FROM_SLURM = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_SENDS_SIGNALS = re.compile(r"(^|[\s;&|(/])(p?kill|killall|scancel|timeout)\s")

_statuses: dict[str, int | None] = {}  # of the latest run of each of the task's commands
_signalled: list[int] = []  # the processes that it has sent a signal itself


@functools.cache
def _install_hooks() -> None:
    if "SLURM_JOB_ID" not in os.environ:
        return
    import subprocess

    system = os.system

    @functools.wraps(system)
    def watched_system(command: Any) -> int:
        status = system(command)
        _note(command, None if status < 0 else os.waitstatus_to_exitcode(status))
        return status

    for method in ("wait", "poll"):
        setattr(subprocess.Popen, method, _noting_its_status(getattr(subprocess.Popen, method)))
    os.system = watched_system
    os.kill, os.killpg = _noting_its_target(os.kill), _noting_its_target(os.killpg)


def _note(command: Any, status: int | None) -> None:
    words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    _statuses[" ".join(map(os.fsdecode, words))] = status


def _noting_its_status(wait: Callable[..., int | None]) -> Any:
    @functools.wraps(wait)
    def watched(process: Any, *args: Any, **kwargs: Any) -> int | None:
        was_running = process.returncode is None
        if (status := wait(process, *args, **kwargs)) is not None and was_running:
            _note(process.args, status)
        return status

    return watched


def _noting_its_target(kill: Callable[[int, int], None]) -> Any:
    @functools.wraps(kill)
    def watched(target: int, number: int, /) -> None:
        _signalled.extend([target] if number else ())
        kill(target, number)

    return watched


def begin_task() -> None:
    _install_hooks()
    _statuses.clear()
    _signalled.clear()


def interruption() -> SlurmkitError | None:
    """Return the error for a task that has just returned, if a signal from outside has ended one of its programs."""
    if not _statuses or _signalled or any(map(_SENDS_SIGNALS.search, _statuses)):
        return None
    for command, status in _statuses.items():
        for number in _FROM_SLURM:
            if status in (-number, 128 + number):  # the second is how srun and a shell tell of it
                return SlurmkitError(
                    f"{number.name} ended `{printable(command)}`, and the task returned all the same. Its result may "
                    "be partial, so the journal does not keep it. Run the script again"
                )
    return None
