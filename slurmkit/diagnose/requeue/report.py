"""What `slurmkit why` reports. The fields are its JSON keys."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from slurmkit.diagnose.logs.events import Event
from slurmkit.model.next_steps import NextStep


def show_time(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


@dataclass(frozen=True)
class LogLine:
    file: str
    line: int
    text: str

    @classmethod
    def of(cls, event: Event) -> LogLine:
        return cls(event.record.file, event.record.line, event.record.text)


@dataclass
class Requeue:
    cause: str
    node: str | None
    time: str | None
    attempt: int
    evidence: list[LogLine]
    summary: str = ""
    launch_lag_seconds: float | None = None
    prolog_seconds: int | None = None
    script_ran: bool | None = None
    ran_after_requeue: bool | None = None
    explanation: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    next_steps: list[NextStep] = field(default_factory=list)


@dataclass
class Timeline:
    attempt: int
    node: str | None
    started: str | None
    lines: list[LogLine]


@dataclass
class JobReport:
    job_id: int
    job: str
    source: str
    requeues: list[Requeue] = field(default_factory=list)
    attempts: list[Timeline] = field(default_factory=list)
    unrecognized: list[LogLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class RequeueGroup:
    node: str | None
    cause: str
    count: int = 0
    jobs: list[str] = field(default_factory=list)
    last: str | None = None


@dataclass
class RequeueCounts:
    groups: list[RequeueGroup]
    notes: list[str]
