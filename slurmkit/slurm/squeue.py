"""Reading squeue, for the questions that `scontrol show job` could answer only by fetching everyone's jobs."""

from __future__ import annotations

import os
from typing import NamedTuple

from slurmkit.slurm.commands import TIMEOUT_SECONDS, new_mark, run
from slurmkit.slurm.records import Identity


class QueueEntry(NamedTuple):
    """One of this user's jobs, or one task of an array, even if it has yet to start."""

    state: str
    reason: str
    array_job_id: str = ""
    script: str = ""


def parse_rows(printed: str, mark: str, width: int) -> list[list[str]]:
    """`mark` follows each field, so a field may hold anything. No row's first field is a user's text."""
    fields = printed.split(mark)[:-1]
    return [[fields[at].strip(), *fields[at + 1 : at + width]] for at in range(0, len(fields) - width + 1, width)]


def _rows(columns: list[str], *filters: str, timeout: float = TIMEOUT_SECONDS) -> list[list[str]]:
    mark = new_mark()
    argv = ["squeue", "--all", "--noheader", "--states=all", *filters, "-o", "".join(f"{c}{mark}" for c in columns)]
    return parse_rows(run(argv, timeout=timeout, variables={"SLURM_TIME_FORMAT": "%s"}), mark, len(columns))


def identities(timeout: float = TIMEOUT_SECONDS) -> dict[int, Identity]:
    rows = _rows(["%A", "%U", "%V", "%j"], timeout=timeout)
    return {int(job_id): Identity(name, int(uid), int(submitted)) for job_id, uid, submitted, name in rows}


def own_jobs() -> dict[str, QueueEntry]:
    """Each of this user's jobs that the controller remembers, by an id such as 12_3, in one call."""
    # By user, since squeue fails on an id that it has forgotten, and fetches every job when given several.
    rows = _rows(["%i", "%T", "%r", "%F", "%o"], "--array", f"--user={os.getuid()}")
    return {job_id: QueueEntry(*fields) for job_id, *fields in rows}
