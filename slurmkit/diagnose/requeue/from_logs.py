"""Reports from the daemons' logs: on one job, or on every requeue."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.diagnose.logs import LogError, search
from slurmkit.diagnose.logs.events import REQUEUE_NEEDLE, Event, jobs_in
from slurmkit.diagnose.logs.logfile import LogFile
from slurmkit.diagnose.requeue import clocks
from slurmkit.diagnose.requeue.attempts import Attempt, build_attempts, in_order, split_reused
from slurmkit.diagnose.requeue.causes import Nearby, batch_node, judge
from slurmkit.diagnose.requeue.report import JobReport, LogLine, RequeueGroup, Timeline, show_time
from slurmkit.notation.job_ids import leading_id

Period = tuple[float, float]
ALWAYS = (-math.inf, math.inf)


@dataclass
class Logs:
    files: list[LogFile]
    notes: list[str] = field(default_factory=list)

    def search(self, find: search.Finder, *, with_nodes: bool = True, again: bool = False) -> list[Event]:
        """A file that is no log is passed over with a note, unless that leaves nothing."""
        found: list[Event] = []
        errors = []
        for log in sorted(self.files, key=_age):
            try:
                if again:
                    log.keep_for_rereading()
                found += search.search(log, find, with_nodes=with_nodes)
            except LogError as error:
                errors.append(error)
            self.notes += sorted(log.notes)
        if len(errors) == len(self.files):
            raise LogError("; ".join(map(str, errors)))
        self.notes = list(dict.fromkeys(self.notes + [f"{error}." for error in errors]))
        clocks.set_times(found)
        return found


def _age(log: LogFile) -> tuple[int, str]:
    """Return a sort key that puts logs oldest first by their marks of rotation, for lines that have no times."""
    number = re.search(r"\.(\d{1,3})(\.\w+)?$", log.name)
    return (-int(number[1]) if number else 0 if re.search(r"\d{8}", log.name) else 1), log.name


def _in(period: Period, time: float | None) -> bool:
    return time is None or period[0] <= time <= period[1]


def _timeline(number: int, attempt: Attempt) -> Timeline:
    started = show_time(attempt.start.time) if attempt.start else None
    return Timeline(number, batch_node(attempt), started, [LogLine.of(event) for event in attempt.events])


class LoggedJob(NamedTuple):
    report: JobReport
    last_attempt: Attempt
    nearby: Nearby
    other_tasks: Sequence[LoggedJob] = ()
    """For the id of a whole array. Only the controller's lines about them are read."""


def _report(raw_id: int, events: list[Event], nearby: Nearby) -> LoggedJob:
    names = [event.job.shown for event in events if event.job and event.job.raw == raw_id]
    shown = max(names, key=len, default=str(raw_id))
    skews = clocks.align(events)
    attempts = build_attempts(in_order([event for event in events if event.kind != "unknown"]))
    report = JobReport(
        job_id=raw_id,
        job=shown,
        source="logs",
        requeues=[judge(attempts, index, nearby, skews, shown) for index, one in enumerate(attempts) if one.requeue],
        attempts=[_timeline(number, attempt) for number, attempt in enumerate(attempts, start=1)],
        unrecognized=[LogLine.of(event) for event in events if event.kind == "unknown"],
    )
    return LoggedJob(report, attempts[-1] if attempts else Attempt(), nearby)


def _own_events(events: Sequence[Event], raw_id: int) -> list[Event]:
    """A line about another job that only mentions this one is kept, but says nothing of it."""
    own = []
    for event in events:
        if event.job and event.job.raw == raw_id:
            own.append(event)
        elif any(job.raw == raw_id for job in jobs_in(event.record.message)):
            own.append(replace(event, kind="unknown", on_node=False))
    return own


def _other_tasks(relatives: Sequence[Event], nearby: Nearby) -> list[LoggedJob]:
    """Return the other tasks of the last array that had the id."""
    by_id: dict[int, list[Event]] = defaultdict(list)
    for event in in_order(relatives):
        if event.kind == "submit":
            by_id.clear()
        elif event.job and event.job.raw and event.job.raw != event.job.first and "_" in event.job.shown:
            by_id[event.job.raw].append(event)
    return [_report(raw_id, events, nearby) for raw_id, events in by_id.items()]


def explain_job(logs: Logs, job: str, period: Period = ALWAYS, *, needs_controller: bool = False) -> LoggedJob | None:
    """Report what the logs show of a job.

    `job` is 12, 10_3 or 10+2. None if the logs do not have it, or with `needs_controller`, if only the nodes' do.
    """
    first = leading_id(job)
    events = logs.search(search.find_jobs([first]), again=not job.isdigit())
    relatives = [event for event in events if event.job and event.job.first == first and _in(period, event.time)]
    raw_id = first
    if not job.isdigit():
        # slurmd knows a task of an array only by its own id, which the controller's lines give.
        named = [event for event in relatives if event.job and event.job.shown == job and event.job.raw]
        if not named or not (latest := in_order(named)[-1].job) or not latest.raw:
            return None
        raw_id = latest.raw
        events = events if raw_id == first else logs.search(search.find_jobs([raw_id]))
        # A request to cancel a task is logged under the name that was typed.
        requests = [e for e in relatives if e.kind == "kill_request" and e.job and e.job.shown == job]
        events = events + [replace(request, job=latest) for request in requests]
    jobs = [one for one in split_reused(in_order(_own_events(events, raw_id))) if any(_in(period, e.time) for e in one)]
    others = sorted({e.job.shown for e in relatives if e.job and e.requeues and e.job.raw != raw_id and job.isdigit()})
    is_array = job.isdigit() and any(e.job and e.job.raw and "_" in e.job.shown for e in relatives)
    in_controllers_log = (
        others or is_array or any(e.kind != "unknown" and not e.on_node for one in jobs[-1:] for e in one)
    )
    if not in_controllers_log and (needs_controller or not jobs):
        return None
    logged = _report(raw_id, jobs[-1] if jobs else [], Nearby(events))
    report = logged.report
    report.notes += logs.notes
    if len(jobs) > 1:
        report.notes.append(
            f"{len(jobs)} jobs have had this id. This is the last; for the one before it, "
            f"give --until {show_time(jobs[-2][-1].time) or 'TIME'}."
        )
    if others:
        listed = ", ".join(others if len(others) <= 20 else [*others[:20], "..."])
        report.notes.append(f"Other parts of job {first} were requeued: {listed}. Ask about each by that name.")
    if not in_controllers_log:
        report.notes.append("No line of the controller's is here, and only it logs requeues. Add slurmctld.log.")
    return logged._replace(other_tasks=_other_tasks(relatives, logged.nearby) if job.isdigit() else ())


def all_requeues(
    logs: Logs, period: Period = ALWAYS, on_record: Callable[[Sequence[int]], Mapping[int, int]] = lambda _: {}
) -> list[RequeueGroup]:
    """Count the requeues by node and cause, with the node that has most first.

    `on_record` tells how often Slurm's records say that jobs were requeued. They overrule the logs.
    """
    requeues = logs.search(search.find_text(REQUEUE_NEEDLE), with_nodes=False, again=True)
    ids = {e.job.raw for e in requeues if e.requeues and e.job and e.job.raw and _in(period, e.time)}
    if never := ids & {job_id for job_id, count in (on_record(sorted(ids)) if ids else {}).items() if not count}:
        ids -= never
        logs.notes.append(f"Slurm's records show no requeue of {words.counted(len(never), 'job')} that the logs name.")
    events = logs.search(search.find_jobs(ids)) if ids else []
    by_job, nearby = defaultdict(list), Nearby(events)
    for event in events:
        if event.job and event.job.raw in ids and event.kind != "unknown":
            by_job[event.job.raw].append(event)
    since, until = (show_time(limit) if math.isfinite(limit) else None for limit in period)
    groups: dict[tuple[str | None, str], RequeueGroup] = {}
    on_node: Counter[str | None] = Counter()
    for raw_id, own in by_job.items():
        for report in (_report(raw_id, one, nearby).report for one in split_reused(in_order(own))):
            for requeue in report.requeues:
                if requeue.time and not (since or "") <= requeue.time <= (until or "~"):
                    continue
                group = groups.setdefault((requeue.node, requeue.cause), RequeueGroup(requeue.node, requeue.cause))
                group.count += 1
                on_node[requeue.node] += 1
                if report.job not in group.jobs[-1:]:
                    group.jobs.append(report.job)
                group.last = max(group.last or "", requeue.time or "") or None
    return sorted(groups.values(), key=lambda g: (g.node is None, -on_node[g.node], g.node or "", -g.count))
