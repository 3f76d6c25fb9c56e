"""The verdict where the daemons' logs are all that there is. It is about the last thing that they show."""

from __future__ import annotations

from slurmkit.diagnose.ended.ending import STATE_OF_LINE, Ending, cite, logged_exit_code, logged_state
from slurmkit.diagnose.ended.exit_codes import KILLED_IN_SHELL, OUTPUT_NOT_OPENED, is_a_kill
from slurmkit.diagnose.ended.judge import add_unkillable, judge_ended
from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue.attempts import nodes_of
from slurmkit.diagnose.requeue.from_logs import LoggedJob
from slurmkit.diagnose.requeue.report import Requeue, show_time
from slurmkit.diagnose.task_groups import Tasks, judge_tasks
from slurmkit.diagnose.verdict import Citation, Verdict
from slurmkit.model.job import ExitCode, Job, parse_display_id
from slurmkit.model.next_steps import Next
from slurmkit.notation.job_ids import task_ids_of

_KIND_OF_CAUSE = {
    "missing_from_node": "node_failure",
    "node_failure": "node_failure",
    "boot_failure": "node_failure",
    "prolog_failure": "node_failure",
    "launch_failure": "node_failure",
    "login_environment": "held",
    "preempted": "preempted",
    "exit_code": "exit_code",
    "not_logged": "unknown",
}


def last_run(logged: LoggedJob) -> list[Event]:
    """The lines of the job's last run. If that was requeued, those that the controller has logged since."""
    attempt = logged.last_attempt
    return attempt.afterwards if attempt.requeue else attempt.events


def _agrees(line: Event, ending: Ending) -> bool:
    """Whether Slurm's record of the job bears the line out. Users can put whole lines into a log, with a line break."""
    job, codes = (
        ending.job,
        [ending.job.exit_code, ending.job.steps_exit_code, *(s.exit_code for s in ending.job.steps)],
    )
    has_output = bool(ending.output and ending.output.modified)
    if line.kind in STATE_OF_LINE or line.kind in ("kill_request", "stopped", "unkillable"):
        was_stopped = job.state not in ("COMPLETED", "FAILED")
        return job.state == STATE_OF_LINE[line.kind] if line.kind in STATE_OF_LINE else was_stopped
    if line.kind in ("oom_kill", "over_memory", "step_stopped"):
        was_killed = job.state in ("OUT_OF_MEMORY", "CANCELLED") or any(map(is_a_kill, codes))
        if line.kind == "over_memory" and "step" not in line.details:  # the one that is not in the job's output too
            return was_killed and job.state != "COMPLETED" and not job.cancelled_by
        return job.state == "OUT_OF_MEMORY" or (was_killed and not has_output)
    if line.kind == "cannot_open":
        return job.exit_code == OUTPUT_NOT_OPENED or (job.exit_code == ExitCode(status=1) and not ending.last_lines)
    if line.kind in ("prolog_failed", "launch_failed"):
        return not has_output and job.state != "COMPLETED" and job.why.text != "NonZeroExitCode"
    code = logged_exit_code([line])
    return not code or code in (job.exit_code, ExitCode(job.exit_code.status + KILLED_IN_SHELL))


def _add_lines(ending: Ending, lines: list[Event], logged: LoggedJob) -> None:
    # slurmstepd writes some lines to both the log and the job's output.
    known = {event.record.message.partition("error: ")[2] for event in lines}
    ending.events = lines + [one for one in ending.events if one.record.message.partition("error: ")[2] not in known]
    for line in ending.lines("killed_with_node")[:1]:
        ending.node_lines = logged.nearby.node_failure(line.nodes, line)


def add_logs(ending: Ending, logged: LoggedJob) -> None:
    """Add the detail that the logs have to an ending that Slurm has on record."""
    lines = [line for line in last_run(logged) if _agrees(line, ending)]
    _add_lines(ending, lines, logged)
    if ending.status_may_lack_128 and (code := logged_exit_code(lines)):
        ending.job, ending.status_may_lack_128 = ending.job.changed(exit_code=code), False


def _after_requeue(job: str, requeue: Requeue) -> Verdict:
    summary = f"Job {job} was requeued, and these logs show no later start. {requeue.summary}"
    evidence: list[str] = [Citation.of(line.file, line.line, line.text) for line in requeue.evidence]
    return Verdict(_KIND_OF_CAUSE[requeue.cause], summary, evidence, list(requeue.next_steps))


def _add_never_runnable(verdict: Verdict, job: str, lines: list[Event], again: bool) -> None:
    details = {name: value for line in lines for name, value in line.details.items()}
    where = f"partition {details['partition']}" if "partition" in details else "its partition"
    # With several partitions, "never runnable" may be about only one. Then Slurm does not give the job up.
    if any(line.kind == "non_runnable" for line in lines):
        verdict.summary += f" It can never start{' again' if again else ''}: no nodes of {where} can meet its request."
        verdict.never_starts = True
    else:
        verdict.summary += f" It can never run in {where}, since no nodes there can meet its request."
    verdict.evidence += map(cite, lines)
    verdict.next_steps.insert(0, Next.COMPARE_WITH_NODES(job=job))


def _judge_one(logged: LoggedJob) -> tuple[str | None, Verdict]:
    """The job's last state in the logs, and the verdict."""
    report, attempt, events = logged.report, logged.last_attempt, last_run(logged)
    # After a requeue, the end of a script is that of an abandoned copy.
    deciding = [e for e in events if e.kind in ("kill_request", "killed_for_dependency")] if attempt.requeue else events
    stuck = list({e.kind: e for e in events if e.kind in ("never_runnable", "non_runnable")}.values())
    has_started = bool(attempt.start or attempt.node or attempt.first("configured", "exited", "signalled"))
    if final := logged_state(deciding):
        job = Job(report.job_id, state=final, nodes=tuple(nodes_of(attempt.start)))
        ending = Ending(job.changed(exit_code=logged_exit_code(events) or ExitCode(), **parse_display_id(report.job)))
        _add_lines(ending, events, logged)
        return final, judge_ended(ending)
    if has_started and not attempt.requeue:
        started = f" at {show_time(attempt.start.time)}" if attempt.start and attempt.start.time else ""
        verdict = Verdict("running", f"Job {report.job} started{started}, and these logs do not show its end.")
        add_unkillable(verdict, events)
        return "RUNNING", verdict
    if not attempt.requeue and not stuck:
        step = Next.ASK_THE_CONTROLLER(job=report.job)
        verdict = Verdict("unknown", f"These logs show neither a start nor an end of job {report.job}.", [], [step])
        return "PENDING" if attempt.first("submit") else None, verdict
    verdict = Verdict("resources", f"Job {report.job} has not started.")
    if attempt.requeue:
        verdict = _after_requeue(report.job, report.requeues[-1])
    if stuck:
        _add_never_runnable(verdict, report.job, stuck, again=bool(attempt.requeue))
    return "REQUEUED" if attempt.requeue else "PENDING", verdict


def judge_logged(job: str, logged: LoggedJob) -> tuple[str | None, Verdict]:
    """Return the job's last state in the logs, and the verdict. `job` is the id that was asked about."""
    tasks = []
    for one in (logged, *logged.other_tasks) if logged.other_tasks else ():
        state, verdict = _judge_one(one)
        if state:
            tasks.append(Tasks(task_ids_of(one.report.job), state, verdict, logged_exit_code(last_run(one))))
    if not any(one.ids for one in tasks):
        return _judge_one(logged)
    state, verdict = judge_tasks(job, tasks)
    verdict.evidence.append("Tasks that have no line in these logs are left out.")
    return state, verdict
