"""The value of --constraint: `fast&(a100|h100)`, or `[rack1|rack2]`."""

from __future__ import annotations

import re
from collections.abc import Collection


def may_serve(constraint: str, features: Collection[str]) -> bool:
    """Tell whether a node with these features can be one of the job's. Slurm reads & and | from left to right."""
    if "*" in constraint:  # a count is about some of the job's nodes, and rules none out
        return True
    outer: list[tuple[bool, str]] = []
    holds, operator = True, "&"
    for token in re.findall(r"[&|,()\[\]]|[^&|,()\[\]]+", constraint):
        if token in ("&", ",", "|"):
            operator = token
        elif token in ("(", "["):
            outer.append((holds, operator))
            holds, operator = True, "&"
        else:
            operand = token in features
            if token in (")", "]") and outer:
                operand = holds
                holds, operator = outer.pop()
            holds = (holds or operand) if operator == "|" else (holds and operand)
    return holds


def node_counts(constraint: str) -> dict[str, int]:
    """Return how many nodes must serve each part of `[a*2&(b|c)*1]`."""
    return {
        part: int(count) for part, count in re.findall(r"(\([^()*]*\)|[^&|,()\[\]*]+)\*(\d{1,9})", constraint, re.A)
    }
