"""The submissions since some moment: from slurmdbd, a stretch of time at a time, or else from the queue."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TypeVar

from slurmkit.errors import SlurmCommandError
from slurmkit.notation.job_ids import leading_id
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError
from slurmkit.slurm import sacct, squeue
from slurmkit.slurm.records import Request

T = TypeVar("T")
# sacct needs about 6 kB for each record, so a window grows only while it finds few jobs that are new.
FIRST_WINDOW = timedelta(minutes=10)
FEW_RECORDS, MANY_RECORDS = 5_000, 20_000
JOBS_IN_A_QUERY = 1000


@dataclass
class PastJob:
    """One submission. An array or a heterogeneous job is one, however many records it has."""

    components: list[Request]
    array_tasks: set[str] = field(default_factory=set)  # as in 3 or 4-9
    script: str | None = None
    is_from_queue: bool = False

    @property
    def job_id(self) -> int:
        return leading_id(self.components[0].job_id)

    def add(self, request: Request) -> None:
        if "_" in request.job_id:
            self.array_tasks.add(request.job_id.partition("_")[2].strip("[]").partition("%")[0])
        elif all(request.job_id != known.job_id for known in self.components):
            self.components = sorted([*self.components, request], key=lambda one: (len(one.job_id), one.job_id))


def _in_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + JOBS_IN_A_QUERY] for start in range(0, len(items), JOBS_IN_A_QUERY))


class History:
    def __init__(self, since: datetime, release: Release, *, controller_answers: bool, stores_scripts: bool) -> None:
        self.since, self.release = since, release
        self.controller_answers, self.stores_scripts = controller_answers, stores_scripts
        self.notes: list[str] = []
        self.read_back_to = datetime.now() + timedelta(seconds=2)
        self._new_records = 0  # in the last window
        self._seen: set[int] = set()
        self._arrays: dict[int, PastJob] = {}  # kept to the end, since their tasks may lie in other windows

    def _new_jobs(self, requests: Iterable[Request], *, is_from_queue: bool = False) -> list[PastJob]:
        jobs, earliest = dict[int, PastJob](), self.since.timestamp()
        for request in requests:
            job_id = leading_id(request.job_id)
            if request.submitted >= earliest and job_id not in self._seen:
                self._new_records += 1
                known = self._arrays if "_" in request.job_id else jobs
                known.setdefault(job_id, PastJob([request], is_from_queue=is_from_queue)).add(request)
        self._seen.update(jobs)
        return list(jobs.values())

    def _from_accounting(self, selection: list[str]) -> list[PastJob]:
        requests = sacct.requests(selection, self.release)
        if requests and not self.release.accounting_keeps_submit_line:
            flags = sacct.batch_flags(selection)
            requests = [request._replace(is_batch=flags.get(leading_id(request.job_id))) for request in requests]
        return self._new_jobs(requests)

    def _scripts_of(self, jobs: Sequence[PastJob]) -> dict[int, str]:
        # The id of a whole array would fetch the script once for each task.
        ids = [job.components[0].job_id.partition("_[")[0].partition("+")[0] for job in jobs if _is_from_sbatch(job)]
        try:
            return sacct.scripts(ids) if ids and self.stores_scripts else {}
        except SlurmCommandError as error:
            self.notes.append(f"The stored scripts could not be read ({error}).")
            self.stores_scripts = False
            return {}

    def _with_scripts(self, jobs: Sequence[PastJob]) -> Iterator[PastJob]:
        for batch in _in_batches(jobs):
            scripts = self._scripts_of(batch)
            yield from (replace(job, script=scripts.get(job.job_id)) for job in batch)

    def _windows(self) -> Iterator[list[str]]:
        """From now backwards."""
        length = FIRST_WINDOW
        while (end := self.read_back_to) > self.since:
            self.read_back_to, self._new_records = end - min(length, end - self.since), 0
            yield sacct.between(self.read_back_to, end)
            if self._new_records < FEW_RECORDS:
                length *= 2
            elif self._new_records > MANY_RECORDS:
                length = max(length / 2, FIRST_WINDOW)

    def _queue(self) -> list[Request]:
        with contextlib.suppress(SlurmCommandError):
            return squeue.requests() if self.controller_answers else []
        return []

    def jobs(self) -> Iterator[PastJob]:
        for index, window in enumerate(self._windows()):
            try:
                jobs = self._from_accounting(window)
            except SlurmCommandError as error:
                if index:
                    raise
                if not self.controller_answers:
                    raise PolicyError(f"the controller does not answer, and {error}") from None
                self.notes.append(f"Only the jobs in the queue were replayed, since {error}.")
                yield from self._new_jobs(squeue.requests(), is_from_queue=True)
                yield from self._arrays.values()
                return
            yield from self._with_scripts(jobs)
        # No window has the jobs that are held, or that wait for another job or for their time to begin.
        queue = [request for request in self._queue() if request.submitted >= self.since.timestamp()]
        waiting = sorted({leading_id(request.job_id) for request in queue} - self._seen)
        for batch in _in_batches(waiting):
            yield from self._with_scripts(self._from_accounting(sacct.with_ids(batch)))
        yield from self._with_scripts(list(self._arrays.values()))


def _is_from_sbatch(job: PastJob) -> bool:
    return job.components[0].submit_line.partition(" ")[0].endswith("sbatch")
