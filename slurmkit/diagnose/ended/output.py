"""What a job's own output says of its end, and why Slurm could not open it."""

from __future__ import annotations

import os
import re
import stat
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.diagnose.logs.events import Event, classify
from slurmkit.diagnose.logs.lines import as_written, parse_record

MOST_BYTES = 4 << 20  # from the end of a file
LINES_SHOWN = 10
LONGEST_LINE = 300
_OF_SLURM = re.compile(rb"\*\*\* (?:JOB|STEP) |oom.kill event|exceeded (?:virtual )?memory limit")
_MOST_EVENTS = 100
# The plugin's report and that of `slurmkit usage` in a trap, either of which would crowd out the program's last words.
_OF_USAGE = re.compile(
    rb"\nslurmkit: Job \d+ used.*\n(?:slurmkit: .*\n){3,20}"
    rb"|Job \d.{0,300}\nCPUs {4}.*\nmemory  .*\n(?:.*\n){1,80}?Memory: .*\n"
)
_USAGE_BYTES = 16384  # from the end
_BEFORE_A_REQUEUE = ("JOB REQUEUE", "NODE FAILURE", "PREEMPTION")


@dataclass
class JobOutput:
    path: str
    last_lines: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    """The lines that slurmstepd wrote there."""
    modified: float | None = None
    """None if the file was not read."""
    trouble: str = ""
    """Why it was not read."""


def _tail(path: str, owner: int | None, most_bytes: int) -> tuple[bytes, float]:
    # The job's owner chose the path. So it may be a FIFO, or lead to a secret that an admin would then paste.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "It is not a regular file")
        if owner not in (status.st_uid, os.geteuid()):
            raise OSError(0, "It does not belong to the job's user")
        file.seek(max(status.st_size - most_bytes, 0))
        return as_written(file.read(most_bytes)), status.st_mtime


def _slurms_lines(path: str, text: bytes, job_id: int) -> list[Event]:
    """Find slurmstepd's lines of the job's last run. With --open-mode=append, the file has the earlier runs too."""
    events: list[Event] = []
    for found in deque(_OF_SLURM.finditer(text), maxlen=_MOST_EVENTS):
        # Slurm's line can follow a progress bar that has no line end.
        before = text[max(found.start() - LONGEST_LINE, 0) : found.start()].rpartition(b"\n")[2]
        after = text[found.start() : found.start() + LONGEST_LINE].partition(b"\n")[0]
        event = classify(parse_record(path, 0, (before + after).decode(errors="replace"), 0))
        if event.on_node and event.job and event.job.raw == job_id:
            ends_a_run = event.kind == "stopped" and event.details.get("reason") in _BEFORE_A_REQUEUE
            events = [event] if ends_a_run else [*events, event]
    return events


def _read(path: str, job_id: int, owner: int | None, most_bytes: int) -> JobOutput:
    try:
        text, modified = _tail(path, owner, most_bytes)
    except OSError as error:
        return JobOutput(path, trouble=error.strerror or "")
    own = text[:-_USAGE_BYTES] + _OF_USAGE.sub(b"", text[-_USAGE_BYTES:])
    # Of a line that a progress bar has drawn over, only the last version counts.
    lines = [line.rstrip().rpartition(b"\r")[2] for line in own.rstrip().rsplit(b"\n", LINES_SHOWN)[-LINES_SHOWN:]]
    shown = [line.decode("utf-8-sig", "replace").expandtabs()[:LONGEST_LINE] for line in lines if line]
    return JobOutput(path, shown, _slurms_lines(path, text, job_id), modified)


def read_output(paths: Sequence[str], job_id: int, owner: int | None, most_bytes: int = MOST_BYTES) -> JobOutput | None:
    """Read the first of the files that has text, or else the first.

    `paths` has stderr first, where slurmstepd writes.
    """
    outputs = [_read(path, job_id, owner, most_bytes) for path in paths if path != os.devnull]
    return next((output for output in outputs if output.last_lines), outputs[0] if outputs else None)


class Unopened(NamedTuple):
    path: str
    why: str
    lacks_directory: bool = False


def why_not_writable(path: str, owner: int | None) -> Unopened | None:
    """What keeps the file from being written, as this machine sees it. Only the owner can test their permissions."""
    folder = os.path.dirname(path.rstrip("/")) or "/"
    is_owner = owner == os.geteuid()
    if os.path.isdir(path):
        return Unopened(path, "it is a directory")
    try:
        os.stat(folder)
    except PermissionError:
        return Unopened(path, f"you may not enter {folder}") if is_owner else None
    except OSError:
        return Unopened(path, f"the directory {folder} does not exist", lacks_directory=True)
    if not os.path.isdir(folder):
        return Unopened(path, f"{folder} is not a directory")
    target = path if os.path.exists(path) else folder
    return Unopened(path, f"you may not write to {target}") if is_owner and not os.access(target, os.W_OK) else None
