"""Reading what scontrol shows of nodes, partitions, reservations, licenses, limits and settings.

Only admins write text into these records, and it comes after all that we read.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from slurmkit.model.limits import Amount, Amounts, Association, Limits, Qos
from slurmkit.model.resources import License, Node, Partition, Reservation, node_states
from slurmkit.notation import whole_number
from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.notation.gres import parse_gres
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.times import from_epoch, parse_duration
from slurmkit.notation.tres import parse_billing_weights
from slurmkit.slurm.scontrol_jobs import word_fields

_AMOUNT = re.compile(r"(?:([^=]+)=)?(N|\d{1,20})(?:\((\d{1,20})(?:\.\d+)?\))?", re.A)
_ASSOCIATION = re.compile(
    r"ClusterName=\S+ Account=(?P<account>.*?) UserName=(?P<user>[^\s(]*)\S* Partition=(?P<partition>\S*) "
    r".*? ParentAccount=(?P<parent>[^(=]*(?=\())?(?P<limits>.*?)(?: Comment=|$)"
)
_QOS = re.compile(r"QOS=(?P<name>.*?)\(\d+\) (?P<limits>.*?) Account Limits=(?P<accounts>.*) User Limits=(?P<users>.*)")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split(",")) - {""}


def _node(record: str) -> Node:
    slurms_text, _, reason = record.partition("\n   Reason=")
    fields = word_fields(slurms_text)

    def number(name: str) -> int:
        return whole_number(fields.get(name, "")) or 0

    name, cores = fields["NodeName"], number("Sockets") * number("CoresPerSocket")
    # Before 22.05 there is no CPUEfctv.
    cpus = number("CPUEfctv") or number("CPUTot") - len(parse_cpu_list(fields.get("CPUSpecList", "")))
    return Node(
        name=name,
        hostname=fields.get("NodeHostName", name),
        address=fields.get("NodeAddr", name),
        states=node_states(fields.get("State", "")),
        reason=reason.partition("\n")[0].strip(),
        partitions=_names(fields.get("Partitions", "")),
        features=_names(fields.get("AvailableFeatures", "")),
        cpus=cpus,
        used_cpus=number("CPUAlloc"),
        cpus_per_core=max(number("CPUTot") // cores, 1) if cores else 1,
        installed_mib=number("RealMemory"),
        mib=number("RealMemory") - number("MemSpecLimit"),
        used_mib=number("AllocMem"),
        gres=parse_gres(fields.get("Gres", "")),
        owner=fields.get("Owner", "").partition("(")[0],
        used_gres=parse_gres(fields.get("GresUsed", "")),
        system_cpus=number("CPUTot") - cpus,
    )


def parse_nodes(printed: str) -> list[Node]:
    records = re.split(r"\n\n(?=NodeName=)", printed)
    return [_node(record) for record in records if re.match(r"NodeName=[^\s(]", record) and " CPUTot=" in record]


def _access(row: Mapping[str, str], prefix: str) -> dict[str, frozenset[str]]:
    lists = {kind: row.get(prefix + kind, "ALL") for kind in ("Groups", "Accounts", "Qos")}
    return {kind: _names(names) for kind, names in lists.items() if names != "ALL"}


def parse_partitions(printed: str) -> list[Partition]:
    rows = map(word_fields, printed.splitlines())
    return [
        Partition(
            name=row["PartitionName"],
            is_default=row.get("Default") == "YES",
            max_time=parse_duration(row.get("MaxTime", "")),
            default_time=parse_duration(row.get("DefaultTime", "")),
            default_mib_per_cpu=whole_number(row.get("DefMemPerCPU", "")),
            default_mib_per_node=whole_number(row.get("DefMemPerNode", "")),
            state=row.get("State", "UP"),
            min_nodes=whole_number(row.get("MinNodes", "")),
            max_nodes=whole_number(row.get("MaxNodes", "")),
            max_mib_per_node=whole_number(row.get("MaxMemPerNode", "")),
            max_mib_per_cpu=whole_number(row.get("MaxMemPerCPU", "")),
            max_cpus_per_node=whole_number(row.get("MaxCPUsPerNode", "")),
            nodes=row.get("Nodes", ""),
            tier=whole_number(row.get("PriorityTier", "")) or 0,
            qos=row.get("QoS", ""),
            is_hidden=row.get("Hidden") == "YES",
            is_root_only=row.get("RootOnly") == "YES",
            needs_reservation=row.get("ReqResv") == "YES",
            gives_whole_nodes=row.get("OverSubscribe") == "EXCLUSIVE" or row.get("Exclusive") == "NODE",
            allowed=_access(row, "Allow"),
            denied=_access(row, "Deny"),
            shares_nodes=row.get("OverSubscribe", "").startswith("FORCE"),
            select_parameters=row.get("SelectTypeParameters", ""),
            has_default_for_gpus="DefMemPerGPU" in row.get("JobDefaults", ""),
            billing_weights=parse_billing_weights(row.get("TRESBillingWeights", "")),
        )
        for row in rows
        if "PartitionName" in row
    ]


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
                flags=_names(row.get("Flags", "")),
                users=_names(row.get("Users", "")),
                accounts=_names(row.get("Accounts", "")),
                has_whole_nodes="CoreIDs" not in row,
            )
            reservations.append(reservation)
    return sorted(reservations, key=lambda reservation: reservation.start)


def parse_licenses(printed: str) -> dict[str, License]:
    counts = ("Total", "Used", "Reserved", "LastDeficit")
    return {
        row["LicenseName"]: License(*(whole_number(row.get(name, "")) or 0 for name in counts))
        for row in map(word_fields, printed.splitlines())
        if "LicenseName" in row
    }


def _amounts(text: str) -> Amounts:
    amounts = {}
    for name, items in re.findall(r"\b((?:Grp|Max|MinTRES)\w+)=(\S*)", text):
        for found in filter(None, map(_AMOUNT.fullmatch, items.split(","))):
            allowed, used = (None if number in (None, "N") else int(number) for number in found.group(2, 3))
            amounts[name, found[1] or ""] = Amount(allowed, used)
    return amounts


def parse_limits(printed: str) -> Limits:
    limits = Limits([], {})
    for line in printed.splitlines():
        if found := _ASSOCIATION.match(line):
            account, user, partition, parent = (found[name] or "" for name in Association._fields[:4])
            limits.associations.append(Association(account, user, partition, parent, _amounts(found["limits"])))
        elif found := _QOS.match(line):
            accounts = re.findall(r" (\S+)=\{([^{}]*)\}", found["accounts"])
            users = re.findall(r"[ (](\d{1,10})\)?=\{([^{}]*)\}", found["users"])  # older releases give no name
            limits.qos[found["name"]] = Qos(
                name=found["name"],
                amounts=_amounts(found["limits"]),
                by_account={account: _amounts(text) for account, text in accounts},
                by_user_id={int(user_id): _amounts(text) for user_id, text in users},
            )
    return limits


def parse_config(printed: str) -> dict[str, str]:
    """The settings by lower-case key, empty if unset."""
    pairs = re.findall(r"^(\w+) += (.*)$", printed, re.M)
    return {key.lower(): "" if value.strip() == "(null)" else value.strip() for key, value in pairs}
