"""A job that ended before its script could run."""

from __future__ import annotations

import os
import shlex
from datetime import timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.ended.ending import AT_ONCE, Ending, cite
from slurmkit.diagnose.ended.exit_codes import OUTPUT_NOT_OPENED
from slurmkit.diagnose.verdict import Verdict
from slurmkit.slurm.records import ExitCode


def judge_output_path(ending: Ending) -> Verdict | None:
    logged, problem = ending.lines("cannot_open"), ending.not_writable
    wrote_nothing = not ending.last_lines and (ending.elapsed or timedelta()) <= AT_ONCE
    is_hidden = ending.may_hide_unopened_output and ending.exit_code == ExitCode(status=1) and problem and wrote_nothing
    if not (logged or ending.exit_code == OUTPUT_NOT_OPENED or is_hidden):
        return None
    never_ran = "seems never to have run" if is_hidden and not logged else "never ran"
    summary = f"Job {ending.name} {never_ran} its script, because Slurm could not open "
    steps = ["Give --output and --error paths that you can write to on the nodes, and submit it again."]
    evidence = []
    if problem:
        summary += f"{problem[0]}: {problem[1]}."
        if problem[0] == ending.input_path:
            steps = ["Give --input a file that the nodes can read, and submit it again."]
        elif "directory" in problem[1] and "does not exist" in problem[1]:
            steps.insert(
                0, f"Make the directory before you submit: `mkdir -p {shlex.quote(os.path.dirname(problem[0]))}`."
            )
    elif logged:
        summary += f"its std{logged[0].details['stream']} file {logged[0].details['why'].rstrip('.')}."
    else:
        summary += f"its output file {words.listed(ending.paths, 'or')}".rstrip() + "."
        evidence.append("Check that the path exists on the node too, and that its disk and your quota have room.")
        evidence.append("An --input file that cannot be read ends a job in the same way.")
    if not logged:
        shown = "exit status 1" if is_hidden else "signal 53"
        evidence.append(f"Slurm shows a file that it could not open as {shown}.")
    if is_hidden and not logged:
        evidence.append("If the path has changed since, as when its directory was moved, the script itself failed.")
    return Verdict("output_path", summary, evidence, steps)


def judge_not_launched(ending: Ending) -> Verdict | None:
    if "Constraints" in ending.reason and not ending.has_started:
        summary = f"Job {ending.name} was refused, because no set of nodes can meet its request."
        return Verdict("resources", summary, next_steps=["`slurmkit lint` checks a script against this cluster."])
    failed = ending.lines("prolog_failed", "launch_failed")
    # Older releases put this line in place of the script, and newer ones cancel the job and drain the node.
    is_replaced = len(ending.last_lines) == 1 and ending.last_lines[0].startswith("Error running slurm prolog")
    is_drained = ending.left_no_output and any(reason.startswith("Prolog") for reason in ending.node_reasons.values())
    if failed or is_replaced or (is_drained and ending.cancelled_by != ending.user_id):
        is_launch = failed and failed[0].kind == "launch_failed"
        what = "its node could not launch it" if is_launch else "the site's prolog failed"
        steps = ["Submit it again, and tell the admins."]
        return Verdict("node_failure", f"Job {ending.name} never ran, because {what}.", [*map(cite, failed)], steps)
    return None
