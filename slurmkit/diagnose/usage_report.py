"""The report of `usage`, in which a run that crashed behind exit 0 lowers nothing. Only its output shows that."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from slurmkit.context import here
from slurmkit.errors import SlurmkitError
from slurmkit.model.advice import may_lower, suggest
from slurmkit.model.job import Job
from slurmkit.notation.job_ids import parse_pasted_job_id
from slurmkit.slurm.clusters import chosen_clusters
from slurmkit.usage.totals import find
from slurmkit.usage.totals.report import ACCOUNTING, CGROUP, Group, Measured, Totals, advise, summarize
from slurmkit.usage.totals.submission import read_signal_lead, with_memory_request

if TYPE_CHECKING:
    from slurmkit.diagnose.ended.messages import Message


def _records_of(measured: Measured) -> tuple[Job | None, Job | None]:
    """Return the controller's record of the job, or else accounting's."""
    from slurmkit.diagnose.cluster import find_job  # slow to import, and most reports lower nothing

    current, recorded, totals = measured.job, None, measured.totals
    if not current:
        with suppress(SlurmkitError):
            found = find_job(totals.display_id, totals.cluster)
            current, recorded = (
                next((job for job in jobs if job.job_id == totals.job_id), None)
                for jobs in (found.parts, found.recorded)
            )
    return current, recorded


def _crash_of(current: Job | None, recorded: Job | None) -> Message | None:
    from slurmkit.diagnose.ended.ending import add_output, ending_of

    add_output(ending := ending_of(current, recorded), None)
    return next((message for message in ending.messages if message.is_fatal), None)


def _submission_of(totals: Totals) -> tuple[str | None, str]:
    return totals.cluster, totals.display_id.partition("_")[0]


def _looked_into(jobs: Sequence[Measured]) -> list[Measured]:
    """Mark the runs that crashed, and add how they were submitted.

    Of many, only the shortest and the longest are looked at, as each costs some requests.
    """
    lowering = [at for at, job in enumerate(jobs) if job.run and may_lower(job.run)]
    lowering.sort(key=lambda at: jobs[at].totals.elapsed_seconds or 0)
    checked, leads = list(jobs), {}
    needs_lead = len(jobs) == 1 and jobs[0].run and "unknown_signal" in suggest(jobs[0].run).remarks
    for at in {0} if needs_lead else {*lowering[:1], *lowering[-1:]}:
        run, totals = jobs[at].run, jobs[at].totals
        current, recorded = _records_of(jobs[at])
        if not run or not (record := current or recorded):
            continue
        if crash := _crash_of(current, recorded):
            totals.notes.insert(0, f'Its output shows a failure: "{crash.line[:200]}".')
            run = run._replace(cut_short=True)
        elif _submission_of(totals) not in leads:
            variable = os.environ.get("SBATCH_SIGNAL", "") if totals.source == CGROUP else ""
            leads[_submission_of(totals)] = read_signal_lead(record, variable, is_in_queue=bool(current))
        if current and totals.source == ACCOUNTING and len(jobs) == 1:
            run = with_memory_request(run, current)
        checked[at] = jobs[at]._replace(run=run)
    for at, job in enumerate(checked):
        if job.run and (lead := leads.get(_submission_of(job.totals))) is not None:
            checked[at] = job._replace(run=job.run._replace(signal_seconds=lead))
    return checked


def report_on(jobs: Sequence[Measured], *, is_one_id: bool) -> Totals | Group:
    """Add the advice. One id that names one job gets that job's totals."""
    jobs = _looked_into(jobs)
    if not is_one_id or len(jobs) != 1:
        return summarize(jobs)
    advise(jobs[0])
    return jobs[0].totals


def job_usage(job_id: int | str) -> Totals | Group:
    """Return what a job used, and what to ask for next time. `to_dict()` is what `slurmkit usage --json` prints.

    The id of an array gives a report on all its tasks. Raises a SlurmkitError if Slurm knows no such job.
    """
    wanted, place = [parse_pasted_job_id(str(job_id))], here()
    own = find.own_job(place, sys.executable, failed=False) if find.is_own_job(wanted, place) else None
    jobs = [own] if own else find.named_jobs(wanted, chosen_clusters(), sys.executable, place).jobs
    return report_on(jobs, is_one_id=True)
