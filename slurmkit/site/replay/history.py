"""The submissions since some moment: from slurmdbd, a stretch of time at a time, or else from the queue."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TypeVar

from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import Job
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError
from slurmkit.slurm import sacct, squeue

T = TypeVar("T")
# sacct needs about 6 kB for each record, so a window grows only while it finds few jobs that are new.
FIRST_WINDOW = timedelta(minutes=10)
FEW_RECORDS, MANY_RECORDS = 5_000, 20_000
JOBS_IN_A_QUERY = 1000
_REQUEST = "name user partition account qos requested time_limit reservation directory".split()


@dataclass
class PastJob:
    """One submission. An array or a heterogeneous job is one, however many records it has."""

    components: list[Job]
    array_tasks: set[str] = field(default_factory=set)  # as in 3 or 4-9
    script: str | None = None
    is_from_queue: bool = False

    @property
    def job_id(self) -> int:
        return self.components[0].leading_id

    @property
    def may_have_completed(self) -> bool:
        return bool(self.array_tasks) or any(one.state == "COMPLETED" for one in self.components)

    def add(self, record: Job) -> None:
        if record.array_job_id:
            self.array_tasks.add(record.waiting_tasks or str(record.array_task_id))
        elif all(record.job_id != known.job_id for known in self.components):
            self.components = sorted([*self.components, record], key=lambda one: one.het_job_offset or 0)


def _in_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + JOBS_IN_A_QUERY] for start in range(0, len(items), JOBS_IN_A_QUERY))


def _submission_of(record: Job) -> tuple[int, str]:
    """Tells apart two submissions that got one id. A requeue moves the time of submission, so that cannot."""
    return record.leading_id, record.user


class History:
    """The submissions to one cluster. `release` is that of Slurm's commands here."""

    def __init__(self, since: datetime, release: Release, cluster: str | None, *, controller_answers: bool) -> None:
        self.since, self.cluster = since, cluster
        self.controller_answers = controller_answers
        self.notes: list[str] = []
        self.read_back_to = datetime.now() + timedelta(seconds=2)
        # With no submit line on record, only a job's steps show whether it ran a batch script.
        self._needs_steps = not release.accounting_keeps_submit_line
        steps = ["state"] if self._needs_steps else []
        self._accounting = sacct.Accounting(release, [*_REQUEST, "submit_line", "start_time"], steps, cluster)
        self._new_records = 0  # in the last window
        self._ended_only: set[int] = set()
        self._seen: set[tuple[int, str]] = set()
        self._arrays: dict[tuple[int, str], PastJob] = {}  # kept to the end, as their tasks may lie in other windows

    def _is_in_period(self, record: Job) -> bool:
        return record.first_submit_time.timestamp() >= self.since.timestamp()

    def _new_jobs(self, records: Iterable[Job], *, is_from_queue: bool = False) -> list[PastJob]:
        jobs = dict[tuple[int, str], PastJob]()
        for record in filter(self._is_in_period, records):
            if (key := _submission_of(record)) not in self._seen:
                self._new_records += 1
                known = self._arrays if record.array_job_id else jobs
                known.setdefault(key, PastJob([record], is_from_queue=is_from_queue)).add(record)
        self._seen.update(jobs)
        return list(jobs.values())

    def _from_accounting(self, records: list[Job]) -> list[PastJob]:
        # slurmctld 22.05 sends requests every 5 seconds, but a job's end at once. Until the request comes, slurmdbd
        # has a record of root's with no partition (as_mysql_job_complete).
        self._ended_only.update(record.job_id for record in records if not record.partition)
        records = [record for record in records if record.partition]
        if self._needs_steps:
            batch = {record.leading_id for record in records if any(step.step == "batch" for step in record.steps)}
            records = [one.changed(is_batch=one.leading_id in batch) if one.start_time else one for one in records]
        return self._new_jobs(records)

    def _windows(self) -> Iterator[tuple[datetime, datetime]]:
        """Stretches of time, from now backwards."""
        length = FIRST_WINDOW
        while (end := self.read_back_to) > self.since:
            self.read_back_to, self._new_records = end - min(length, end - self.since), 0
            yield self.read_back_to, end
            if self._new_records < FEW_RECORDS:
                length *= 2
            elif self._new_records > MANY_RECORDS:
                length = max(length / 2, FIRST_WINDOW)

    def _not_yet_seen(self) -> list[int]:
        """No window has the jobs that are held, or that wait for another job or for their time to begin."""
        with contextlib.suppress(SlurmCommandError):
            queue = squeue.jobs("user", "submit_time", cluster=self.cluster) if self.controller_answers else []
            new = {_submission_of(record) for record in queue if self._is_in_period(record)} - self._seen
            return sorted(job_id for job_id, _ in new)
        return []

    def jobs(self) -> Iterator[PastJob]:
        for index, window in enumerate(self._windows()):
            try:
                jobs = self._from_accounting(self._accounting.last_runs_between(*window))
            except SlurmCommandError as error:
                if index:
                    raise
                if not self.controller_answers:
                    raise PolicyError(f"the controller does not answer, and {error}") from None
                self.notes.append(f"Only the jobs in the queue were replayed, since {error}.")
                queue = squeue.jobs(*_REQUEST, "submit_time", "is_batch", cluster=self.cluster)
                yield from self._new_jobs(queue, is_from_queue=True)
                yield from self._arrays.values()
                return
            yield from jobs
        for batch in _in_batches(self._not_yet_seen()):
            yield from self._from_accounting(self._accounting.last_runs(batch))
        yield from self._arrays.values()
        if left_out := self._ended_only - {job_id for job_id, _ in (*self._seen, *self._arrays)}:
            self.notes.append(f"Records left out, since slurmdbd has their end but not their request: {len(left_out)}.")


def completed_runs(jobs: Sequence[PastJob], accounting: sacct.Accounting) -> Iterator[tuple[PastJob, Job]]:
    """Yield each part of these jobs that completed. A window of time would have only some of its steps and tasks."""
    by_id, ids, records = {_submission_of(job.components[0]): job for job in jobs}, [], 0
    for job in jobs:
        ids.append(job.job_id)
        records += len(job.array_tasks) or 1
        if records >= FEW_RECORDS or job is jobs[-1]:
            for run in accounting.last_runs(ids):
                if run.state == "COMPLETED" and (whole := by_id.get(_submission_of(run))):
                    yield whole, run
            ids, records = [], 0


def add_scripts(jobs: Sequence[PastJob], cluster: str | None) -> list[PastJob]:
    """Return the jobs with the scripts that slurmdbd has of them."""
    firsts = (job.components[0] for job in jobs if job.components[0].submit_line.partition(" ")[0].endswith("sbatch"))
    # The id of a whole array would fetch the script once for each task.
    ids = [str(one.leading_id) if one.array_task_id is None else one.display_id for one in firsts]
    scripts = sacct.scripts(ids, cluster) if ids else {}
    return [PastJob(job.components, job.array_tasks, scripts.get(job.job_id), job.is_from_queue) for job in jobs]
