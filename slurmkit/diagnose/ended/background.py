"""The verdict on a script that exited with 0 while its background commands may still have been at work."""

from __future__ import annotations

from slurmkit.diagnose.ended.ending import Ending
from slurmkit.diagnose.verdict import Unread, Verdict
from slurmkit.model.next_steps import Next

BACKGROUND = "background"
BASIS_OF_COMPLETED = (
    '"Completed" rests on the exit status, the output and the shell code that could be read. Slurm kills without a '
    "trace what still runs at the end, such as what a program or a setup file started, or what a `wait` or `kill` "
    "missed. A trapped signal cuts a `wait` short."
)
_NO_SCRIPT = Unread("Its script could not be read, so whether it left commands running is not known.")


def add_background(verdict: Verdict, ending: Ending, *, has_stopped_step: bool) -> None:
    """Nothing records which commands Slurm killed, unless they were steps. So the verdict is never sure of harm."""
    found = ending.script.background if ending.script and ending.script.text else None
    if found and found.unawaited:
        was_killed = has_stopped_step and found.is_a_step
        outcome = "that work is likely to be unfinished" if was_killed else "whether it finished is not certain"
        verdict.summary += f" {found.unawaited} Slurm kills what still runs when a script ends, so {outcome}."
        if found.is_cut_off or was_killed:
            verdict.add_causes(BACKGROUND)
        verdict.next_steps.append(Next.WAIT_FOR_BACKGROUND())
        return
    if ending.has_script:
        verdict.evidence.append(BASIS_OF_COMPLETED)
    if found and found.unread:
        verdict.summary += f" {found.unread}"
    if has_stopped_step and (not found or found.unread):
        verdict.summary += " If the script ended before an srun in the background did, its work is unfinished."
        verdict.next_steps.append(Next.WAIT_FOR_BACKGROUND())
    elif not found and ending.has_script:
        verdict.evidence.append(_NO_SCRIPT)
