"""What the cluster has to give, and how much of it is taken: nodes, reservations and licenses."""

from __future__ import annotations

import re
from datetime import datetime
from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.gres import parse_gres
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.times import from_epoch
from slurmkit.slurm.commands import run
from slurmkit.slurm.records import node_states
from slurmkit.slurm.scontrol_text import names_in, node_records, word_fields

_OUT_OF_SERVICE = frozenset(
    "DOWN DRAIN DRAINED DRAINING FAIL FAILING FUTURE INVAL INVALID_REG UNKNOWN REBOOT REBOOT_REQUESTED REBOOT_ISSUED "
    "NOT_RESPONDING".split()
)
_POWER_SAVING = frozenset({"POWER", "POWERED_DOWN", "POWERING_UP", "POWERING_DOWN"})


class NodeCapacity(NamedTuple):
    name: str
    states: frozenset[str]
    reason: str
    partitions: frozenset[str]
    features: frozenset[str]
    cpus: int
    used_cpus: int
    mib: int
    used_mib: int
    gres: dict[str, int]
    used_gres: dict[str, int]
    cpus_per_core: int
    owner: str  # the user whose job has it with --exclusive=user

    @property
    def trouble(self) -> frozenset[str]:
        """The states that keep jobs off it. A node that sleeps does not respond, yet it takes jobs."""
        states = self.states - {"NOT_RESPONDING"} if self.states & _POWER_SAVING else self.states
        return states & _OUT_OF_SERVICE


class Reservation(NamedTuple):
    name: str
    start: datetime
    end: datetime
    nodes: frozenset[str]
    flags: frozenset[str]
    users: frozenset[str]
    accounts: frozenset[str]
    has_whole_nodes: bool


class License(NamedTuple):
    total: int
    used: int
    reserved: int


def _capacity(record: str) -> NodeCapacity:
    slurms_text, _, reason = record.partition("\n   Reason=")
    fields = word_fields(slurms_text)

    def number(name: str) -> int:
        return whole_number(fields.get(name, "")) or 0

    cores = number("Sockets") * number("CoresPerSocket")
    return NodeCapacity(
        name=fields["NodeName"],
        states=node_states(fields.get("State", "")),
        reason=reason.partition("\n")[0].strip(),
        partitions=names_in(fields.get("Partitions", "")),
        features=names_in(fields.get("AvailableFeatures", "")),
        cpus=number("CPUEfctv") or number("CPUTot"),
        used_cpus=number("CPUAlloc"),
        mib=number("RealMemory") - number("MemSpecLimit"),
        used_mib=number("AllocMem"),
        gres=parse_gres(fields.get("Gres", "")),
        used_gres=parse_gres(fields.get("GresUsed", "")),
        cpus_per_core=max(number("CPUTot") // cores, 1) if cores else 1,  # a site may count a core as one CPU
        owner=fields.get("Owner", "").partition("(")[0],
    )


def parse_capacities(printed: str) -> dict[str, NodeCapacity]:
    records = (record for record in node_records(printed) if re.match(r"NodeName=[^\s(]", record))
    return {node.name: node for node in map(_capacity, records)}


def parse_reservations(printed: str) -> list[Reservation]:
    reservations = []
    for row in map(word_fields, printed.splitlines()):
        start, end = (from_epoch(whole_number(row.get(name, ""))) for name in ("StartTime", "EndTime"))
        if "ReservationName" in row and start and end:
            reservation = Reservation(
                name=row["ReservationName"],
                start=start,
                end=end,
                nodes=frozenset(expand_hostlist(row.get("Nodes", ""))),
                flags=names_in(row.get("Flags", "")),
                users=names_in(row.get("Users", "")),
                accounts=names_in(row.get("Accounts", "")),
                has_whole_nodes="CoreIDs" not in row,
            )
            reservations.append(reservation)
    return sorted(reservations, key=lambda reservation: reservation.start)


def parse_licenses(printed: str) -> dict[str, License]:
    return {
        row["LicenseName"]: License(*(whole_number(row.get(name, "")) or 0 for name in ("Total", "Used", "Reserved")))
        for row in map(word_fields, printed.splitlines())
        if "LicenseName" in row
    }


def nodes() -> dict[str, NodeCapacity]:
    return parse_capacities(run(["scontrol", "--all", "--details", "show", "node"]))


def reservations() -> list[Reservation]:
    """Soonest first."""
    return parse_reservations(
        run(["scontrol", "--oneliner", "show", "reservation"], variables={"SLURM_TIME_FORMAT": "%s"})
    )


def licenses() -> dict[str, License]:
    return parse_licenses(run(["scontrol", "--oneliner", "show", "licenses"]))
