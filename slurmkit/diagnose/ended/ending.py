"""All that is known of how a job ended, from the controller, accounting, the logs and the job's output."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from slurmkit.diagnose import words
from slurmkit.diagnose.ended.batch_script import BatchScript
from slurmkit.diagnose.ended.exit_codes import OUT_OF_MEMORY
from slurmkit.diagnose.ended.output import MOST_BYTES, JobOutput, Unopened, is_full, read_output, why_not_writable
from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue.clocks import SAME_MOMENT, seconds_between
from slurmkit.diagnose.verdict import Citation
from slurmkit.model.failure_messages import Message
from slurmkit.model.job import ExitCode, Job
from slurmkit.model.peaks import Sampling
from slurmkit.notation.releases import Release
from slurmkit.slurm.job_output import output_paths

AT_ONCE = timedelta(seconds=10)
WENT_ON = "The script went on and exited with 0, so Slurm shows the job as COMPLETED."
_ENOUGH_TO_KNOW_A_LINE = 60  # characters
_STATE_OF_REASON = {"TimeLimit": "TIMEOUT", "OutOfMemory": "OUT_OF_MEMORY", "NonZeroExitCode": "FAILED"}
# The first of these lines that is there gives the state.
STATE_OF_LINE = {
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


class Ceiling(NamedTuple):
    """The most that the job could have asked for where it ran, as far as that is known."""

    time: timedelta | None = None
    mib_per_node: int | None = None
    mib_of_largest_node: int | None = None  # in any partition


@dataclass
class Ending:
    """A job that has ended, with what its files and the logs add to Slurm's record of it."""

    job: Job
    has_started: bool = True
    status_may_lack_128: bool = False
    """Older releases of sacct take 128 from a status that is larger."""
    paths: Sequence[str] = ()
    """Of stderr and stdout."""
    output: JobOutput | None = None
    unopened: Unopened | None = None
    """One of its files that cannot be opened from here."""
    may_hide_unopened_output: bool = False
    """Whether the release ends a job with status 1 if it cannot open that file."""
    events: list[Event] = field(default_factory=list)
    node_lines: list[Event] = field(default_factory=list)
    """What the controller logged of the node that failed."""
    node_reasons: Mapping[str, str] = field(default_factory=dict)
    """Of those of its nodes that are now out of service."""
    is_apart: bool = False
    """Whether other tasks of its array are known to write to other files."""
    full_directory: str | None = None
    """That of its output or its work, if the file system has no room."""
    ceiling: Ceiling = field(default_factory=Ceiling)
    sampling: Sampling | None = None
    """How its site measures jobs, if that is known."""
    script: BatchScript | None = None
    """Only if it completed."""

    @property
    def name(self) -> str:
        return self.job.display_id

    @property
    def has_script(self) -> bool:
        """Whether it ran as a batch job. The path of its output may be lost."""
        return bool(self.paths) or any(step.step == "batch" for step in self.job.steps)

    @property
    def last_lines(self) -> list[str]:
        return self.output.last_lines if self.output else []

    @property
    def _numbers_in_path(self) -> list[int]:
        return [int(digits) for digits in re.findall(r"[0-9]{1,10}", self.output.path if self.output else "")]

    @property
    def has_own_output(self) -> bool:
        """Whether the name of its output tells it from other jobs, or from its array's other tasks."""
        job, numbers = self.job, self._numbers_in_path
        # An array's id is also the own id of its last task.
        if (
            job.array_job_id
            and job.array_job_id in numbers
            and not self.is_apart
            and "%j" not in (job.output_path or "")
        ):
            numbers.remove(job.array_job_id)
        return job.job_id in numbers or job.array_task_id in numbers

    def was_written_after(self, seconds: float) -> bool:
        """Whether its output was written to so long after its end."""
        end, modified = self.job.end_time, self.output and self.output.modified
        return bool(end and modified and modified > end.timestamp() + seconds)

    @property
    def shares_its_output(self) -> bool:
        may_be_reused = {self.job.job_id, self.job.leading_id}.isdisjoint(self._numbers_in_path)
        is_reused = may_be_reused and self.was_written_after(AT_ONCE.seconds)
        return is_reused or bool(self.job.array_job_id and not self.has_own_output)

    @property
    def messages(self) -> list[Message]:
        """What its programs said of failures. In a file that others write to, only the lines that name this job."""
        if not (self.output and self.output.messages):
            return []
        is_shared, steps = self.shares_its_output, self.job.steps
        ran_no_srun = any(step.step == "batch" and step.state in ("COMPLETED", "FAILED") for step in steps)
        ran_no_srun &= not any(step.is_numbered for step in steps) and not any(self.job.steps_exit_code)
        own = (one for one in self.output.messages if one.job_id or not is_shared)
        return [one for one in own if not (ran_no_srun and one.is_of_a_step)]

    def ends_with(self, messages: Sequence[Message]) -> bool:
        """Whether one of them is among the last lines of its output."""
        return any(one.line[:_ENOUGH_TO_KNOW_A_LINE] in line for one in messages for line in self.last_lines)

    @property
    def may_have_printed_late(self) -> bool:
        """Whether its programs may have printed in the last fifth of its run."""
        end, printed = self.job.end_time, self.output and self.output.printed_by
        return bool(end and printed and printed > (end - (self.job.elapsed or timedelta()) / 5).timestamp())

    @property
    def left_no_output(self) -> bool:
        """Whether it ended at once, with no output file to read."""
        return bool(self.output and self.output.modified is None and (self.job.elapsed or timedelta()) <= AT_ONCE)

    @property
    def after(self) -> str:
        """When it ended, to follow a verb."""
        if not self.has_started:
            return (
                " while it waited to run again" if self.job.restarts or self.job.earlier_runs else " before it started"
            )
        return f" after {words.span(self.job.elapsed)}" if self.job.elapsed else ""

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
            return ExitCode.of_wait_status(int(event.details["wait_status"], 0))
    return None


def logged_state(events: Sequence[Event]) -> str | None:
    """The final state that these lines of one run show, if any."""
    last = {event.kind: event for event in events}
    if state := next((state for kind, state in STATE_OF_LINE.items() if kind in last), None):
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


def stops_in_output(job: Job) -> list[Event]:
    """The lines in its output with which Slurm stopped each of its runs."""
    output = read_output(output_paths(job), job.job_id, job.user_id, all_runs=True)
    return [event for event in output.events if event.kind == "stopped"] if output else []


def _from_accounting(job: Job) -> Ending:
    # Accounting's reason is the last that the job waited for, and only this one tells of its end.
    if job.reason and (job.reason != "DependencyNeverSatisfied" or job.nodes):
        job = job.changed(reason=None)
    job = job.whole_run
    ending = Ending(job, has_started=bool(job.nodes), status_may_lack_128=True)
    if any(step.step == "batch" for step in job.steps):
        # Before 24.05 the path is not on record, so Slurm's default counts only if that file is there.
        ending.paths = output_paths(job) if job.output_path else list(filter(os.path.exists, output_paths(job)))
    return ending


def _from_controller(job: Job, recorded: Job | None) -> Ending:
    """Build the ending from the controller's record. Accounting, which may lag, adds its steps and who cancelled it."""
    job = job.changed(nodes=job.nodes or ((job.batch_host,) if job.batch_host else ()))
    if recorded:
        job = job.changed(
            state=recorded.state if job.state == "COMPLETING" and recorded.end_time else job.state,
            steps=recorded.whole_run.steps,
            cancelled_by=recorded.cancelled_by,
            steps_exit_code=max(job.steps_exit_code, recorded.steps_exit_code),
            failed_node=job.failed_node or recorded.failed_node,
        )
    return Ending(job, has_started=bool(job.nodes), paths=output_paths(job) if job.is_batch and job.nodes else ())


def ending_of(current: Job | None, recorded: Job | None) -> Ending:
    """The ending that the controller's record and accounting's tell. One of them must be given."""
    if current:
        return _from_controller(current, recorded)
    assert recorded
    return _from_accounting(recorded)


def add_output(
    ending: Ending, release: Release | None, most_bytes: int = MOST_BYTES, has_no_room: Callable[[str], bool] = is_full
) -> None:
    """Read the job's output, or find out why it cannot be opened."""
    job = ending.job
    ending.may_hide_unopened_output = bool(release and release.unopened_output_is_exit_status_1)
    ending.status_may_lack_128 &= bool(release and release.sacct_drops_128_from_status)
    ending.output = read_output(ending.paths, job.job_id, job.user_id, most_bytes)
    ending.events += ending.output.events if ending.output else ()
    directories = [*(os.path.dirname(path) for path in ending.paths if path != os.devnull), job.directory]
    ending.full_directory = next(filter(has_no_room, directories), None) if ending.paths else None
    if job.state == "COMPLETED":
        return
    ending.unopened = next(filter(None, (why_not_writable(path, job.user_id) for path in reversed(ending.paths))), None)
    if (
        ending.unopened
        and ending.unopened.path.startswith(f"{job.directory}/")
        and not os.path.exists(job.directory or "/")
    ):
        ending.unopened = ending.unopened._replace(lacks_working_directory=True)
    if not ending.unopened and job.input_path and not os.path.exists(job.input_path):
        ending.unopened = Unopened(job.input_path, "that file, its --input, does not exist")
    if job.state == "COMPLETING":  # which hides the state that it will have
        by_code = "FAILED" if any(job.exit_code) else "COMPLETING"
        ending.job = job.changed(state=_STATE_OF_REASON.get(job.why.text) or logged_state(ending.events) or by_code)
