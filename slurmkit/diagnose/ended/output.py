"""What a job's own output says of its end, and why Slurm could not open it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slurmkit.diagnose.logs.events import Event, classify
from slurmkit.diagnose.logs.lines import as_written, parse_record
from slurmkit.model.failure_messages import Message, find_messages

MOST_BYTES = 32 << 20  # of one file
LINES_SHOWN = 10
LONGEST_LINE = 300
_OF_SLURM = (b"*** JOB ", b"*** STEP ", b"kill event", b"memory limit (")
_MOST_EVENTS = 100
# The plugin's report and that of `slurmkit usage` in a trap, either of which would crowd out the program's last words.
_OF_USAGE = re.compile(
    rb"\nslurmkit: Job \d+ used.*\n(?:slurmkit: .*\n){3,20}"
    rb"|Job \d.{0,300}\nCPUs {4}.*\nmemory  .*\n(?:.*\n){1,80}?Memory: .*\n"
)
_OF_A_PROGRAM = re.compile(rb"^(?!slurmstepd|srun: |slurmkit: |(?:\[[^]\n]*\] ?)?error: (?:\*|$)).*\S", re.M)
_USAGE_BYTES = 16384  # from the end
_BEFORE_A_REQUEUE = ("JOB REQUEUE", "NODE FAILURE", "PREEMPTION")
_BLOCK_BYTES = 4096
_LITTLE_ROOM_BYTES = 1 << 20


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
    messages: list[Message] = field(default_factory=list)
    """Those of the job's last run, from all its files."""
    is_whole: bool = True
    """False if the middle of a file was left unread."""
    is_cut_short: bool = False
    """Whether it stops within a line at the end of a block, as on a full disk."""
    printed_by: float | None = None
    """The latest that the job's programs can have printed, if they did. Slurm's own lines change a file's time too."""
    ends: list[tuple[str, bytes]] = field(default_factory=list)
    """The path of each of its files, with the last that the job printed there."""
    texts: list[bytes] = field(default_factory=list)
    """What was read of its last run, from each of its files."""


def head_and_tail(path: str, owner: int | None, most_bytes: int) -> tuple[bytes, os.stat_result]:
    """Read a file that a job names, or both ends of a long one. Raises OSError unless its user could read it."""
    # The job's owner chose the path. So it may be a FIFO, or lead to a secret that an admin would then paste.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "It is not a regular file")
        if owner not in (status.st_uid, os.geteuid()):
            raise OSError(0, "It does not belong to the job's user")
        if status.st_size <= most_bytes:
            return os.read(descriptor, status.st_size), status
        # A script that sets itself up wrongly says so at the start.
        head = os.read(descriptor, most_bytes // 4)
        rest = most_bytes - len(head)
        return head + b"\n..." + os.pread(descriptor, rest, status.st_size - rest), status
    finally:
        os.close(descriptor)


def _slurms_lines(path: str, text: bytes, job_id: int) -> list[tuple[int, Event]]:
    """Find the last of slurmstepd's lines about the job, each with its offset."""
    lines = {}
    for needle in _OF_SLURM:
        at = len(text)
        for _ in range(_MOST_EVENTS):
            if (at := text.rfind(needle, 0, at)) < 0:
                break
            before = text[max(at - LONGEST_LINE, 0) : at].rpartition(b"\n")[2]
            # Slurm's line can follow a progress bar that has no line end.
            start = next((found for mark in (b"slurmstepd", b"error: ") if (found := before.rfind(mark)) >= 0), 0)
            line = (before[start:] + text[at : at + LONGEST_LINE].partition(b"\n")[0]).decode(errors="replace")
            event = classify(parse_record(path, 0, line.rstrip(), 0))
            if event.on_node and event.job and event.job.raw == job_id:
                lines[at] = event
    return sorted(lines.items())


def _without_usage(end: bytes) -> bytes:
    return _OF_USAGE.sub(b"", end) if b"Job " in end else end


def _read(path: str, job_id: int, owner: int | None, most_bytes: int, all_runs: bool) -> JobOutput:
    try:
        text, status = head_and_tail(path, owner, most_bytes)
    except OSError as error:
        return JobOutput(path, trouble=error.strerror or "")
    text, is_whole = as_written(text), status.st_size <= most_bytes
    own = text[-LINES_SHOWN * _USAGE_BYTES : -_USAGE_BYTES] + _without_usage(text[-_USAGE_BYTES:])
    # Of a line that a progress bar has drawn over, only the last version counts.
    lines = [line.rstrip().rpartition(b"\r")[2] for line in own.rstrip().rsplit(b"\n", LINES_SHOWN)[-LINES_SHOWN:]]
    shown = [line.decode(errors="replace").lstrip("\ufeff").expandtabs()[:LONGEST_LINE] for line in lines if line]
    events = _slurms_lines(path, text, job_id)
    stops = {at: event.details.get("reason") for at, event in events if event.kind == "stopped"}
    # With --open-mode=append, the file has the earlier runs too. And once Slurm has stopped a job, all in it fails.
    start = max((at for at, reason in stops.items() if reason in _BEFORE_A_REQUEUE), default=0)
    last_run = text[start : min((at for at in stops if at > start), default=len(text))]
    messages = [
        one._replace(path=path, line_number=text.count(b"\n", 0, start + one.offset) + 1 if is_whole else 0)
        for one in find_messages(last_run.replace(b"\r\n", b" \n").replace(b"\r", b"\n"), job_id)
    ]
    is_cut_short = bool(text) and not status.st_size % _BLOCK_BYTES and not text.endswith(b"\n")
    kept = [event for at, event in events if all_runs or at >= start]
    printed_by = status.st_mtime if _OF_A_PROGRAM.search(last_run) else None
    ends = [(path, _without_usage(last_run[-_USAGE_BYTES:]).replace(b"\r", b"\n"))]
    return JobOutput(
        path, shown, kept, status.st_mtime, "", messages, is_whole, is_cut_short, printed_by, ends, [last_run]
    )


def read_output(
    paths: Sequence[str], job_id: int, owner: int | None, most_bytes: int = MOST_BYTES, *, all_runs: bool = False
) -> JobOutput | None:
    """Read the first of the files that has text, or else the first, with the messages of them all.

    `paths` has stderr first, where slurmstepd writes. With `all_runs`, its lines from before a requeue are kept.
    """
    outputs = [_read(path, job_id, owner, most_bytes, all_runs) for path in paths if path != os.devnull]
    if chosen := next((output for output in outputs if output.last_lines), outputs[0] if outputs else None):
        chosen.messages = list({one.failure: one for output in outputs[::-1] for one in output.messages}.values())
        chosen.ends = [end for output in outputs for end in output.ends]
        chosen.texts = [text for output in outputs for text in output.texts]
        chosen.is_whole = all(output.is_whole for output in outputs)
        chosen.printed_by = max((output.printed_by for output in outputs if output.printed_by), default=None)
    return chosen


def is_full(directory: str) -> bool:
    """Whether its file system has no room or no inodes left, as this machine sees it now."""
    try:
        room = os.statvfs(directory)
    except OSError:
        return False
    if room.f_flag & os.ST_RDONLY:  # an image has no room either
        return False
    has_no_room = room.f_bavail * room.f_frsize < _LITTLE_ROOM_BYTES and 100 * room.f_bavail < room.f_blocks
    return has_no_room or (room.f_files > 0 and not room.f_favail)


class Unopened(NamedTuple):
    path: str
    why: str
    needs_mkdir: bool = False
    lacks_working_directory: bool = False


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
        nearest = next((parent for parent in Path(folder).parents if os.path.exists(parent)), "/")
        if is_owner and not os.access(nearest, os.W_OK):
            return Unopened(path, f"the directory {folder} does not exist, and you may not make it")
        return Unopened(path, f"the directory {folder} does not exist", needs_mkdir=True)
    if not os.path.isdir(folder):
        return Unopened(path, f"{folder} is not a directory")
    target = path if os.path.exists(path) else folder
    return Unopened(path, f"you may not write to {target}") if is_owner and not os.access(target, os.W_OK) else None
