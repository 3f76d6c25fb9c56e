"""The facts about a few named nodes that decide how far their measurements can be trusted."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.slurm.commands import cluster_options, run
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS
from slurmkit.slurm.scontrol_resources import parse_nodes

_KERNEL = re.compile(r"^NodeName=(\S+).*\n(?:   .*\n)*?   OS=Linux (\S+)", re.M)


class NodeFacts(NamedTuple):
    kernel: str  # as `uname -r` prints it; empty if the node has not registered
    gpus: int  # those that Slurm schedules


def node_facts(names: Collection[str], cluster: str | None) -> dict[str, NodeFacts]:
    """Ask the controller once. A node that it does not show, as under PrivateData, is left out."""
    # For more than one node, scontrol fetches them all anyway.
    argv = ["scontrol", *cluster_options(cluster), "--all", "show", "node", *(names if len(names) == 1 else ())]
    try:
        printed = run(argv, timeout=BRIEF_TIMEOUT_SECONDS) if names else ""
    except SlurmCommandError:
        return {}
    kernels = dict(_KERNEL.findall(printed))
    return {node.name: NodeFacts(kernels.get(node.name, ""), node.gres.get("gpu", 0)) for node in parse_nodes(printed)}
