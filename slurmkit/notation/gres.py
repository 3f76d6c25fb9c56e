"""GPUs in Slurm's generic resources (GRES), and in the options that ask for them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from slurmkit.notation.cpulist import parse_cpu_list


def count_typed_gpus(text: str) -> int:
    """In the value of --gpus or its kin: `2`, `a100:2` or `a100:2,v100:1`."""
    return sum(int(count) for count in re.findall(r"(?:^|[,:])(\d{1,9})(?=,|$)", text, re.A))


def count_gres_gpus(text: str) -> int:
    """In a list of GRES or TRES: `gpu`, `gpu:a100:2,gpu:v100:2`, `gres/gpu=2,gres/nic=1` or `gpu:2(IDX:0,3)`."""
    total = 0
    for type_and_count in re.findall(r"(?:^|,)(?:gres[:/])?gpu(?=[:=,(]|$)([^,(]*)", text):
        count = re.search(r"[:=](\d{1,9})$", type_and_count, re.A)
        total += int(count[1]) if count else 1
    return total


def gpus_per_node(options: Mapping[str, str], nodes: int, tasks_per_node: int) -> int | None:
    """What a job or step asks for on its fullest node: 0 for --gres=none, and None if no option tells."""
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
    """Those that a list of GRES or TRES names: `gpu:a100:2` or `gres/gpu:a100=2`."""
    return tuple(dict.fromkeys(re.findall(r"(?:^|,)(?:gres[:/])?gpu:(?!\d+(?:,|$))([^:=,(]+)", text)))


def parse_gres(text: str) -> dict[str, int]:
    """The count of each GRES, and of each of its types: `gpu:a100:2(S:0),nic` gives gpu, gpu:a100 and nic."""
    counts: dict[str, int] = {}
    for item in re.sub(r"\([^()]*\)", "", text).split(","):
        name, *rest = re.split(r"[:=]", re.sub(r"^gres[:/]", "", item))
        count = 1
        if rest and (amount := re.fullmatch(r"(\d{1,18})([KMGTP])?", rest[-1], re.A)):
            count = int(amount[1]) * 1024 ** " KMGTP".index(amount[2] or " ")
            rest.pop()
        types = [f"{name}:{word}" for word in rest if word not in ("", "no_consume")]
        for key in [name, *types[:1]] if name else []:
            counts[key] = counts.get(key, 0) + count
    return counts


def gpu_indices(text: str) -> list[int]:
    """Slurm's numbers for the GPUs that a job holds on a node: `gpu:a100:2(IDX:0,3),gpu:v100:1(IDX:4)`."""
    lists = re.findall(r"(?:^|,)gpu(?::[^,()]*)?\(IDX:([\d,-]+)\)", text, re.A)
    return sorted({index for listed in lists for index in parse_cpu_list(listed)})
