"""The verdict on a job that has ended."""

from __future__ import annotations

import re
from collections.abc import Sequence

from slurmkit.diagnose import words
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
from slurmkit.diagnose.ended.exit_codes import KILLED_IN_SHELL, SIGNALS, STATUSES
from slurmkit.diagnose.logs.events import END_KINDS, Event
from slurmkit.diagnose.verdict import Output, Verdict
from slurmkit.notation.signal_names import signal_name

_LATE_WRITE_SECONDS = 300  # a killed job has KillWait to write, and clocks differ
_CITED = (*END_KINDS, "cancelled", "stopped", "step_stopped", "unkillable", "oom_kill", "over_memory", "cannot_open")
_MOST_CITED = 6
_OFTEN_FATAL = ("SIGABRT", "SIGBUS", "SIGKILL", "SIGSEGV", "SIGTERM")
_NOT_EXECUTED = re.compile(r"execve\(\): .*(slurm_script: No such file|bad interpreter)")
_SRUN_FAILED = re.compile(r"srun: error: \S+: tasks? [\d,-]+: ")


def _failed(ending: Ending) -> Verdict:
    status, signal = ending.job.exit_code
    summary = f"Job {ending.name} {exit_codes.describe_exit(ending.job.exit_code)}{ending.after}"
    steps = []
    if status in STATUSES:
        summary += f": {STATUSES[status][0]}"
        steps = [STATUSES[status][1]]
    elif status > KILLED_IN_SHELL and signal_name(status - KILLED_IN_SHELL):
        signal = status - KILLED_IN_SHELL
        summary += f", which is how a shell reports a command killed by {exit_codes.describe_signal(signal)}"
    if advice := SIGNALS.get(signal_name(signal) or "", ("", ""))[1]:
        steps = [advice]
    if not steps and ending.last_lines:
        steps = ["Look for the program's own error in the end of its output, below."]
    elif not steps and ending.output and ending.output.modified:
        steps = ["It printed nothing. With `set -x` at its top, the script shows each command that it runs."]
    if any(_NOT_EXECUTED.search(line) for line in ending.last_lines):
        steps = ["The script never ran. Check that its #! line names a program that the nodes have."]
    if any("couldn't chdir to" in line for line in ending.last_lines):
        steps.insert(0, "Its working directory does not exist on the node, so it ran in /tmp. Check --chdir.")
    evidence = []
    if ending.status_may_lack_128 and (signal_name(status) or "") in _OFTEN_FATAL:
        evidence.append(
            f"Accounting drops 128 from a status, so it may have been {KILLED_IN_SHELL + status}, which is how a shell "
            f"reports a command killed by {exit_codes.describe_signal(status)}."
        )
    return Verdict("signal" if ending.job.exit_code.signal else "exit_code", f"{summary}.", evidence, steps)


def _completed(ending: Ending) -> Verdict:
    summary = f"Job {ending.name} completed{ending.after}, with exit status 0."
    codes = [ending.job.steps_exit_code, *(step.exit_code for step in ending.job.steps if step.state == "FAILED")]
    if code := next(filter(any, codes), None):
        summary += f" But one of its steps {exit_codes.describe_exit(code)}, and the script went on."
    # Slurm's record misses a step that ended just before the script did.
    elif any(_SRUN_FAILED.match(line) for line in ending.last_lines):
        summary += " But its output shows that one of its steps failed, and the script went on."
    else:
        return Verdict("completed", summary)
    return Verdict("completed", summary, next_steps=["With `set -e`, a script stops at a command that fails."])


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
        return judge_step_out_of_time(ending) or _completed(ending)
    if verdict := judge_output_path(ending) or judge_step_out_of_time(ending):
        return verdict
    # In older releases the reason for any signal is JobLaunchFailure.
    is_scripts_end = ending.job.exit_code.signal or ending.job.why.text not in ("JobLaunchFailure", "SystemFailure")
    if ending.job.state == "FAILED" and any(ending.job.exit_code) and is_scripts_end and ending.has_started:
        return _failed(ending)
    if ending.job.state == "COMPLETING":
        summary = f"Job {ending.name} has ended, and Slurm does not show how until it has cleaned up its nodes."
        return Verdict("unknown", summary, next_steps=["Ask again in a moment. If it stays so, tell the admins."])
    if not is_scripts_end:
        summary = f"Job {ending.name} never ran, because Slurm could not launch it on its node ({ending.job.why.text})."
        return Verdict("node_failure", summary, next_steps=["Submit it again, and tell the admins."])
    reason = f', with the reason "{ending.job.why.text}"' if ending.job.reason else ""
    return Verdict("unknown", f"Slurm shows job {ending.name} as {ending.job.state}{reason}, and no cause is in sight.")


def add_unkillable(verdict: Verdict, events: Sequence[Event]) -> None:
    if not (line := next((event for event in events if event.kind == "unkillable"), None)):
        return
    what, node = f"Step {line.details['step']}" if "step" in line.details else "Its script", line.details["nodes"]
    verdict.summary += f' {what} could not be killed, which drains node {node} with the reason "Kill task failed".'
    verdict.next_steps += [
        f"An admin should look on {node} for processes in state D, which wait for a file system or a device. "
        f"When they are gone: `scontrol update nodename={node} state=resume`.",
    ]


def _add_output(verdict: Verdict, ending: Ending) -> None:
    if not (output := ending.output) or verdict.kind == "output_path":
        return
    end = ending.job.end_time and ending.job.end_time.timestamp()
    if output.modified is None:
        verdict.evidence.append(f"Its output, {output.path}, was not read: {output.trouble}.")
    elif end and output.modified > end + _LATE_WRITE_SECONDS:
        verdict.evidence.append(f"Its output, {output.path}, has been written to since, so it is not shown.")
    elif not output.last_lines:
        verdict.evidence.append(f"Its output, {output.path}, is empty.")
    else:
        verdict.output = Output(output.path, output.last_lines)
        if end and output.modified > end + AT_ONCE.seconds and ending.job.state in ("COMPLETED", "FAILED"):
            verdict.evidence.append("Its output was written to after its end, so those lines may be another job's.")


def judge_ended(ending: Ending) -> Verdict:
    kill = find_memory_kill(ending)
    verdict = _by_state(ending, kill)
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
