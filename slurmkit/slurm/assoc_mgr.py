"""The limits of associations and QOS, with their use, from the controller's memory. Any user may read them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurmkit.slurm.commands import run

_AMOUNT = re.compile(r"(?:([^=]+)=)?(N|\d{1,20})(?:\((\d{1,20})(?:\.\d+)?\))?", re.A)
_ASSOCIATION = re.compile(
    r"ClusterName=\S+ Account=(?P<account>.*?) UserName=(?P<user>[^\s(]*)\S* Partition=(?P<partition>\S*) "
    r".*? ParentAccount=(?P<parent>[^(=]*(?=\())?(?P<limits>.*?)(?: Comment=|$)"
)
_QOS = re.compile(r"QOS=(?P<name>.*?)\(\d+\) (?P<limits>.*?) Account Limits=(?P<accounts>.*) User Limits=(?P<users>.*)")


class Amount(NamedTuple):
    """Memory is in MiB, and time in minutes."""

    allowed: int | None
    used: int | None


# By scontrol's name for the limit, such as GrpTRES, and the resource, which is empty for a limit on jobs or time.
Amounts = dict[tuple[str, str], Amount]


class Association(NamedTuple):
    account: str
    user: str  # empty for the account itself
    partition: str
    parent: str
    amounts: Amounts


class Qos(NamedTuple):
    name: str
    amounts: Amounts
    by_account: dict[str, Amounts]
    by_user_id: dict[int, Amounts]


class Limits(NamedTuple):
    associations: list[Association]
    qos: dict[str, Qos]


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


def limits_of(user: str, qos_names: Sequence[str] | None, cluster: Mapping[str, None] | None = None) -> Limits:
    """That user's associations, every account's, and those QOS, or with None every QOS."""
    wanted = ["flags=assoc,qos" if qos_names or qos_names is None else "flags=assoc"]
    wanted += [f"qos={','.join(qos_names)}"] if qos_names else []
    argv = ["scontrol", "--oneliner", "show", "assoc_mgr", f"users={user}", *wanted]
    return parse_limits(run(argv, variables=cluster))


def qos_flags(name: str) -> list[str]:
    """The controller does not show them, so this asks slurmdbd."""
    return run(["sacctmgr", "--noheader", "--parsable2", "show", "qos", name, "format=flags"]).strip().split(",")


def overrides_partition_qos(name: str) -> bool:
    return "OverPartQOS" in qos_flags(name)
