"""The verdict on a script that came to its own end: by its status, its steps, and what its programs printed."""

from __future__ import annotations

import re
from collections.abc import Sequence

from slurmkit.diagnose.ended import exit_codes
from slurmkit.diagnose.ended.background import add_background
from slurmkit.diagnose.ended.ending import WENT_ON, Ending
from slurmkit.diagnose.ended.exit_codes import KILLED_IN_SHELL, STATUSES
from slurmkit.diagnose.ended.output import LONGEST_LINE
from slurmkit.diagnose.ended.reasons import OWN_ERROR, is_general, own_error, with_reason
from slurmkit.diagnose.ended.remedies import step_for
from slurmkit.diagnose.verdict import WITH_STATUS_0, Citation, Verdict
from slurmkit.model.failure_messages import Message
from slurmkit.model.failures import COMMAND_FAILED, DISK_FULL, FAILURES
from slurmkit.model.job import Job
from slurmkit.model.next_steps import Next
from slurmkit.notation.signal_names import signal_name

_OFTEN_FATAL = ("SIGABRT", "SIGBUS", "SIGKILL", "SIGSEGV", "SIGTERM")
_OF_A_CANCEL = ("SIGINT", "SIGKILL", "SIGTERM")
_MOST_TOLD = 2
# Scripts often copy by a pattern that may match nothing.
_FAILED_COPY = re.compile(
    r"(?:cp|mv): (?:cannot|failed to|target) (?!stat .*\*)|rsync error: |tar: (?:Exiting|Error is)"
)
_UNSURE = "Whether that did harm is not certain, since the script may have expected or mended it."


def add_messages(verdict: Verdict, ending: Ending, messages: Sequence[Message]) -> None:
    """Tell the first and the last that matter, since one is often the cause of the other. The rest is evidence."""
    telling = [with_reason(one) for one in [one for one in messages if one.is_fatal] or messages]
    told = telling
    if len(told) > _MOST_TOLD:  # a runtime's words for a crash say less than those for its cause
        told = [one for one in told if one.failure is not FAILURES["crash"]] or told
        told = [told[0], told[-1]]
    for message, lead in zip(told, ("Its output shows that", "It also shows that")):
        shows = message.failure.shows.format(signal=exit_codes.describe_signal(message.signal))
        verdict.summary += f' {lead} {shows}: "{message.whole[:LONGEST_LINE]}".'
        step = step_for(message, ending)
        verdict.next_steps += [step] if step and step not in verdict.next_steps else []
    verdict.add_causes(*(one.failure.cause for one in telling))
    verdict.evidence += [Citation.of(one.path, one.line_number, one.line[:LONGEST_LINE]) for one in messages]


def add_full_disk(verdict: Verdict, ending: Ending) -> None:
    if not ending.full_directory:
        return
    verdict.summary += f" The file system of {ending.full_directory} is full now"
    verdict.summary += "." if ending.last_lines else ", so what it wrote there may be lost."
    verdict.add_causes(DISK_FULL)
    verdict.next_steps = list(dict.fromkeys([*verdict.next_steps, Next.FREE_SPACE()]))


def add_errors_of_a_hang(verdict: Verdict, ending: Ending) -> None:
    """A job often hangs once a part of it has failed. If it is idle, even an error that it survived may be why."""
    add_messages(verdict, ending, fatal := [one for one in ending.messages if one.is_fatal])
    if "idle" in verdict.causes:
        _add_own_error(verdict, ending, fatal)


def _add_own_error(verdict: Verdict, ending: Ending, messages: Sequence[Message]) -> None:
    """Where no message gives a reason, quote the program's own error."""
    if not ending.output or ending.shares_its_output or not all(is_general(with_reason(one)) for one in messages):
        return
    errors = [error for path, end in ending.output.ends if (error := own_error(end, path))]
    error = next((one for one in errors if one.failure is not OWN_ERROR), None)
    if not error and all(one.is_vague for one in messages):
        error = next((one for one in errors if all(one.line != other.line for other in messages)), None)
    if not error or any(error.line == one.line for one in messages):
        return
    line, step = error.line[:LONGEST_LINE], step_for(error, ending)
    verdict.evidence.append(Citation.of(error.path, 0, line))
    if any(one.is_raised and one.is_fatal and not one.is_of_a_launcher for one in messages):
        verdict.summary += f' Another line, which may be harmless, suggests that {error.failure.shows}: "{line}".'
        return
    if error.failure is OWN_ERROR:
        verdict.summary += f' Its last line that reads like an error may have the cause: "{line}".'
    else:
        verdict.summary += f' A line near the end of its output suggests that {error.failure.shows}: "{line}".'
        verdict.add_causes(error.failure.cause)
    verdict.next_steps = [one for one in verdict.next_steps if one != Next.MEND_ERROR()]
    verdict.next_steps += [Next.MEND_IF_CAUSE() if error.failure is OWN_ERROR or not step else step]


def _doubt_about(messages: Sequence[Message], ending: Ending) -> str | None:
    """Say why the failures that its output shows may not be what ended it."""
    if not messages or ending.job.steps_exit_code == ending.job.exit_code:
        return None
    if not ending.ends_with(messages):
        return "That is not among its last lines, so it is not certain that this is what ended it."
    fatal = [one for one in messages if one.is_fatal] or messages
    is_last = any(fatal[-1].line[:LONGEST_LINE] in line for line in ending.last_lines[-1:])
    if not is_last and fatal[-1].status not in (None, ending.job.exit_code.status):
        return "That would give another exit status, so it is not certain that this is what ended it."
    if fatal[1:] and fatal[-1].is_raised:
        return "It may have gone on from the first, so it is not certain that the first led to the last."
    return None


def _may_be_a_cut_wait(ending: Ending, signal: int) -> bool:
    """Whether the script exited with the status of a warning signal that no command is seen to have died of."""
    job = ending.job
    seen = {job.exit_code.signal, job.steps_exit_code.signal, *(one.signal for one in ending.messages)}
    return signal_name(signal) in ("SIGUSR1", "SIGUSR2") and signal not in seen and job.steps_exit_code != job.exit_code


def judge_failed(ending: Ending) -> Verdict:
    status, signal = ending.job.exit_code
    summary = f"Job {ending.name} {exit_codes.describe_exit(ending.job.exit_code)}{ending.after}"
    messages, step = ending.messages, None
    if messages and messages[-1].is_raised and ending.ends_with(messages[-1:]):  # whatever was logged just before it
        messages[-1] = messages[-1]._replace(is_fatal=True)
    if status > KILLED_IN_SHELL and signal_name(status - KILLED_IN_SHELL):
        signal = status - KILLED_IN_SHELL
        summary += f", which is how a shell reports a command killed by {exit_codes.describe_signal(signal)}"
    # The loader ends with these statuses too, when a library is missing.
    elif status in STATUSES and not any(one.is_fatal and one.failure.cause != COMMAND_FAILED for one in messages):
        summary, step = f"{summary}: {STATUSES[status][0]}", STATUSES[status][1]()
    verdict = Verdict("signal" if ending.job.exit_code.signal else "exit_code", f"{summary}.")
    add_messages(verdict, ending, messages)
    # The command that failed may have been the script's last.
    verdict.causes = [cause for cause in verdict.causes if cause != COMMAND_FAILED]
    if doubt := _doubt_about(messages, ending):
        verdict.summary += f" {doubt}"
        verdict.next_steps.insert(0, Next.READ_OUTPUT())
    _add_own_error(verdict, ending, messages)
    add_full_disk(verdict, ending)
    if _may_be_a_cut_wait(ending, signal):
        verdict.summary += " Nothing shows such a command, and a `wait` that a trap cuts short gives that status too."
        verdict.next_steps.append(Next.TRAP_SIGNAL(signal=str(signal_name(signal)).removeprefix("SIG")))
    step = exit_codes.step_for_signal(signal, killed_the_script=bool(ending.job.exit_code.signal)) or step
    if step == Next.MAKE_EXECUTABLE():  # the status tells that it was no redirection
        verdict.next_steps = [one for one in verdict.next_steps if one != Next.CHECK_PERMISSION()]
    if step and step not in verdict.next_steps:
        verdict.next_steps.append(step)
    if not verdict.next_steps and ending.last_lines:
        verdict.next_steps = [Next.READ_OUTPUT()]
    elif not verdict.next_steps and ending.output and ending.output.modified:
        verdict.next_steps = [Next.TRACE()]
        verdict.evidence.append("A quota that is used up leaves an output empty too.")
    if ending.status_may_lack_128 and (signal_name(status) or "") in _OFTEN_FATAL:
        verdict.evidence.append(
            f"Accounting drops 128 from a status, so it may have been {KILLED_IN_SHELL + status}, which is how a shell "
            f"reports a command killed by {exit_codes.describe_signal(status)}."
        )
    return verdict


def _last_step_failed(job: Job) -> bool:
    """Whether accounting shows that no later srun can have made up for the one that failed."""
    steps = [step for step in job.steps if step.is_numbered]
    return bool(steps) and any(steps[-1].exit_code)


def _has_stopped_step(ending: Ending) -> bool:
    """Whether a step was killed, and by no user. The controller's exit code lacks one that outlived the script."""
    steps = (step for step in ending.job.steps if step.is_numbered and step.state == "CANCELLED")
    return any(step.cancelled_by is None for step in steps) or bool(ending.lines("step_stopped"))


def _failure_of_some_task(ending: Ending) -> str | None:
    """Find a line of a failure that names no job, in a file that an array's tasks share."""
    if not (ending.output and ending.output.messages and ending.job.array_job_id) or ending.has_own_output:
        return None
    return next((one.line[:LONGEST_LINE] for one in ending.output.messages if one.is_fatal and not one.job_id), None)


def judge_completed(ending: Ending) -> Verdict:
    job, messages = ending.job, [one for one in ending.messages if one.is_fatal]
    code = next(filter(any, [*(step.exit_code for step in job.steps if step.state == "FAILED")]), job.steps_exit_code)
    verdict = Verdict("completed", f"Job {ending.name} completed{ending.after}, {WITH_STATUS_0}")
    was_stopped = signal_name(code.signal or max(code.status - KILLED_IN_SHELL, 0)) in _OF_A_CANCEL
    if not messages and was_stopped and not any(s.state == "FAILED" for s in job.steps):
        verdict.summary += f" One of its steps {exit_codes.describe_exit(code)}."
        verdict.summary += " Unless the script stopped that step on purpose, its work is unfinished."
    elif messages or any(code):
        what = f"one of its steps {exit_codes.describe_exit(code)}" if any(code) and not code.signal else ""
        is_sure = any(code) and _last_step_failed(job)
        command = "a command failed" if is_sure else "a command may have failed"
        what = what or (command if messages else f"one of its steps {exit_codes.describe_exit(code)}")
        verdict.summary = f"In job {ending.name}, {what}."
        verdict.add_causes(COMMAND_FAILED)
        add_messages(verdict, ending, messages)
        if is_sure:
            _add_own_error(verdict, ending, messages)
        verdict.summary += f" {WENT_ON}"
        if (step := exit_codes.step_for_signal(code.signal)) and step not in verdict.next_steps:
            verdict.next_steps.append(step)
        verdict.next_steps.append(Next.STOP_AT_FAILURE())
        if not is_sure:
            verdict.summary += f" {_UNSURE}"
            verdict.next_steps.insert(0, Next.CHECK_RESULTS())
        if not ending.has_own_output and any(one.job_id is None for one in messages):
            verdict.summary += " If other jobs add to that file too, the line may be one of theirs."
    if not messages and (raised := [one for one in ending.messages if one.is_raised]):
        line = raised[-1].line[:LONGEST_LINE]
        verdict.summary += f' Its output has a traceback, which the program may have survived: "{line}".'
    if not messages and (shared := _failure_of_some_task(ending)):
        verdict.summary += f' The output that its array shares shows a failure, which may be this task\'s: "{shared}".'
    if not messages and not ending.shares_its_output and (copies := [*filter(_FAILED_COPY.match, ending.last_lines)]):
        verdict.summary += f' Its last lines show a copy that failed, which may not matter: "{copies[-1]}".'
        verdict.next_steps.append(Next.CHECK_RESULTS())
    add_background(verdict, ending, has_stopped_step=was_stopped or _has_stopped_step(ending))
    if not ending.last_lines or (ending.output and ending.output.is_cut_short):
        add_full_disk(verdict, ending)
    return verdict
