"""The sizes of nodes, and the facts that decide how far their measurements can be trusted."""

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
    cpus: int
    mib: int


def node_facts(names: Collection[str] | None, cluster: str | None) -> dict[str, NodeFacts]:
    """Ask the controller once, about these nodes or all. Those that PrivateData hides are left out."""
    # For more than one node, scontrol fetches them all anyway.
    only = names if names and len(names) == 1 else ()
    argv = ["scontrol", *cluster_options(cluster), "--all", "show", "node", *only]
    try:
        printed = run(argv, timeout=BRIEF_TIMEOUT_SECONDS) if names or names is None else ""
    except SlurmCommandError:
        return {}
    kernels = dict(_KERNEL.findall(printed))
    return {
        node.name: NodeFacts(kernels.get(node.name, ""), node.gres.get("gpu", 0), node.cpus, node.mib)
        for node in parse_nodes(printed)
    }
