"""Noticing that a task has run for too long, and ending all that it started."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil  # which is slow to import, and needed only once a task is overdue

MARK_VARIABLE = "SLURMKIT_WORKER_MARK"  # by which a program is known after it has left its worker's session
LONGEST_STEP_SECONDS = 1.0  # a longer gap between two looks means that the job was suspended
TERM_SECONDS = 2.0


class TaskClock:
    """It errs on the task's side, since it starts when it first sees the task."""

    def __init__(self, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._task = 0
        self._seconds = self._last_look = 0.0

    def is_overdue(self, task: int, now: float) -> bool:
        """Tell whether the task has run too long.

        `task` differs for each one that the worker runs, and is 0 between them.
        """
        is_the_same = task and task == self._task
        self._seconds = self._seconds + min(now - self._last_look, LONGEST_STEP_SECONDS) if is_the_same else 0.0
        self._task, self._last_look = task, now
        return self._seconds >= self._limit_seconds


def programs_of(worker_pid: int, mark: str) -> list[psutil.Process]:
    """A job that one of them submitted inherits the mark too, but is not among them."""
    import psutil

    found = []
    with suppress(psutil.Error):
        # Parents come first, so a script's handler runs before the script can see its program end.
        found += psutil.Process(worker_pid).children(recursive=True)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            environ = process.environ()
            if environ.get(MARK_VARIABLE) == mark and environ.get("SLURM_JOB_ID") == os.environ.get("SLURM_JOB_ID"):
                found.append(process)
    return [process for process in dict.fromkeys(found) if process.pid != worker_pid]


def _is_alive(process: psutil.Process) -> bool:
    import psutil

    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def end_programs(worker_pid: int, mark: str) -> None:
    """End the programs that a task has started.

    They get TERM before KILL, so that srun or mpirun can end its processes on other nodes.
    """
    import psutil

    with suppress(psutil.Error):
        psutil.Process(worker_pid).suspend()  # or the task would go on when its program ends
    programs = programs_of(worker_pid, mark)
    for program in programs:
        with suppress(psutil.Error):
            program.terminate()
    deadline = time.monotonic() + TERM_SECONDS
    while any(map(_is_alive, programs)) and time.monotonic() < deadline:
        time.sleep(0.01)
    for program in (*programs, *programs_of(worker_pid, mark)) if programs else ():
        with suppress(psutil.Error):
            program.kill()
