"""Slurm's reasons for a pending job, by family."""

from __future__ import annotations

import re

from slurmkit.diagnose.pending.limit_names import is_limit

# Free text is as squeue shows it, and underscores in its names have become spaces.
_FAMILIES = {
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

# No record that a user can read adds to these. Each has its kind, its cause, never_starts, and what to do.
PLAIN: dict[str, tuple[str, str, bool | None, str]] = {
    "InvalidAccount": (
        "limit",
        "its account, {account}, no longer exists or no longer has its user",
        True,
        "Give it one of the accounts that `sacctmgr show assoc user={user}` lists: {set_account}.",
    ),
    "InvalidQOS": (
        "limit",
        "its QOS, {qos}, no longer exists, or its account may no longer use that QOS",
        True,
        "Give it one that `sacctmgr show assoc user={user} format=account,qos` lists: {set_qos}.",
    ),
    "QOSUsageThreshold": (
        "limit",
        "account {account} has less fair share left than the UsageThreshold of QOS {qos}",
        None,
        "`sshare -U` shows the fair share, which recovers as past usage decays. Or use another QOS: {set_qos}.",
    ),
    "MaxPoweredUpNodes": (
        "limit",
        "starting it would power up more nodes than the site's max_powered_nodes allows",
        False,
        "",
    ),
    "DeadLine": ("begin_time", "it can no longer end before its --deadline", True, "Submit it with a later one."),
    "SchedDefer": ("priority", "this site schedules jobs in rounds, and no round has reached it yet", False, ""),
    "BurstBufferResources": (
        "resources",
        "there is not enough free space in the burst buffer",
        False,
        "`scontrol show burstbuffer` shows who uses it.",
    ),
    "BurstBufferStageIn": ("resources", "its files are being copied into the burst buffer", False, ""),
    "BurstBufferOperation": (
        "resources",
        "an operation on its burst buffer failed",
        True,
        "Check its #BB or #DW lines, and ask the admins. `scontrol show burstbuffer` shows the buffers.",
    ),
    "MpiPortsBusy": ("resources", "other jobs hold the ports that it needs for MPI", False, ""),
    "NvidiaImexChannels": ("resources", "other jobs hold all NVIDIA IMEX channels", False, ""),
    "PowerNotAvail": ("resources", "starting it would exceed the cluster's power cap", False, ""),
    "PowerReserved": ("reservation", "the power that it needs is reserved", False, ""),
    "FrontEndDown": ("unavailable_nodes", "no front-end node is up to launch its script", None, "Ask the admins."),
    "BlockFreeAction": ("unavailable_nodes", "its block of nodes is being freed", False, ""),
    "BlockMaxError": ("unavailable_nodes", "its block of nodes has too many errors", None, "Ask the admins."),
    "Prolog": ("resources", "the site's prolog is still preparing its nodes", False, ""),
    "Cleaning": ("resources", "its previous run is still being cleaned off its nodes", False, ""),
    "FedJobLock": ("priority", "another cluster of the federation is deciding whether to start it", False, ""),
}


def plain_entry(reason: str) -> tuple[str, str, bool | None, str] | None:
    """A burst buffer's plugin puts its own error in place of the reason."""
    is_of_plugin = re.match(r"burst.buffer/|.*[Bb]urst buffer", reason)
    return PLAIN.get("BurstBufferOperation" if is_of_plugin else reason)


def family_of(reason: str) -> str | None:
    """None for a reason in PLAIN, for one that is about a run that has ended, and for one that we do not know."""
    if is_limit(reason):
        return "limit"
    return next((family for family, pattern in _FAMILIES.items() if re.fullmatch(pattern, reason)), None)
