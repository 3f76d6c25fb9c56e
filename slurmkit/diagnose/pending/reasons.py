"""The reasons for a pending job that say all there is to say."""

from __future__ import annotations

from typing import NamedTuple

from slurmkit.model.next_steps import Next
from slurmkit.model.reasons import Reason


class PlainReason(NamedTuple):
    kind: str
    because: str
    next_step: Next | None = None
    depends_on_others: bool = False  # so that it is not known whether waiting helps


# No record that a user can read adds to these.
PLAIN = {
    "InvalidAccount": PlainReason(
        "limit",
        "its account, {account}, no longer exists or no longer has its user",
        Next.SET_ACCOUNT,
    ),
    "InvalidQOS": PlainReason(
        "limit",
        "its QOS, {qos}, no longer exists, or its account may no longer use that QOS",
        Next.SET_QOS,
    ),
    "QOSUsageThreshold": PlainReason(
        "limit",
        "account {account} has less fair share left than the UsageThreshold of QOS {qos}. "
        "That recovers as past usage decays",
        Next.SET_QOS,
        depends_on_others=True,
    ),
    "MaxPoweredUpNodes": PlainReason(
        "limit", "starting it would power up more nodes than the site's max_powered_nodes allows"
    ),
    "DeadLine": PlainReason("begin_time", "it can no longer end before its --deadline", Next.LATER_DEADLINE),
    "SchedDefer": PlainReason("priority", "this site schedules jobs in rounds, and no round has reached it yet"),
    "BurstBufferResources": PlainReason(
        "resources",
        "there is not enough free space in the burst buffer",
        Next.SHOW_BURST_BUFFER,
    ),
    "BurstBufferStageIn": PlainReason("resources", "its files are being copied into the burst buffer"),
    "BurstBufferOperation": PlainReason(
        "resources",
        "an operation on its burst buffer failed",
        Next.CHECK_BURST_BUFFER,
    ),
    "MpiPortsBusy": PlainReason("resources", "other jobs hold the ports that it needs for MPI"),
    "NvidiaImexChannels": PlainReason("resources", "other jobs hold all NVIDIA IMEX channels"),
    "PowerNotAvail": PlainReason("resources", "starting it would exceed the cluster's power cap"),
    "PowerReserved": PlainReason("reservation", "the power that it needs is reserved"),
    "FrontEndDown": PlainReason(
        "unavailable_nodes", "no front-end node is up to launch its script", Next.ASK_ADMINS, depends_on_others=True
    ),
    "BlockFreeAction": PlainReason("unavailable_nodes", "its block of nodes is being freed"),
    "BlockMaxError": PlainReason(
        "unavailable_nodes", "its block of nodes has too many errors", Next.ASK_ADMINS, depends_on_others=True
    ),
    "Prolog": PlainReason("resources", "the site's prolog is still preparing its nodes"),
    "Cleaning": PlainReason("resources", "its previous run is still being cleaned off its nodes"),
    "FedJobLock": PlainReason("priority", "another cluster of the federation is deciding whether to start it"),
}


def plain_entry(reason: Reason) -> PlainReason | None:
    return PLAIN.get("BurstBufferOperation" if reason.family == "burst_buffer" else reason.text)
