"""Job arrays of workers: submitting them, and what Slurm's answers about them mean."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from slurmkit.errors import SlurmCommandError, SlurmTimeoutError
from slurmkit.model.job import Job
from slurmkit.model.resources import has_no_other_choice
from slurmkit.pool.placements.losses import ENDINGS
from slurmkit.slurm import sbatch, squeue
from slurmkit.slurm.controller import connect

# Why sbatch refused: there is no room now, the controller did not say, or it never will accept this job.
LIMIT, UNANSWERED, WRONG = "limit", "unanswered", "wrong"

_RESERVED_VARIABLES = ("SBATCH_ARRAY_INX", "SBATCH_REQUEUE", "SBATCH_WAIT")

FORGOTTEN = Job(0)


def has_ended(job: Job) -> bool:
    return job.state in ENDINGS


def is_stuck(job: Job) -> bool:
    """Whether it is pending for a reason that waiting will not cure. `job` must come from `read_queue`."""
    return job.state == "PENDING" and job.why.is_lasting


def _settled(job: Job) -> Job:
    """An epilog can keep a job COMPLETING for minutes, but its reason shows a time limit at once."""
    return job.changed(state="TIMEOUT") if (job.state, job.reason) == ("COMPLETING", "TimeLimit") else job


def read_queue(*sets: Collection[str]) -> dict[str, Job]:
    """Return those of these jobs that Slurm remembers. One that may start in another partition or QOS has no reason.

    The jobs of each set must all ask for the same.
    """
    own, entries = squeue.own_jobs("state", "reason"), {}
    for names in sets:
        entries.update(_without_passing_reasons({name: _settled(job) for name, job in own.items() if name in names}))
    return entries


def _without_passing_reasons(entries: dict[str, Job]) -> dict[str, Job]:
    doubtful = {name: job for name, job in entries.items() if is_stuck(job) and job.why.is_of_one_choice}
    if not doubtful:
        return entries
    # The jobs ask for the same, so one stands for them all.
    try:
        request = details_of(next(iter(doubtful)))
        partitions = connect().partitions() if request and len(request.partitions) > 1 else []
    except SlurmCommandError:
        request, partitions = None, []
    for name, job in doubtful.items():
        if not (request and has_no_other_choice(request.changed(reason=job.reason), partitions)):
            entries[name] = job.changed(reason=None)
    return entries


def details_of(name: str) -> Job | None:
    return next(iter(connect().jobs(name, layouts=False, details=True)), None)


def time_limit_of(name: str) -> timedelta | None:
    """Return a job's time limit.

    None if the job has none or Slurm does not say, and with --time-min, where each job may get another.
    """
    with suppress(SlurmCommandError):
        job = details_of(name)
        return job.time_limit if job and not job.min_time else None
    return None


def submit(
    script: Path,
    count: int,
    logs: Path,
    options: Sequence[str],
    env: Mapping[str, str],
    directory: str,
    arguments: Sequence[str] = (),
) -> str:
    """Returns the array's id. Its jobs are ID_0 and so on, and each writes to ID_N.log in `logs`."""
    log = f"{str(logs).replace('%', '%%')}/%A_%a.log"
    ours = [f"--array=0-{count - 1}", "--no-requeue", f"--output={log}", f"--error={log}"]
    kept = {name: value for name, value in env.items() if name not in _RESERVED_VARIABLES}
    return sbatch.submit([f"--chdir={directory}", *options, *ours, str(script), *arguments], kept)


def own_name(environ: Mapping[str, str]) -> str:
    """Return the name by which the driver knows the worker's job that has these variables."""
    return f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"


def classify_refusal(error: SlurmCommandError, count: int) -> str:
    """Say why sbatch refused. `count` is the size of the array that was refused."""
    said = error.stderr
    if sbatch.lacks_room(said):
        return LIMIT
    if count > 1 and "Invalid job array specification" in said:  # it exceeds MaxArraySize
        return LIMIT
    return UNANSWERED if isinstance(error, SlurmTimeoutError) or sbatch.is_unanswered(said) else WRONG


def running_script(script: Path) -> list[str]:
    """The ids of this user's unfinished arrays that run `script`, whose directory's name must be unique."""
    unfinished = (job for job in squeue.own_jobs("state", "script_path").values() if not has_ended(job))
    return sorted(
        {str(job.array_job_id) for job in unfinished if f"/{script.parent.name}/{script.name}" in job.script_path}
    )
