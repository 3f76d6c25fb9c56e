"""Submitting jobs with sbatch, and cancelling them, on this machine's own cluster."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from slurmkit.errors import SlurmCommandError
from slurmkit.escaping import quoted
from slurmkit.slurm.commands import Invocation, run

# sbatch says one of these, and tries again for two minutes.
_RETRYING = re.compile(r"sleeping and retrying|temporarily disabled, retrying")
_NO_ROOM = re.compile(
    r"MaxJobCount|Unable to create job record|Resource temporarily unavailable|nodes are busy|ports are in use"
)
# Slurm's catch-all for accounting limits. A line before it names the limit, as a pending job's reason would.
_POLICY = "job submit limit"
_POLICY_LIMIT = re.compile(r"\b(?:(?:QOS|Assoc)(?:Min|Grp|Max)\w+|Max\w+Per(?:Account|User))\b")
_UNANSWERED = re.compile(
    # The way to the controller.
    r"Unable to contact|timed out|Zero Bytes|socket error|Communication \w+ failure|Message \w+ failure"
    r"|Unexpected message|Insane message|zero length message|message length < 0|Failed to send entire|Header lengths"
    r"|Connection (refused|reset|rejected|forced)|Broken pipe|not connected|No route to host|Network is unreachable"
    # A controller that takes no requests for now.
    r"|standby mode|Rate limit exceeded|is shutting down|submissions disabled|Unable to connect to database"
    # munged, sackd or the source of slurm.conf is away.
    r"|authentication (error|credential|agent)|Munge \w+ failed|sack sockets|DNS SRV|configuration source",
    re.I,
)


def _verdict(stderr: str) -> str:
    """Cut sbatch's refusal from the warnings before it, and whatever the site's filters printed."""
    return stderr.rpartition("submission failed: ")[2]


def is_unanswered(stderr: str) -> bool:
    """Whether sbatch failed without the controller having judged the job."""
    return bool(_UNANSWERED.search(_verdict(stderr)))


def limits_named(stderr: str) -> list[str]:
    """The limits that a refusal names, each as a pending job's reason would."""
    return _POLICY_LIMIT.findall(stderr)


def lacks_room(stderr: str) -> bool:
    """Whether sbatch was refused because of other jobs, and not for what this one asks."""
    verdict = _verdict(stderr)
    if _POLICY in verdict:
        # At submission only the limits on submitted jobs count what is in use. The rest look at this job alone.
        return all("Submit" in name for name in limits_named(stderr))
    return bool(_RETRYING.search(verdict) or _NO_ROOM.search(verdict))


def submit(arguments: Sequence[str], env: Mapping[str, str]) -> str:
    """Returns the job's id."""
    # The job inherits this environment, so the user's preferences for Slurm's commands stay in it.
    variables = {**env, "SLURM_CLUSTERS": None, "SBATCH_CLUSTERS": None}
    argv = ["sbatch", "--parsable", *arguments]
    printed = Invocation(argv, variables=variables, environ={}, give_up_at=_RETRYING.pattern, own_session=True).run()
    # A site's wrapper or filter may print lines of its own.
    if not (found := re.findall(r"^(\d+)(?:;.*)?$", printed, re.M)):
        raise SlurmCommandError(f"sbatch printed no job id, but {quoted(printed)}")
    return str(found[-1])


def signal_scripts(job_ids: Sequence[str], number: int) -> None:
    """Send a signal to the batch script of each of these jobs."""
    if job_ids:
        run(["scancel", "--quiet", "--batch", f"--signal={number:d}", *job_ids])


def cancel(job_ids: Sequence[str]) -> None:
    if job_ids:
        run(["scancel", "--quiet", *job_ids])
