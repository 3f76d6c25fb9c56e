"""Job arrays of workers: submitting them, and what Slurm's answers about them mean."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from slurmkit.errors import SlurmCommandError, SlurmTimeoutError
from slurmkit.notation.times import parse_duration
from slurmkit.pool.placements.losses import ENDINGS
from slurmkit.slurm import pending, sbatch, scontrol, squeue
from slurmkit.slurm.squeue import QueueEntry

# Why sbatch refused: there is no room now, the controller did not say, or it never will accept this job.
LIMIT, UNANSWERED, WRONG = "limit", "unanswered", "wrong"

_RESERVED_VARIABLES = ("SBATCH_ARRAY_INX", "SBATCH_REQUEUE", "SBATCH_WAIT")

FORGOTTEN = QueueEntry("", "")


def has_ended(job: QueueEntry) -> bool:
    return job.state in ENDINGS


def is_stuck(job: QueueEntry) -> bool:
    """Whether it is pending for a reason that waiting will not cure. `job` must come from `read_queue`."""
    return job.state == "PENDING" and pending.is_lasting(job.reason)


def _settled(job: QueueEntry) -> QueueEntry:
    """An epilog can keep a job COMPLETING for minutes, but its reason shows a time limit at once."""
    return job._replace(state="TIMEOUT") if (job.state, job.reason) == ("COMPLETING", "TimeLimit") else job


def read_queue(names: Collection[str]) -> dict[str, QueueEntry]:
    """Those of these jobs that Slurm remembers. One that may start in another partition or QOS has no reason."""
    entries = {name: _settled(job) for name, job in squeue.own_jobs().items() if name in names}
    doubtful = {
        name: job for name, job in entries.items() if is_stuck(job) and pending.may_be_of_one_choice(job.reason)
    }
    if not doubtful:
        return entries
    # All of a pool's jobs ask for the same, so one stands for them all.
    try:
        fields = scontrol.own_job_fields(next(iter(doubtful)))
        partitions = scontrol.own_partitions() if "," in fields.get("Partition", "") else []
    except SlurmCommandError:
        fields, partitions = {}, []
    for name, job in doubtful.items():
        if not (fields and pending.has_no_other_choice(fields, job.reason, partitions)):
            entries[name] = job._replace(reason="")
    return entries


def time_limit_of(name: str) -> timedelta | None:
    """None if the job has none or Slurm does not say, and with --time-min, where each job may get another."""
    with suppress(SlurmCommandError):
        fields = scontrol.own_job_fields(name)
        return None if parse_duration(fields.get("TimeMin", "")) else parse_duration(fields.get("TimeLimit", ""))
    return None


def submit(script: Path, count: int, logs: Path, options: Sequence[str], env: Mapping[str, str], directory: str) -> str:
    """Returns the array's id. Its jobs are ID_0 and so on, and each writes to ID_N.log in `logs`."""
    log = f"{str(logs).replace('%', '%%')}/%A_%a.log"
    ours = [f"--array=0-{count - 1}", "--no-requeue", f"--output={log}", f"--error={log}"]
    kept = {name: value for name, value in env.items() if name not in _RESERVED_VARIABLES}
    return sbatch.submit([f"--chdir={directory}", *options, *ours, str(script)], kept)


def classify_refusal(error: SlurmCommandError, count: int) -> str:
    """`count` is the size of the array that was refused."""
    said = error.stderr
    if sbatch.lacks_room(said):
        return LIMIT
    if count > 1 and "Invalid job array specification" in said:  # it exceeds MaxArraySize
        return LIMIT
    return UNANSWERED if isinstance(error, SlurmTimeoutError) or sbatch.is_unanswered(said) else WRONG


def running_script(script: Path) -> list[str]:
    """The ids of this user's unfinished arrays that run `script`, whose directory's name must be unique."""
    unfinished = (job for job in squeue.own_jobs().values() if not has_ended(job))
    return sorted({job.array_job_id for job in unfinished if f"/{script.parent.name}/{script.name}" in job.script})
