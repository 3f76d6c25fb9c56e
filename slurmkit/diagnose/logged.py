"""The verdict where the daemons' logs are all that there is. It is about the last thing that they show."""

from __future__ import annotations

from slurmkit.diagnose.ended.ending import Ending, cite, logged_exit_code, logged_state
from slurmkit.diagnose.ended.judge import add_unkillable, judge_ended
from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue.attempts import nodes_of
from slurmkit.diagnose.requeue.from_logs import LoggedJob
from slurmkit.diagnose.requeue.report import Requeue, show_time
from slurmkit.diagnose.task_groups import Tasks, judge_tasks
from slurmkit.diagnose.verdict import Citation, Verdict
from slurmkit.model.job import ExitCode, Job, parse_display_id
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


def add_logs(ending: Ending, logged: LoggedJob) -> None:
    ending.events += last_run(logged)
    if ending.status_may_lack_128 and (code := logged_exit_code(ending.events)):
        ending.job, ending.status_may_lack_128 = ending.job.changed(exit_code=code), False
    for line in ending.lines("killed_with_node")[:1]:
        ending.node_lines = logged.nearby.node_failure(line.nodes, line)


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
    verdict.next_steps.insert(
        0, f"Compare `scontrol show job {job}` with `sinfo -N -l`, and submit it with a request or partition that fits."
    )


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
        add_logs(ending, logged)
        return final, judge_ended(ending)
    if has_started and not attempt.requeue:
        started = f" at {show_time(attempt.start.time)}" if attempt.start and attempt.start.time else ""
        verdict = Verdict("running", f"Job {report.job} started{started}, and these logs do not show its end.")
        add_unkillable(verdict, events)
        return "RUNNING", verdict
    if not attempt.requeue and not stuck:
        step = f"On the cluster, `slurmkit why {report.job}` without --log asks the controller."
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
