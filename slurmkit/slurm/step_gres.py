"""srun's options for a step on one node that has all of its job's GPUs there.

A step that names no GPUs inherits the job's request, such as --gpus=4 or --gpus-per-task=1. For one task on one node
that is too many or too few.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from slurmkit.model.job import Job
from slurmkit.notation.gres import gres_items

_PARTS_OF_GPUS = ("mps", "shard")  # a step cannot ask for both these and whole GPUs


def parse_granted(text: str) -> dict[str, Counter[str]]:
    """Count a layout's `gpu:a100:2(IDX:0,3),bandwidth(CNT:5)` by name and type. No type is an empty one."""
    granted: dict[str, Counter[str]] = defaultdict(Counter)
    for item in gres_items(text):
        if item.is_granted and item.amount and item.name not in _PARTS_OF_GPUS:
            granted[item.name][item.type] += item.amount
    return dict(granted)


def gres_option(granted: dict[str, Counter[str]], request: str) -> str:
    """Write the --gres that asks for all that was granted.

    `request` is the job's, as a list of TRES. Before 23.02, a step must name types as its job did.
    """
    items = []
    for name, counts in granted.items():
        asked_for_any = any(item.name == name and not item.type for item in gres_items(request))
        if len(counts) == 1 or asked_for_any or "" in counts:
            items.append(f"{name}:{sum(counts.values())}")
        else:
            items += [f"{name}:{kind}:{count}" for kind, count in counts.items()]
    return f"--gres={','.join(items) or 'none'}"


def options_by_node(job: Job) -> dict[str, list[str]]:
    """Return srun's options for each node.

    Empty for a job without GPUs. `job` has its details, and may be one component of a heterogeneous job.
    """
    granted = {node: parse_granted(layout.gres) for node, layout in job.layout.items()}
    if not any("gpu" in gres for gres in granted.values()):
        return {}
    request = ""
    if any(len(counts) > 1 for gres in granted.values() for counts in gres.values()):
        request = job.requested.gres_text
    wanted = {node: gres_option(gres, request) for node, gres in granted.items()}
    options: dict[str, list[str]] = {}
    for option in set(wanted.values()):
        # 22.05 refuses a step if any node of the job has too little for it, unless that node is excluded.
        others = [node for node in wanted if wanted[node] != option]
        words = [option, f"--exclude={','.join(others)}"] if others else [option]
        options |= {node: words for node in wanted if wanted[node] == option}
    return options
