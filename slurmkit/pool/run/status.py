"""`slurmkit run --status`: how far a file's lines have got, by the journal alone."""

from __future__ import annotations

import glob
import time
from dataclasses import dataclass

from slurmkit.errors import UNFINISHED, BadValueError
from slurmkit.escaping import printable
from slurmkit.pool.run.commands import ShellCommand
from slurmkit.pool.run.journal import JournalPlace, still_to_run


@dataclass
class JournalStatus:
    """One item of `journals[]` in `slurmkit run --status --json`."""

    journal: str
    array_task: int | None
    lines: int
    succeeded: int
    left: int
    failed: list[int]  # the numbers of the lines that are left, and whose last attempt failed
    unfinished: list[int]  # likewise, for those that exited with 75
    seconds_since_change: int


def _places(place: JournalPlace) -> list[JournalPlace]:
    """Outside an array, add the journals of its tasks."""
    stem = f"{place.given}.task"
    tasks = [name.removeprefix(stem) for name in glob.glob(f"{glob.escape(stem)}*")] if place.task is None else []
    others = [place._replace(task=task) for task in sorted(map(int, filter(str.isdecimal, tasks)))]
    return [each for each in (place, *others) if each.path.is_file()]


def _status(place: JournalPlace, commands: list[ShellCommand]) -> JournalStatus:
    succeeded, last_statuses = place.read_outcomes(commands)
    left = still_to_run(commands, succeeded)
    tried = {line.number: last_statuses[line.number] for line in left if last_statuses.get(line.number, 0) != 0}
    return JournalStatus(
        journal=str(place.path),
        array_task=place.task,
        lines=len(commands),
        succeeded=len(commands) - len(left),
        left=len(left),
        failed=[number for number, status in tried.items() if status != UNFINISHED],
        unfinished=[number for number, status in tried.items() if status == UNFINISHED],
        seconds_since_change=max(int(time.time() - place.path.stat().st_mtime), 0),
    )


def read_status(place: JournalPlace | None, commands: list[ShellCommand]) -> list[JournalStatus]:
    """Read each journal without locking it, so that a run that is under way is not disturbed."""
    if not place:
        raise BadValueError("--status needs the run's --journal when the commands come from a pipe")
    if not (places := _places(place)):
        name = printable(str(place.path))
        raise BadValueError(f"there is no journal {name}: the run has not started, or it has a --journal to give here")
    return [_status(each, commands) for each in places]
