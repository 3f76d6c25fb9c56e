"""A job's script, and the work that it or the scripts that it ran left in the background."""

from __future__ import annotations

import functools
import pwd
import re
from contextlib import suppress
from typing import NamedTuple

from slurmkit.diagnose.ended.output import head_and_tail
from slurmkit.errors import BadValueError
from slurmkit.model.failure_messages import MONITORS
from slurmkit.model.job import Job

_MOST_BYTES, _FIRST_BYTES = 128 << 10, 1024
_CLOCK_SECONDS = 10  # by which a file server's clock may be ahead
_LONGEST_QUOTE = 100
_MAY_START_MORE = re.compile(r"^(?!#).*(?:[&/]|sh\b|source|\. |screen|tmux|setsid|\.s(?:lurm|batch))", re.M)
_SERVER = re.compile(r"serve|\bray start|dask.(?:worker|scheduler)|tensorboard|mongod|postgres|Xvfb|cluster\.sh")


class Background(NamedTuple):
    """What a script shows of its background work. All is empty for one that waits for all of it."""

    unawaited: str = ""
    """A sentence that names the command which it does not wait for."""
    is_cut_off: bool = False
    is_a_step: bool = False
    unread: str = ""
    """A sentence that names the code which could not be followed."""


def _unread(name: str) -> Background:
    what = f'Its script runs "{name[:_LONGEST_QUOTE]}", which could not be read as it was then'
    what = what if name else "Its script could not be followed"
    return Background(unread=f"{what}, so whether it left commands running is not known.")


class BatchScript:
    """`text` is empty if Slurm no longer has it. An array's tasks share one, so that its files are read once."""

    def __init__(self, text: str, job: Job) -> None:
        self.text, self._job = text, job

    def _read(self, path: str, is_script: bool) -> str | None:
        from slurmkit.notation.shell import is_shell

        with suppress(OSError, ValueError):
            start, status = head_and_tail(path, self._job.user_id, _FIRST_BYTES)
            is_program = b"\0" in start or not (start.startswith(b"#!") and is_shell(start.decode(errors="replace")))
            if is_program and not is_script:
                return ""
            is_script, end = True, self._job.end_time
            if status.st_size <= _MOST_BYTES and not (end and status.st_mtime > end.timestamp() + _CLOCK_SECONDS):
                return head_and_tail(path, self._job.user_id, _MOST_BYTES)[0].decode(errors="replace")
        return None if is_script else ""

    def _variables(self) -> dict[str, str]:
        # With --chdir the directory of submission is another, but Slurm's accounting does not keep it.
        known = {"SLURM_SUBMIT_DIR": self._job.directory, "USER": self._job.user or ""}
        with suppress(KeyError):
            known["HOME"] = "" if self._job.user_id is None else pwd.getpwuid(self._job.user_id).pw_dir
        return known

    @functools.cached_property
    def background(self) -> Background:
        if not _MAY_START_MORE.search(self.text):
            return Background()
        from slurmkit.notation.background import detached, unawaited  # the parser is slow to import
        from slurmkit.notation.run_order import LONE_AMPERSAND, Files, RunOrder
        from slurmkit.notation.shell import is_shell, read_shell

        if not is_shell(self.text):
            return _unread("") if re.match(r".*csh", self.text) and LONE_AMPERSAND.search(self.text) else Background()
        try:
            order = RunOrder(read_shell(self.text), Files(self._read, self._job.directory, self._variables()))
        except BadValueError:
            return _unread("")
        for found in (*unawaited(order.calls), *detached(order.calls)) if "" not in order.unread else ():
            command = found.command
            if found.is_cut_off or not (command.program in MONITORS or _SERVER.search(" ".join(command.words))):
                who = f'Its script runs "{found.file[:_LONGEST_QUOTE]}", which' if found.file else "Its script"
                typed = " ".join(word.text for word in command.typed)[:_LONGEST_QUOTE]
                sentence = f'{who} starts "{typed}" in the background and does not wait for it.'
                return Background(sentence, found.is_cut_off, command.program == "srun")
        return _unread(order.unread[0]) if order.unread else Background()
