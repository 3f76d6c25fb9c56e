"""The verdict on a job that has ended."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.diagnose import commands, words
from slurmkit.diagnose.ended import exit_codes
from slurmkit.diagnose.ended.causes import (
    MemoryKill,
    find_memory_kill,
    judge_cancelled,
    judge_memory,
    judge_node_failure,
    judge_not_launched,
    judge_output_path,
    judge_preempted,
    judge_step_out_of_time,
    judge_time_limit,
)
from slurmkit.diagnose.ended.ending import AT_ONCE, Ending, cite
from slurmkit.diagnose.ended.failure import add_errors_of_a_hang, add_full_disk, judge_completed, judge_failed
from slurmkit.diagnose.logs.events import END_KINDS, Event
from slurmkit.diagnose.verdict import Output, Unread, Verdict
from slurmkit.model.next_steps import Next
from slurmkit.notation.signal_names import signal_name

_LATE_WRITE_SECONDS = 300  # a killed job has KillWait to write, and clocks differ
_CITED = (*END_KINDS, "cancelled", "stopped", "step_stopped", "unkillable", "oom_kill", "over_memory", "cannot_open")
_MOST_CITED = 6
_PATH_IS_LOST = Unread("Slurm no longer has the path of its output, so that was not searched for a failure.")
_NO_OUTPUT = Unread("Its output went to /dev/null, so what its programs said of a failure is lost.")
_UNEXPLAINED_STOP = "A step's own time limit ends it with SIGTERM, and so does `kill`. Nothing here tells which it was."


def _by_state(ending: Ending, kill: MemoryKill | None) -> Verdict:
    by_slurm = {"NODE_FAIL": judge_node_failure, "BOOT_FAIL": judge_node_failure, "PREEMPTED": judge_preempted}
    by_slurm |= {"TIMEOUT": judge_time_limit, "DEADLINE": judge_time_limit}
    if ending.job.state in by_slurm:
        return by_slurm[ending.job.state](ending)
    # Where no cgroup enforces the limit, Slurm cancels the job for it.
    if kill and (ending.job.state != "CANCELLED" or (kill.used_bytes and kill.step in (None, "batch"))):
        return judge_memory(ending, kill)
    if verdict := judge_not_launched(ending):
        return verdict
    if ending.job.state == "CANCELLED":
        return judge_cancelled(ending)
    if ending.job.state == "COMPLETED":
        return judge_step_out_of_time(ending) or judge_completed(ending)
    if verdict := judge_output_path(ending) or judge_step_out_of_time(ending):
        return verdict
    # In older releases the reason for any signal is JobLaunchFailure.
    is_scripts_end = ending.job.exit_code.signal or ending.job.why.text not in ("JobLaunchFailure", "SystemFailure")
    if ending.job.state == "FAILED" and any(ending.job.exit_code) and is_scripts_end and ending.has_started:
        return judge_failed(ending)
    if ending.job.state == "COMPLETING":
        summary = f"Job {ending.name} has ended, and Slurm does not show how until it has cleaned up its nodes."
        return Verdict("unknown", summary, next_steps=[Next.ASK_AGAIN()])
    if not is_scripts_end:
        summary = f"Job {ending.name} never ran, because Slurm could not launch it on its node ({ending.job.why.text})."
        return Verdict("node_failure", summary, next_steps=[Next.SUBMIT_AND_TELL()])
    reason = f', with the reason "{ending.job.why.text}"' if ending.job.reason else ""
    return Verdict("unknown", f"Slurm shows job {ending.name} as {ending.job.state}{reason}, and no cause is in sight.")


def add_unkillable(verdict: Verdict, events: Sequence[Event]) -> None:
    if not (line := next((event for event in events if event.kind == "unkillable"), None)):
        return
    what, node = f"Step {line.details['step']}" if "step" in line.details else "Its script", line.details["nodes"]
    verdict.summary += f' {what} could not be killed, which drains node {node} with the reason "Kill task failed".'
    verdict.next_steps.append(Next.FIND_UNKILLABLE(node=node, resume=commands.resume(node)))


def _add_output(verdict: Verdict, ending: Ending) -> None:
    if ending.has_script and not ending.paths:
        verdict.evidence.append(_PATH_IS_LOST)
    elif ending.paths and not ending.output:
        verdict.evidence.append(_NO_OUTPUT)
    if not (output := ending.output) or verdict.kind == "output_path":
        return
    if output.modified is None:
        verdict.evidence.append(Unread(f"Its output, {output.path}, was not read: {output.trouble}."))
    elif ending.was_written_after(_LATE_WRITE_SECONDS):
        verdict.evidence.append(Unread(f"Its output, {output.path}, has been written to since, so it is not shown."))
    elif not output.last_lines:
        verdict.evidence.append(f"Its output, {output.path}, is empty.")
    else:
        verdict.output = Output(output.path, output.last_lines)
        if ending.was_written_after(AT_ONCE.seconds) and ending.job.state in ("COMPLETED", "FAILED"):
            verdict.evidence.append("Its output was written to after its end, so those lines may be another job's.")
        if not output.is_whole:
            verdict.evidence.append(Unread("Its output is long, so only its start and its end were read."))


def _has_unexplained_stop(ending: Ending) -> bool:
    """Whether a step died of SIGTERM, and no record says why. slurmstepd's line on that does not always arrive."""
    code = ending.job.steps_exit_code
    is_told = ending.job.steps or ending.lines("step_stopped")
    return not is_told and signal_name(code.signal or max(code.status - exit_codes.KILLED_IN_SHELL, 0)) == "SIGTERM"


def judge_ended(ending: Ending) -> Verdict:
    kill = find_memory_kill(ending)
    verdict = _by_state(ending, kill)
    if verdict.kind in ("time_limit", "cancelled"):
        add_errors_of_a_hang(verdict, ending)
    elif verdict.kind == "output_path":
        add_full_disk(verdict, ending)
    elif verdict.kind in ("completed", "exit_code") and _has_unexplained_stop(ending):
        verdict.evidence.append(_UNEXPLAINED_STOP)
    if kill and verdict.kind != "out_of_memory":
        which = f"step {kill.step}" if kill.step else "one of its steps"
        verdict.evidence.append(f"Before that, {which} had run out of memory.")
    failed = [step for step in ending.job.steps if step.is_numbered and step.state in ("FAILED", "OUT_OF_MEMORY")]
    verdict.evidence += words.first_few(
        [f"Step {ending.name}.{s.step} ({s.name}) {exit_codes.describe_end(s.state, s.exit_code)}." for s in failed],
        "step",
    )
    add_unkillable(verdict, ending.events)
    _add_output(verdict, ending)
    shown = set(verdict.output.last_lines if verdict.output else ())
    cited = dict.fromkeys(cite(line) for line in ending.lines(*_CITED) if line.record.text not in shown)
    verdict.evidence += list(cited)[-_MOST_CITED:]
    return verdict
