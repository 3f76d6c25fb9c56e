"""Slurm's reasons for a pending job: what each is about, and whether waiting cures it."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

# Free text is as squeue shows it, and underscores in its names have become spaces.
_BURST_BUFFER = r"BurstBufferOperation|burst.buffer/.*|.*[Bb]urst buffer.*"  # its plugin gives its own error
_FAMILIES = {
    "limit": r"AccountingPolicy|(Association|QOS)(Job|Resource|Time)Limit",
    "burst_buffer": _BURST_BUFFER,
    "dependency": r"Dependency(NeverSatisfied)?",
    "held": r"JobHeld(User|Admin)|JobHoldMaxRequeue|.*requeued held|job requeued in (held|special exit) state",
    "begin_time": r"BeginTime",
    "priority": r"Priority",
    "licenses": r"Licenses",
    "array_limit": r"JobArrayTaskLimit",
    "reservation": r"Reservation(Deleted|Invalid| .* (was deleted|is invalid))?",
    "partition": r"Partition\w+|MaxMemPerLimit|(Account|QOS)NotAllowed|.* use this partition .*",
    "unavailable_nodes": r"ReqNodeNotAvail.*|NodeDown|Nodes required for job are DOWN.*",
    "resources": r"Resources|(Bad)?Constraints|.*topology.*|Required nodes lack available resources",
}
# Limits for a user, an account or a group are in neither list: the reason is the same when other jobs fill them.
_OF_THE_JOB = (
    rf"DependencyNeverSatisfied|JobHoldMaxRequeue|launch failed requeued held|DeadLine|{_BURST_BUFFER}"
    r"|Reservation(Deleted|Invalid| .+ (was deleted|is invalid))"
)
# A job may name several partitions, and from 24.11 several QOS. Its reason is then that of the last one tried.
_OF_ONE_CHOICE = (
    r"Partition(Time|Node)Limit|PartitionConfig|MaxMemPerLimit|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|.* use this partition .*|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+"
)
# As patterns for the names of TRES.
_RESOURCES = {
    "cpu": "cpu",
    "mem": "mem",
    "memory": "mem",
    "node": "node",
    "energy": "energy",
    "billing": "billing",
    "gres": "gres/.*",
    "license": "license/.*",
    "bb": "bb/.*",
    "unknown": "(?!(cpu|mem|node|energy|billing)$|(gres|license|bb)/).+",
}
_OF_A_LIMIT = (
    rf"(?P<holder>Assoc|QOS)?(?P<bound>Grp|Max|Min)(?:(?P<tres>(?i:{'|'.join(_RESOURCES)}))|(?P<submit>Submit)?Jobs?"
    r"|(?P<wall>Wall)(?:Duration)?)(?P<run>Run)?(?P<minutes>Minutes|Mins)?(?:Per(?P<per>Job|Node|User|Account))?"
    r"(?:Limit|NotSatisfied)?"
)
_SCOPES = {"PJ": "PerJob", "PN": "PerNode", "PU": "PerUser", "PA": "PerAccount"}


class LimitName(NamedTuple):
    field: str  # as `scontrol show assoc_mgr` has it, such as MaxTRESPU
    resources: str  # a pattern for the names of TRES
    is_of_qos: bool


def limit_named_by(reason: str) -> LimitName | None:
    """The limit that a reason such as QOSMaxGRESPerUser is about. None if it does not say which."""
    if not (found := re.fullmatch(_OF_A_LIMIT, reason)):
        return None
    measure = "TRES" if found["tres"] else found["wall"] or f"{found['submit'] or ''}Jobs"
    if found["minutes"]:
        measure += "RunMins" if found["run"] else "Mins"
    per = "Job" if found["bound"] == "Min" else found["per"]
    field = found["bound"] + measure + (f"P{per[0]}" if per else "")
    return LimitName(field, _RESOURCES.get((found["tres"] or "").lower(), ""), is_of_qos=found["holder"] != "Assoc")


def sacctmgr_name(field: str) -> str:
    return "MaxWall" if field == "MaxWallPJ" else re.sub(r"P[JNUA]$", lambda scope: _SCOPES[scope[0]], field)


class Reason(NamedTuple):
    text: str  # as squeue shows it
    family: str | None  # None for one that stands alone, is about a run that has ended, or is not known
    limit: LimitName | None
    is_lasting: bool  # waiting will not cure it, in the partition and QOS that it is about
    is_of_one_choice: bool  # it is lasting, but the job may have another partition or QOS to start in


@functools.lru_cache(maxsize=1024)
def parse_reason(shown: str | None) -> Reason:
    """Read a reason as squeue shows it, or as scontrol does, with underscores for its spaces."""
    words, before_nodes, nodes = (shown or "None").partition("UnavailableNodes:")
    text = words.replace("_", " ") + before_nodes + nodes
    limit = limit_named_by(text)
    families = (family for family, pattern in _FAMILIES.items() if re.fullmatch(pattern, text))
    is_of_one_choice = bool(re.fullmatch(_OF_ONE_CHOICE, text))
    is_lasting = is_of_one_choice or bool(re.fullmatch(_OF_THE_JOB, text))
    return Reason(text, "limit" if limit else next(families, None), limit, is_lasting, is_of_one_choice)
