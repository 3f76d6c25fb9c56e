"""All that is known of how a job ended, from the controller, accounting, the logs and the job's output."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING

from slurmkit.diagnose import words
from slurmkit.diagnose.ended.exit_codes import OUT_OF_MEMORY
from slurmkit.diagnose.ended.output import JobOutput
from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue.clocks import SAME_MOMENT, seconds_between
from slurmkit.diagnose.verdict import Citation
from slurmkit.slurm.records import ExitCode, exit_code_of

if TYPE_CHECKING:
    from slurmkit.slurm.sacct import StepRecord

AT_ONCE = timedelta(seconds=10)
WENT_ON = "The script went on and exited with 0, so Slurm shows the job as COMPLETED."
# The first of these lines that is there gives the state.
_STATE_OF_LINE = {
    "timed_out": "TIMEOUT",
    "missed_deadline": "DEADLINE",
    "killed_with_node": "NODE_FAIL",
    "killed_with_partition": "NODE_FAIL",
    "killed_by_preemption": "PREEMPTED",
    "oom_failure": "OUT_OF_MEMORY",
    "killed_for_dependency": "CANCELLED",
    "cancelled": "CANCELLED",
}
# From slurmstepd's "CANCELLED AT ... DUE TO ...".
_STATE_OF_SIGNAL = {
    "TIME LIMIT": "TIMEOUT",
    "PREEMPTION": "PREEMPTED",
    "NODE FAILURE": "NODE_FAIL",
    "JOB REQUEUE": "REQUEUED",
}


@dataclass
class Ending:
    name: str
    job_id: int
    state: str
    exit_code: ExitCode = field(default_factory=ExitCode)
    steps_exit_code: ExitCode = field(default_factory=ExitCode)
    """The worst of its sruns'."""
    status_may_lack_128: bool = False
    """Older releases of sacct take 128 from a status that is larger."""
    reason: str = ""
    user: str = ""
    user_id: int | None = None
    cancelled_by: int | None = None
    has_started: bool = True
    elapsed: timedelta | None = None
    end: float | None = None
    time_limit: timedelta | None = None
    nodes: Sequence[str] = ()
    failed_node: str = ""
    mib_per_node: int | None = None
    mib_per_cpu: int | None = None
    """Only if that is how the job asked."""
    steps: Sequence[StepRecord] = ()
    paths: Sequence[str] = ()
    """Of stderr and stdout."""
    input_path: str = os.devnull
    output: JobOutput | None = None
    not_writable: tuple[str, str] | None = None
    """One of its files that cannot be opened from here, and why."""
    may_hide_unopened_output: bool = False
    """Whether the release ends a job with status 1 if it cannot open that file."""
    events: list[Event] = field(default_factory=list)
    node_lines: list[Event] = field(default_factory=list)
    """What the controller logged of the node that failed."""
    node_reasons: Mapping[str, str] = field(default_factory=dict)
    """Of those of its nodes that are now out of service."""

    @property
    def last_lines(self) -> list[str]:
        return self.output.last_lines if self.output else []

    @property
    def left_no_output(self) -> bool:
        """Whether it ended at once, with no output file to read."""
        return bool(self.output and self.output.modified is None and (self.elapsed or timedelta()) <= AT_ONCE)

    @property
    def after(self) -> str:
        """When it ended, to follow a verb."""
        if not self.has_started:
            return " before it started"
        return f" after {words.span(self.elapsed)}" if self.elapsed else ""

    def lines(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]


def cite(event: Event) -> str:
    return Citation.of(event.record.file, event.record.line, event.record.text)


def logged_exit_code(events: Sequence[Event]) -> ExitCode | None:
    for event in reversed(events):
        if event.kind == "exited":
            return ExitCode(status=int(event.details["status"]))
        if event.kind == "signalled" and "signal" in event.details:
            return ExitCode(signal=int(event.details["signal"]))
        if event.kind == "oom_failure":
            return OUT_OF_MEMORY
        if event.kind == "ended" and "wait_status" in event.details:
            return exit_code_of(int(event.details["wait_status"], 0))
    return None


def logged_state(events: Sequence[Event]) -> str | None:
    """The final state that these lines of one run show, if any."""
    last = {event.kind: event for event in events}
    if state := next((state for kind, state in _STATE_OF_LINE.items() if kind in last), None):
        return state
    stopped = last.get("stopped")
    # A job with no script ends with its extern step. Without that, one step alone may have been cancelled.
    if not stopped and "launch" not in last and "extern_ended" in last:
        gap = seconds_between(last.get("step_stopped"), last["extern_ended"])
        stopped = (
            last["step_stopped"] if gap is not None and (abs(gap) <= SAME_MOMENT or "unkillable" in last) else None
        )
    if stopped and (state := _STATE_OF_SIGNAL.get(stopped.details.get("reason", ""))):
        return state
    code = logged_exit_code(events)
    # The controller logs a script's end only if the job was still running, so then nobody had cancelled it.
    if code and ({"exited", "signalled"} & last.keys() or not (stopped or "kill_request" in last)):
        return "FAILED" if any(code) else "COMPLETED"
    return "CANCELLED" if stopped or "kill_request" in last else None
