"""The verdict on a script that exited with 0 while its background commands may still have been at work."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING

from slurmkit.diagnose.ended.ending import Ending
from slurmkit.diagnose.verdict import Verdict
from slurmkit.errors import BadValueError
from slurmkit.model.failure_messages import MONITORS
from slurmkit.model.next_steps import Next

if TYPE_CHECKING:
    from slurmkit.notation.background import Unawaited

BACKGROUND = "background"
_LONE_AMPERSAND = re.compile(r"(?<![&<>|])&(?![&>])")
_SERVER = re.compile(r"serve|\bray start|dask.(?:worker|scheduler)|tensorboard|mongod|postgres|Xvfb|cluster\.sh")
_LONGEST_COMMAND = 100


@functools.lru_cache(maxsize=1)  # an array's tasks have one script
def _unawaited(script: str) -> Unawaited | None:
    if not _LONE_AMPERSAND.search(script):
        return None
    from slurmkit.notation.background import unawaited  # the parser is slow to import
    from slurmkit.notation.shell import is_shell, read_shell

    try:
        found = unawaited(read_shell(script)) if is_shell(script) else None
    except BadValueError:
        return None
    is_helper = found and (found.command.program in MONITORS or _SERVER.search(" ".join(found.command.words)))
    return found if found and (found.is_cut_off or not is_helper) else None


def add_background(verdict: Verdict, ending: Ending, *, has_stopped_step: bool) -> None:
    """Nothing records which commands Slurm killed, unless they were steps. So the verdict is never sure of harm."""
    found = _unawaited(ending.script)
    if not found:
        if has_stopped_step and not ending.script:
            verdict.summary += " If the script ended before an srun in the background did, its work is unfinished."
            verdict.next_steps.append(Next.WAIT_FOR_BACKGROUND())
        elif not ending.script and ending.paths:
            verdict.evidence.append("Its script could not be read, so whether it left commands running is not known.")
        return
    command = " ".join(word.text for word in found.command.typed)[:_LONGEST_COMMAND]
    verdict.summary += f' Its script starts "{command}" in the background and does not wait for it.'
    if has_stopped_step and found.command.program == "srun":
        verdict.summary += " Slurm kills what still runs when a script ends, so that work is likely to be unfinished."
    else:
        verdict.summary += " Slurm kills what still runs when a script ends, so whether it finished is not certain."
    if found.is_cut_off or (has_stopped_step and found.command.program == "srun"):
        verdict.add_causes(BACKGROUND)
    verdict.next_steps.append(Next.WAIT_FOR_BACKGROUND())
