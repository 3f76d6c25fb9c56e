"""The report of `usage`, in which a run that crashed, resumed or left work undone behind exit 0 lowers nothing."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from slurmkit.context import here
from slurmkit.model.advice import Measurement, may_lower
from slurmkit.notation.job_ids import parse_pasted_job_id
from slurmkit.slurm.clusters import chosen_clusters
from slurmkit.usage.totals import find
from slurmkit.usage.totals.report import UNREAD, Group, Measured, Totals, advise, summarize
from slurmkit.usage.totals.submission import with_submissions

MOST_OUTPUTS = 10_000
_MAY_NEED_MORE = "That work may need more than this run used. Nothing is lowered."
_BYTES_OF_ALL_OUTPUTS, _LEAST_BYTES = 32 << 20, 16 << 10


def _with_output(job: Measured, run: Measurement, most_bytes: int) -> Measured:
    """Mark the run if its output shows a crash, or that it did only the rest of an earlier run's work."""
    from slurmkit.diagnose.ended.ending import add_output, ending_of  # slow to import, and many reports lower nothing
    from slurmkit.model.resumption import find_resumption

    add_output(ending := ending_of(job.job, job.recorded), None, most_bytes, has_no_room=lambda _: False)
    if not ending.output:
        return job
    # In a file that an array's tasks share, a line may be that of any of them.
    is_shared = ending.job.array_job_id and not ending.has_own_output
    messages = ending.output.messages if is_shared else ending.messages
    if crash := next((one for one in messages if one.is_fatal or one.is_raised), None):  # it may log one, and exit
        job.totals.notes.insert(0, f'Its output shows a failure: "{crash.line[:200]}".')
        return job._replace(run=run._replace(cut_short=True))
    if line := next(filter(None, map(find_resumption, ending.output.texts)), None):
        job.totals.notes.insert(0, f'Its output seems to show earlier work: "{line}".')
        return job._replace(run=run._replace(restarted=True))
    return job


def _has_output(job: Measured) -> bool:
    record = job.job or job.recorded
    return record is not None and not (record.output_path == os.devnull and record.error_path in ("", os.devnull))


def _with_outputs(jobs: Sequence[Measured]) -> list[Measured]:
    """Mark the runs whose output shows that they were not whole. Any one may have needed the most, so each is read."""
    checked = list(jobs)
    lowering = [at for at, job in enumerate(jobs) if job.run and _has_output(job) and may_lower(job.run)]
    lowering.sort(key=lambda at: jobs[at].totals.elapsed_seconds or 0)  # a crash cuts a run short
    for at in lowering[MOST_OUTPUTS:]:
        jobs[at].totals.notes.append(UNREAD)
    most_bytes = max(_BYTES_OF_ALL_OUTPUTS // (len(lowering) or 1), _LEAST_BYTES)
    for at in lowering[:MOST_OUTPUTS]:
        if run := jobs[at].run:
            checked[at] = _with_output(jobs[at], run, most_bytes)
    return checked


def _with_background(jobs: Sequence[Measured]) -> list[Measured]:
    """Mark the runs whose script did not wait for its work, which Slurm then killed."""
    checked, scripts = list(jobs), {}
    for at, job in enumerate(jobs):
        if job.script and job.run and may_lower(job.run) and (record := job.job or job.recorded):
            from slurmkit.diagnose.ended.batch_script import BatchScript  # slow to import

            if (key := (record.cluster, record.leading_id)) not in scripts:
                scripts[key] = BatchScript(job.script, record)
            if (found := scripts[key].background).unawaited:
                # Without its peak, a run that came near its limit is not taken for one that ran out of memory.
                run = job.run._replace(cut_short=True, peak_bytes=None)
                checked[at] = job._replace(run=run, withheld=f"{found.unawaited} {_MAY_NEED_MORE}")
            elif found.unread:
                job.totals.notes.append(found.unread)
    return checked


def report_on(jobs: Sequence[Measured], *, is_one_id: bool, as_one_kind: bool = True) -> Totals | Group:
    """Add the advice. One id that names one job gets that job's totals."""
    jobs = _with_background(_with_outputs(with_submissions(jobs)))
    if not is_one_id or len(jobs) != 1:
        return summarize(jobs, as_one_kind=as_one_kind)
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
