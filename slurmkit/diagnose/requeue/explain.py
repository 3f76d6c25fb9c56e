"""`slurmkit why` without the printing: choose between the logs and accounting, and make the report."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.diagnose.logs import LogError
from slurmkit.diagnose.logs.logfile import LogFile, OnProgress
from slurmkit.diagnose.requeue import from_logs
from slurmkit.diagnose.requeue.from_logs import Logs, Period
from slurmkit.diagnose.requeue.report import JobReport, RequeueCounts


def _open_logs(names: Sequence[str], progress: OnProgress) -> Logs:
    if names:
        return Logs([LogFile(name, progress) for name in dict.fromkeys(names)])
    from slurmkit.diagnose.logs.discovery import find_logs  # Slurm's readers take long to import

    return Logs(*find_logs(progress))


def explain_job(job: str, log_names: Sequence[str], period: Period, progress: OnProgress) -> JobReport:
    """From the named logs. With none, from this machine's if the controller's has the job, or else from sacct."""
    logs = _open_logs(log_names, progress)
    if logs.files and (logged := from_logs.explain_job(logs, job, period, needs_controller=not log_names)):
        return logged.report
    if log_names:
        names = ", ".join(log.name for log in logs.files)
        raise LogError(f"job {job} is not in {names}; check the id, or add older, rotated logs.", *logs.notes)
    from slurmkit.diagnose.requeue import from_accounting

    report = from_accounting.explain_job(job)
    report.notes[:0] = logs.notes or ["No log of the controller's on this machine has the job."]
    return report


def count_requeues(log_names: Sequence[str], period: Period, progress: OnProgress) -> RequeueCounts:
    logs = _open_logs(log_names, progress)
    if not logs.files:
        raise LogError("found no log to read; give one with --log, or pipe journalctl to --log -.", *logs.notes)
    groups = from_logs.all_requeues(logs, period)
    return RequeueCounts(groups, logs.notes)
