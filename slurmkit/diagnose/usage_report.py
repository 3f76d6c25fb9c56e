"""The report of `usage`, in which a run that crashed behind exit 0 lowers nothing. Only its output shows that."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from slurmkit.context import here
from slurmkit.errors import SlurmkitError
from slurmkit.model.advice import may_lower
from slurmkit.notation.job_ids import parse_pasted_job_id
from slurmkit.slurm.clusters import chosen_clusters
from slurmkit.usage.totals import find
from slurmkit.usage.totals.report import Group, Measured, Totals, advise, summarize

if TYPE_CHECKING:
    from slurmkit.diagnose.ended.messages import Message


def _crash_of(measured: Measured) -> Message | None:
    from slurmkit.diagnose.cluster import find_job  # slow to import, and most reports lower nothing
    from slurmkit.diagnose.ended.ending import add_output, ending_of

    current, recorded, totals = measured.job, None, measured.totals
    if not current:
        with suppress(SlurmkitError):
            found = find_job(totals.display_id, totals.cluster)
            current, recorded = (
                next((job for job in jobs if job.job_id == totals.job_id), None)
                for jobs in (found.parts, found.recorded)
            )
    if not current and not recorded:
        return None
    add_output(ending := ending_of(current, recorded), None)
    return next((message for message in ending.messages if message.is_fatal), None)


def _with_crashes(jobs: Sequence[Measured]) -> list[Measured]:
    """Mark the runs that crashed. Of many, only the shortest and the longest are looked at, as each costs a request."""
    lowering = [at for at, job in enumerate(jobs) if job.run and may_lower(job.run)]
    lowering.sort(key=lambda at: jobs[at].totals.elapsed_seconds or 0)
    checked = list(jobs)
    for at in {*lowering[:1], *lowering[-1:]}:
        if (run := jobs[at].run) and (crash := _crash_of(jobs[at])):
            jobs[at].totals.notes.insert(0, f'Its output shows a failure: "{crash.line[:200]}".')
            checked[at] = jobs[at]._replace(run=run._replace(cut_short=True))
    return checked


def report_on(jobs: Sequence[Measured], *, is_one_id: bool) -> Totals | Group:
    """Add the advice. One id that names one job gets that job's totals."""
    jobs = _with_crashes(jobs)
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
