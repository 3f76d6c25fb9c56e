"""A report for those who cannot read the daemons' logs: from sacct, the controller and the job's own output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue import explanations
from slurmkit.diagnose.requeue.report import JobReport, LogLine, Requeue, Timeline
from slurmkit.model.job import Job
from slurmkit.notation.job_ids import leading_id

_CAUSE_BY_STATE = {
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "boot_failure",
    "PREEMPTED": "preempted",
    "REQUEUED": "not_logged",
}
_CAUSE_BY_HOLD = {"launch_fail": "launch_failure", "user_env_retrieval": "login_environment"}
_ENDED_BY_SIGNAL = ("CANCELLED", "TIMEOUT", "DEADLINE", "NODE_FAIL", "PREEMPTED")
_MISSING = (
    "Without the daemons' logs, the launch lag and whether a copy ran after a requeue are not known. "
    "A failed prolog, a failed launch, RequeueExit and `scontrol requeue` look alike. "
    "An admin can run `slurmkit why {job}`."
)


def _local(time: datetime | None) -> str | None:
    return time.astimezone().replace(tzinfo=None).isoformat() if time else None


def _cited(number: int, run: Job) -> LogLine:
    """The run, much as a row of sacct's."""
    state = run.state if run.cancelled_by is None else f"{run.state} by {run.cancelled_by}"
    times = (_local(time) or "Unknown" for time in (run.start_time, run.end_time))
    nodes = ",".join(run.nodes if len(run.nodes) <= words.MOST_LISTED else [*run.nodes[: words.MOST_LISTED], "..."])
    cells = [run.job_id, run.display_id, state, ":".join(map(str, run.exit_code)), *times, nodes or "None assigned"]
    return LogLine("sacct", number, "|".join(map(str, cells)))


def _signal_during(run: Job, signals: list[Event]) -> Event | None:
    """A signal can arrive just after the run's end. Times sort as text, and before "~"."""
    earliest, latest = (
        _local(run.start_time) or "~",
        _local(run.end_time and run.end_time + timedelta(seconds=2)) or "~",
    )
    return next((signal for signal in signals if earliest <= signal.details["at"] <= latest), None)


def _requeue(
    number: int, job: str, run: Job | None, signal: Event | None, counted: LogLine | None, reason: str
) -> Requeue:
    """Build the verdict on one requeue. `reason` is the one that the job has now, if this is its last requeue."""
    cause = _CAUSE_BY_STATE[run.state] if run else "not_logged"
    if cause == "not_logged":
        cause = next((cause for start, cause in _CAUSE_BY_HOLD.items() if reason.startswith(start)), cause)
    if signal and cause == "not_logged":
        cause = explanations.CAUSE_BY_SIGNAL_REASON.get(signal.details.get("reason", ""), cause)
    evidence = [_cited(number, run)] if run else []
    if signal:
        evidence.append(LogLine.of(signal))
    if counted and not evidence:
        evidence.append(counted)
    node = signal.details["nodes"] if signal else None
    if run and (len(run.nodes) == 1 or cause != "node_failure"):
        node = run.nodes[0] if run.nodes else node
    elif run:
        node = None  # sacct does not say which of several failed
    verdict = Requeue(
        cause, node, _local(run.end_time) if run else None, number, evidence, script_ran=True if signal else None
    )
    explanations.put_in_words(verdict, job, shown=[], late_seconds=None)
    if cause == "not_logged":
        verdict.summary = "The job was requeued, and what can be read here does not say why."
    if run and run.state == "NODE_FAIL":
        verdict.cautions.append("sacct shows NODE_FAIL also when a script was missing from a healthy node.")
    return verdict


def explain_job(
    job: str, now: Job | None, records: Sequence[Job], signals_in: Callable[[Job], list[Event]]
) -> JobReport:
    """Report the job's requeues.

    `now` is the controller's record, and `records` are those of all the job's parts. One of them has the job.
    `signals_in` reads slurmstepd's lines in a job's output. They outlast a restart only with --open-mode=append.
    """
    recorded = next((one for one in records if job in (str(one.job_id), one.display_id)), None)
    runs = [run for run in recorded.runs if run.state != "RESIZING"] if recorded else []
    if not now and not runs:  # a task that never started, or an array whose own id went to none of its tasks
        return JobReport(leading_id(job), job, "accounting")
    notes: list[str] = []
    job_id = now.job_id if now else runs[-1].job_id
    stopped = [run for run in runs if run.state in _CAUSE_BY_STATE]
    # A last run that failed with its node or was preempted may have ended the job instead.
    count = max(now.restarts if now else 0, sum(run is not runs[-1] or run.state == "REQUEUED" for run in stopped))
    signals = signals_in(now or runs[-1]) if count else []
    counted = LogLine("squeue", 1, f"JobId={job_id} Restarts={now.restarts} State={now.state}") if now else None
    # Without sacct's times, signals can be paired with requeues only if every stop left one.
    stops = count + 1 if now and now.state in _ENDED_BY_SIGNAL else count
    report = JobReport(job_id, job, "accounting", notes=notes)
    for index in range(count):
        if index < len(stopped):
            run, signal = stopped[index], _signal_during(stopped[index], signals)
        else:
            run, signal = None, signals[index] if len(signals) == stops else None
        reason = (now.reason or "") if now and index == count - 1 else ""
        report.requeues.append(_requeue(index + 1, job, run, signal, counted, reason))
    report.attempts = [
        Timeline(number, run.nodes[0] if run.nodes else None, _local(run.start_time), [_cited(number, run)])
        for number, run in enumerate(runs, start=1)
    ]
    if count:
        notes.append(_MISSING.format(job=job))
    if count and not signals:
        notes.append("The job's output tells nothing; a restart overwrites it unless you give --open-mode=append.")
    return report
