"""From a reason such as QOSMaxGRESPerUser to the limit that it is about."""

from __future__ import annotations

import re
from typing import NamedTuple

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
_REASON = re.compile(
    rf"(?P<holder>Assoc|QOS)?(?P<bound>Grp|Max|Min)(?:(?P<tres>(?i:{'|'.join(_RESOURCES)}))|(?P<submit>Submit)?Jobs?"
    r"|(?P<wall>Wall)(?:Duration)?)(?P<run>Run)?(?P<minutes>Minutes|Mins)?(?:Per(?P<per>Job|Node|User|Account))?"
    r"(?:Limit|NotSatisfied)?"
)
_SCOPES = {"PJ": "PerJob", "PN": "PerNode", "PU": "PerUser", "PA": "PerAccount"}


class LimitName(NamedTuple):
    field: str
    """As `scontrol show assoc_mgr` has it, such as MaxTRESPU."""
    resources: str
    is_of_qos: bool


def limit_named_by(reason: str) -> LimitName | None:
    """None if the reason does not say which."""
    if not (found := _REASON.fullmatch(reason)):
        return None
    measure = "TRES" if found["tres"] else found["wall"] or f"{found['submit'] or ''}Jobs"
    if found["minutes"]:
        measure += "RunMins" if found["run"] else "Mins"
    per = "Job" if found["bound"] == "Min" else found["per"]
    field = found["bound"] + measure + (f"P{per[0]}" if per else "")
    return LimitName(field, _RESOURCES.get((found["tres"] or "").lower(), ""), is_of_qos=found["holder"] != "Assoc")


def sacctmgr_name(field: str) -> str:
    return "MaxWall" if field == "MaxWallPJ" else re.sub(r"P[JNUA]$", lambda scope: _SCOPES[scope[0]], field)
