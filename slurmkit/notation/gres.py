"""Slurm's generic resources (GRES), such as GPUs: in options, in lists of TRES, and as scontrol shows them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from slurmkit.notation import whole_number
from slurmkit.notation.cpulist import parse_cpu_list

# A note in brackets may have commas of its own. An item of no type is `gpu:(null):2` in a node's GresUsed.
_ITEM = re.compile(r"(?:gres[:/])?((?:[^,()]|(?<=:)\(null\))*)(?:\(([^()]*)\))?[^,]*,?")
_AMOUNT = re.compile(r"(\d{1,18})(?:([KMGTP])(?:i?B)?)?", re.A | re.I)
_NO_TYPES = ("", "(null)", "no_consume")


class Gres(NamedTuple):
    """One item of a list of GRES."""

    name: str
    type: str  # empty if it names none
    amount: int
    indices: tuple[int, ...] = ()  # Slurm's numbers for the devices that a job holds
    is_granted: bool = False  # it is from a job's layout, and says (IDX:...) or (CNT:...)


def _read_item(text: str, note: str) -> Gres:
    name, *words = text.replace("=", ":").split(":")
    label, _, detail = note.partition(":")
    indices = parse_cpu_list(detail) if label == "IDX" else ()
    amount = whole_number(detail) if label == "CNT" else None
    # Beside a CNT, a number is the name of a type, as in gpu:2080(CNT:2).
    if amount is None and words and (written := _AMOUNT.fullmatch(words[-1])):
        amount = int(written[1]) * 1024 ** " KMGTP".index((written[2] or " ").upper())
        words.pop()
    kind = next((word for word in words if word not in _NO_TYPES), "")
    return Gres(name, kind, (len(indices) or 1) if amount is None else amount, indices, label in ("IDX", "CNT"))


@functools.lru_cache(maxsize=1024)  # a cluster's nodes and jobs repeat a few of these
def gres_items(text: str) -> tuple[Gres, ...]:
    """Read `gpu`, `gpu:a100:2(S:0-1)`, `gres/gpu=2,gres/nic=1`, `gpu:2(IDX:0,3)` or `gpu:a100(CNT:2)`."""
    items = (_read_item(item, note) for item, note in _ITEM.findall(text))
    return tuple(item for item in items if item.name)


def as_gres(gpus: str) -> str:
    """Write the value of --gpus or its kin as a list of GRES: `a100:2,1` is `gpu:a100:2,gpu:1`."""
    return ",".join(f"gpu:{item}" for item in gpus.split(",") if item)


def gpu_items(text: str) -> list[Gres]:
    return [item for item in gres_items(text) if item.name == "gpu"]


def count_gres_gpus(text: str) -> int:
    """Count the GPUs in a list of GRES or TRES."""
    return sum(item.amount for item in gres_items(text) if item.name == "gpu")


def count_typed_gpus(text: str) -> int:
    """Count the GPUs in the value of --gpus or its kin: `2`, `a100` or `a100:2,v100:1`."""
    return count_gres_gpus(as_gres(text))


def gpus_per_node(options: Mapping[str, str], nodes: int, tasks_per_node: int) -> int | None:
    """Count the GPUs that a step asks for on its fullest node: 0 for --gres=none, and None if no option tells."""
    if options.get("gres") == "none":
        return 0
    counts = (
        count_gres_gpus(options.get("gres", "")),
        count_typed_gpus(options.get("gpus-per-node", "")),
        math.ceil(count_typed_gpus(options.get("gpus", "")) / nodes),
        count_typed_gpus(options.get("gpus-per-task", "")) * tasks_per_node,
        count_gres_gpus(options.get("tres-per-task", "")) * tasks_per_node,
        count_typed_gpus(options.get("gpus-per-socket", "")),
    )
    if max(counts) or "gres" in options:  # a list of GRES that names no GPU gets none
        return max(counts)
    return None


def gpu_types(text: str) -> tuple[str, ...]:
    """Return the types of GPU that a list of GRES or TRES names: `gpu:a100:2` or `gres/gpu:a100=2`."""
    return tuple(dict.fromkeys(item.type for item in gpu_items(text) if item.type))


def parse_gres(text: str) -> dict[str, int]:
    """Count each GRES, and each of its types: `gpu:a100:2(S:0),nic` gives gpu, gpu:a100 and nic."""
    counts: dict[str, int] = {}
    for item in gres_items(text):
        for key in (item.name, f"{item.name}:{item.type}") if item.type else (item.name,):
            counts[key] = counts.get(key, 0) + item.amount
    return counts


def gpu_indices(text: str) -> list[int]:
    """Return Slurm's numbers for the GPUs that a job holds on a node: `gpu:a100:2(IDX:0,3),gpu:v100:1(IDX:4)`."""
    return sorted({index for item in gpu_items(text) for index in item.indices})
