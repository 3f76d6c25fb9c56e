"""From accounting's few figures for each step to the memory of a job's fullest node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slurmkit.slurm.sacct_usage import StepUse


def tasks_if_even(step: StepUse) -> int:
    """On its fullest node. Accounting does not record how a step's tasks were spread."""
    return -(-step.tasks // max(len(step.nodes), 1))


def tasks_at_most(step: StepUse) -> int:
    return max(step.tasks - len(step.nodes) + 1, 1) if step.nodes else step.tasks


def _bytes_of_largest(step: StepUse, count: int) -> int:
    """The most that `count` of its tasks can have had together."""
    most = count * (step.largest_peak_bytes or 0)
    if step.summed_peak_bytes is None:
        return most
    all_but_the_rest = step.summed_peak_bytes - (step.tasks - count) * (step.smallest_peak_bytes or 0)
    return max(min(most, all_but_the_rest), step.largest_peak_bytes or 0)


def fullest_node_bytes(steps: Sequence[StepUse], tasks_on_node: Callable[[StepUse], int]) -> int:
    """Steps that ran at one time on a node add up, and steps that took turns do not."""
    changes = []
    for step in steps:
        size, start = _bytes_of_largest(step, tasks_on_node(step)), step.start or 0
        # Times are whole seconds. One step's end sorts before the next one's start in the same second.
        changes.append((start, size, step.nodes))
        if step.end is not None:
            changes.append((max(step.end, start + 1), -size, step.nodes))
    held: dict[str, int] = {}
    most = 0
    for _, change, nodes in sorted(changes, key=lambda change: change[:2]):
        for node in nodes:
            held[node] = held.get(node, 0) + change
            most = max(most, held[node])
    return most
