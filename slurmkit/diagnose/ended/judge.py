"""The verdict on a job that has ended."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from datetime import timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.ended import exit_codes
from slurmkit.diagnose.ended.ending import Ending
from slurmkit.diagnose.ended.exit_codes import KILLED_IN_SHELL, OUTPUT_NOT_OPENED, SIGNALS, STATUSES
from slurmkit.diagnose.ended.memory import find_memory_kill, judge_memory
from slurmkit.diagnose.logs.events import END_KINDS, Event
from slurmkit.diagnose.requeue.wording import about_failed_node
from slurmkit.diagnose.verdict import Citation, Output, Verdict
from slurmkit.notation.times import format_duration
from slurmkit.slurm.records import ExitCode

AT_ONCE = timedelta(seconds=10)
_LATE_WRITE_SECONDS = 300  # a killed job has KillWait to write, and clocks differ
_CITED = (*END_KINDS, "cancelled", "stopped", "step_stopped", "unkillable", "oom_kill", "over_memory", "cannot_open")
_MOST_CITED = 6
_SRUN_FAILED = re.compile(r"srun: error: \S+: tasks? [\d,-]+: ")


def cite(event: Event) -> str:
    return Citation.of(event.record.file, event.record.line, event.record.text)


def _after(ending: Ending) -> str:
    if not ending.has_started:
        return " before it started"
    return f" after {words.span(ending.elapsed)}" if ending.elapsed else ""


def _node_failure(ending: Ending) -> Verdict:
    if ending.reason == "PartitionDown" or ending.lines("killed_with_partition"):
        summary = f"Job {ending.name} was ended{_after(ending)} because its partition was removed."
        return Verdict("node_failure", summary, ["Slurm shows that as NODE_FAIL."], ["Submit it to another partition."])
    if ending.state == "NODE_FAIL" and not ending.has_started:
        summary = f"Job {ending.name} was ended before it started, because its partition or its nodes were removed."
        return Verdict("node_failure", summary, next_steps=["Check the request with `sinfo`, and submit it again."])
    logged = [node for line in ending.lines("killed_with_node") for node in line.nodes]
    node = ending.failed_node or next(iter(logged), None) or (ending.nodes[0] if len(ending.nodes) == 1 else None)
    never_booted = ending.state == "BOOT_FAIL"
    happened, advice = about_failed_node(node, ending.node_lines, never_booted)
    summary = (
        f"Job {ending.name} ended{_after(ending)} because {'node ' if node else 'one of its nodes'}{node or ''} failed."
    )
    if ending.node_lines or never_booted:
        summary += f" {happened}"
    steps = ["Submit it again. With --requeue, Slurm does that by itself.", advice]
    return Verdict("node_failure", summary, [*map(cite, ending.node_lines)], steps)


def _preempted(ending: Ending) -> Verdict:
    by = next((f" by job {line.details['by']}" for line in ending.events if "by" in line.details), "")
    step = "Use a partition or QOS that is not preempted, or submit it with --requeue and have it save its work."
    return Verdict("preempted", f"Job {ending.name} was preempted{by}{_after(ending)}.", next_steps=[step])


def _time_limit(ending: Ending) -> Verdict:
    logged = [line.details["why"] for line in ending.lines("timed_out") if "why" in line.details]
    if ending.state == "DEADLINE":
        summary = f"Job {ending.name} was ended{_after(ending)}, because it could not finish by its --deadline."
        return Verdict(
            "time_limit", summary, next_steps=["Submit it again with a later --deadline or a shorter --time."]
        )
    if logged or "at or exceeds" in ending.reason:
        summary = f"Job {ending.name} was ended{_after(ending)} by a limit: {logged[0] if logged else ending.reason}."
        return Verdict("time_limit", summary, next_steps=["Ask the admins or the account's coordinator for more."])
    if ending.reason.startswith("Reservation"):
        return Verdict("time_limit", f"Job {ending.name} was ended{_after(ending)}, when its reservation ended.")
    if ending.reason == "InactiveLimit" or any("inactivity" in line.record.text for line in ending.lines("timed_out")):
        summary = f"Job {ending.name} was ended because its salloc or srun had stopped answering (InactiveLimit)."
        return Verdict("time_limit", summary, next_steps=["Use sbatch, or keep the terminal alive with tmux."])
    limit = f" of {words.span(ending.time_limit)}" if ending.time_limit else ""
    more = f", such as --time={format_duration(2 * ending.time_limit)}" if ending.time_limit else " (--time)"
    step = f"Submit it again with more time{more}. --signal=B:USR1@300 warns the script, so that it can save its work."
    return Verdict("time_limit", f"Job {ending.name} reached its time limit{limit}, and Slurm killed it.", [], [step])


def _cancelled(ending: Ending) -> Verdict:
    if ending.reason == "DependencyNeverSatisfied" or ending.lines("killed_for_dependency"):
        summary = f"Slurm cancelled job {ending.name}, because a job that it depended on did not end as it required."
        return Verdict("cancelled", summary, next_steps=["Ask `slurmkit why` about that job, and submit both again."])
    logged = [int(line.details["uid"]) for line in ending.lines("kill_request") if "uid" in line.details]
    user_id = ending.cancelled_by if ending.cancelled_by is not None or not logged else logged[-1]
    if user_id is None and ending.lines("cancelled"):
        summary = f"Job {ending.name} was cancelled by its own salloc or srun, as Ctrl-C or a closed terminal does."
        return Verdict("cancelled", summary)
    if user_id is None:
        unknown = "Nothing that can be read here says who cancelled it. The controller's log does."
        return Verdict("cancelled", f"Job {ending.name} was cancelled{_after(ending)}.", [unknown])
    who, steps = words.user_name(user_id), []
    if user_id == ending.user_id:
        who += ", its own user,"
    elif user_id == 0:
        who += ", that is, by an admin or by Slurm itself,"
        steps = ["Ask the admins why."]
    return Verdict(
        "cancelled", f"Job {ending.name} was cancelled by {who}{_after(ending)}".rstrip(",") + ".", [], steps
    )


def _output_path(ending: Ending) -> Verdict | None:
    logged, problem = ending.lines("cannot_open"), ending.not_writable
    wrote_nothing = not (ending.output and ending.output.last_lines) and (ending.elapsed or timedelta()) <= AT_ONCE
    is_hidden = ending.may_hide_unopened_output and ending.exit_code == ExitCode(status=1) and problem and wrote_nothing
    if not (logged or ending.exit_code == OUTPUT_NOT_OPENED or is_hidden):
        return None
    summary = f"Job {ending.name} never ran its script, because Slurm could not open "
    steps = ["Give --output and --error paths that you can write to on the nodes, and submit it again."]
    evidence = []
    if problem:
        summary += f"{problem[0]}: {problem[1]}."
        if "directory" in problem[1] and "does not exist" in problem[1]:
            steps.insert(
                0, f"Make the directory before you submit: `mkdir -p {shlex.quote(os.path.dirname(problem[0]))}`."
            )
    elif logged:
        summary += f"its std{logged[0].details['stream']} file {logged[0].details['why'].rstrip('.')}."
    else:
        summary += f"its output file {words.listed(ending.paths, 'or')}".rstrip() + "."
        evidence.append("Check that the path exists on the node too, and that its disk and your quota have room.")
    if not logged:
        shown = "exit status 1" if is_hidden else "signal 53"
        evidence.append(f"Slurm shows a file that it could not open as {shown}.")
    return Verdict("output_path", summary, evidence, steps)


def _failed(ending: Ending) -> Verdict:
    status, signal = ending.exit_code
    summary = f"Job {ending.name} {exit_codes.describe_exit(ending.exit_code)}{_after(ending)}"
    steps = []
    if status in STATUSES:
        summary += f": {STATUSES[status][0]}"
        steps = [STATUSES[status][1]]
    elif status > KILLED_IN_SHELL and exit_codes.signal_name(status - KILLED_IN_SHELL):
        signal = status - KILLED_IN_SHELL
        summary += f", which is how a shell reports a command killed by {exit_codes.describe_signal(signal)}"
    if advice := SIGNALS.get(exit_codes.signal_name(signal) or "", ("", ""))[1]:
        steps = [advice]
    if not steps:
        where = ending.output.path if ending.output and ending.output.last_lines else "the job's output"
        steps = [f"Look for the program's own error in {where}."]
    return Verdict("signal" if ending.exit_code.signal else "exit_code", f"{summary}.", next_steps=steps)


def _completed(ending: Ending) -> Verdict:
    summary = f"Job {ending.name} completed{_after(ending)}, with exit status 0."
    codes = [ending.steps_exit_code, *(step.exit_code for step in ending.steps if step.state == "FAILED")]
    if code := next(filter(any, codes), None):
        summary += f" But one of its steps {exit_codes.describe_exit(code)}, and the script went on."
    # Slurm's record misses a step that ended just before the script did.
    elif ending.output and any(_SRUN_FAILED.match(line) for line in ending.output.last_lines):
        summary += " But its output shows that one of its steps failed, and the script went on."
    else:
        return Verdict("completed", summary)
    return Verdict("completed", summary, next_steps=["With `set -e`, a script stops at a command that fails."])


def _not_launched(ending: Ending) -> Verdict | None:
    if "Constraints" in ending.reason and not ending.has_started:
        summary = f"Job {ending.name} was refused, because no set of nodes can meet its request."
        return Verdict("resources", summary, next_steps=["`slurmkit lint` checks a script against this cluster."])
    if failed := ending.lines("prolog_failed", "launch_failed"):
        what = "the site's prolog failed" if failed[0].kind == "prolog_failed" else "its node could not launch it"
        steps = ["Submit it again, and tell the admins."]
        return Verdict("node_failure", f"Job {ending.name} never ran, because {what}.", [*map(cite, failed)], steps)
    return None


def _by_state(ending: Ending) -> Verdict:
    by_slurm = {"NODE_FAIL": _node_failure, "BOOT_FAIL": _node_failure, "PREEMPTED": _preempted}
    by_slurm |= {"TIMEOUT": _time_limit, "DEADLINE": _time_limit}
    if ending.state in by_slurm:
        return by_slurm[ending.state](ending)
    kill = find_memory_kill(ending)
    # Where no cgroup enforces the limit, Slurm cancels the job for it.
    if kill and (ending.state != "CANCELLED" or (kill.used_bytes and kill.step in (None, "batch"))):
        return judge_memory(ending, kill)
    if verdict := _not_launched(ending):
        return verdict
    if ending.state == "CANCELLED":
        return _cancelled(ending)
    if ending.state == "COMPLETED":
        return _completed(ending)
    if verdict := _output_path(ending):
        return verdict
    # Before 23.02 the reason for any signal is JobLaunchFailure.
    is_scripts_end = ending.exit_code.signal or ending.reason not in ("JobLaunchFailure", "SystemFailure")
    if ending.state == "FAILED" and any(ending.exit_code) and is_scripts_end and ending.has_started:
        return _failed(ending)
    if ending.state == "COMPLETING":
        summary = f"Job {ending.name} has ended, and Slurm does not show how until it has cleaned up its nodes."
        return Verdict("unknown", summary, next_steps=["Ask again in a moment. If it stays so, tell the admins."])
    if not is_scripts_end:
        summary = f"Job {ending.name} never ran, because Slurm could not launch it on its node ({ending.reason})."
        return Verdict("node_failure", summary, next_steps=["Submit it again, and tell the admins."])
    reason = f', with the reason "{ending.reason}"' if ending.reason not in ("", "None") else ""
    return Verdict("unknown", f"Slurm shows job {ending.name} as {ending.state}{reason}, and no cause is in sight.")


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
    if output.modified is None:
        verdict.evidence.append(f"Its output, {output.path}, was not read: {output.trouble}.")
    elif ending.end and output.modified > ending.end + _LATE_WRITE_SECONDS:
        verdict.evidence.append(f"Its output, {output.path}, has been written to since, so it is not shown.")
    elif not output.last_lines:
        verdict.evidence.append(f"Its output, {output.path}, is empty.")
    else:
        verdict.output = Output(output.path, output.last_lines)


def judge_ended(ending: Ending) -> Verdict:
    verdict = _by_state(ending)
    if verdict.kind != "out_of_memory" and (kill := find_memory_kill(ending)):
        verdict.evidence.append(f"Before that, step {kill.step or 'one'} had run out of memory.")
    failed = [step for step in ending.steps if step.step.isdigit() and step.state in ("FAILED", "OUT_OF_MEMORY")]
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
