"""The file in which one run of a job tells the next how far it got.

It is not beside the journal, since a journal that the next run cannot find is one of the ways to make no progress.
"""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress

from slurmkit.errors import RequeueError
from slurmkit.escaping import printable
from slurmkit.model.job import Job
from slurmkit.pool.placements.folder import DIRECTORY_VARIABLE, shared_parent
from slurmkit.pool.requeue.rules import Mark, Tally
from slurmkit.textfile import write_atomically


class MarkFile:
    """`program` tells this program from the others that the job's script runs. Raises if no file can be kept."""

    def __init__(self, job: Job, program: str) -> None:
        self._restarts, self._program = job.restarts, hashlib.sha256(os.fsencode(program)).hexdigest()
        cluster = os.environ.get("SLURM_CLUSTER_NAME", "").replace("/", "_")
        self._path = shared_parent(_cannot_write) / f"slurmkit-requeue-{cluster}-{job.job_id}.json"
        self._mark: Mark | None = None
        self._writer = None
        if not self._restarts:  # then it is that of an older job with the same id
            self._delete()
        with suppress(OSError, ValueError, KeyError, TypeError):
            found = json.loads(self._path.read_bytes())
            self._mark, self._writer = Mark(*map(int, found["mark"])), found["program"]

    def mark_for(self, tally: Tally) -> Mark | None:
        """Another program's mark counts only if nothing was reused, as when a journal has a new name in each run."""
        return self._mark if self._writer == self._program or not tally.reused else None

    def write(self, mark: Mark) -> None:
        try:
            write_atomically(self._path, json.dumps({"mark": mark, "program": self._program}).encode(), 0o600)
        except OSError as error:
            raise _cannot_write(self._path.parent, error) from None

    def _delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def on_program_end(self) -> None:
        """Delete the file, unless it is about a program that the script has yet to reach."""
        if self._writer == self._program:
            self._delete()


def _cannot_write(place: object, error: Exception) -> RequeueError:
    return RequeueError(
        f"cannot note the job's progress in {printable(str(place))}: {printable(str(error))}. "
        f"Set {DIRECTORY_VARIABLE} to a directory that the nodes share and that has room"
    )
