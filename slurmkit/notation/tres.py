"""Slurm's lists of trackable resources (TRES): `cpu=2,mem=1.50G,node=1,gres/gpu=1`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from slurmkit.notation import whole_number
from slurmkit.notation.sizes import MIB, parse_slurm_memory


def parse_tres(text: str) -> dict[str, int]:
    """Read a list of TRES. Memory is in MiB, as in Slurm's limits. An item that cannot be read is left out."""
    amounts = {}
    for item in text.split(","):
        name, _, amount = item.rpartition("=")
        count = whole_number(amount)
        if count is None and (size := parse_slurm_memory(amount)) is not None:
            count = size // MIB
        if name and count is not None:
            amounts[name] = count
    return amounts


def parse_billing_weights(text: str) -> dict[str, float]:
    """Read TRESBillingWeights, as in `CPU=1.0,Mem=0.25G,GRES/gpu=2`. Memory's weight is then for each MiB."""
    weights = {}
    for name, number, unit in re.findall(
        r"([^=,\"]{1,99})=(\d{1,15}\.?\d{0,15}|\.\d{1,15})([KMGTP]?)", text, re.A | re.I
    ):
        power = " KMGTP".index(unit.upper() or " ") - (2 if unit and name.lower() == "mem" else 0)
        weights[name.lower()] = float(number) / 1024.0**power
    return weights


def mib_per_node(tres: Mapping[str, int]) -> int | None:
    return tres.get("mem", 0) // (tres.get("node") or 1) or None


def gpus_in(tres: Mapping[str, int]) -> int:
    """Count the GPUs. The count of each type is part of gres/gpu too, where the site tracks both."""
    return tres.get("gres/gpu") or sum(count for name, count in tres.items() if name.startswith("gres/gpu:"))
