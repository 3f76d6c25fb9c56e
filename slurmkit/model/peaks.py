"""How a site measures its steps' peaks of memory, and what those add up to on a node."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurmkit.model.job import Job, Step
from slurmkit.notation.releases import Release

DEFAULT_INTERVAL_SECONDS = 30


def tasks_if_even(step: Step) -> int:
    """Count the tasks on a step's fullest node, if they were spread evenly. Accounting does not record that."""
    return -(-(step.tasks or 1) // max(len(step.nodes), 1))


def tasks_at_most(step: Step) -> int:
    return max((step.tasks or 1) - len(step.nodes) + 1, 1) if step.nodes else (step.tasks or 1)


def _bytes_of_largest(step: Step, count: int) -> int:
    """The most that `count` of its tasks can have had together."""
    most = count * (step.largest_peak_bytes or 0)
    if step.summed_peak_bytes is None:
        return most
    all_but_the_rest = step.summed_peak_bytes - ((step.tasks or 1) - count) * (step.smallest_peak_bytes or 0)
    return max(min(most, all_but_the_rest), step.largest_peak_bytes or 0)


def fullest_node_bytes(steps: Sequence[Step], tasks_on_node: Callable[[Step], int]) -> int:
    """Find the most that one node held.

    Steps that ran at one time on a node add up, and steps that took turns do not.
    """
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


def bytes_if_nothing_was_freed(steps: Sequence[Step], tasks_on_node: Callable[[Step], int]) -> int:
    """Bound what one node held. What a step leaves in /dev/shm stays with the job, and is in no later step's figure."""
    held: dict[str, int] = {}
    for step in steps:
        size = _bytes_of_largest(step, tasks_on_node(step))
        for node in step.nodes:
            held[node] = held.get(node, 0) + size
    return max(held.values())


class Sampling(NamedTuple):
    """How the site measures its jobs."""

    interval_seconds: int | None  # None where it keeps the kernel's own peak; 0 samples only at a task's end
    may_count_cache: bool
    records_gpus: bool = True  # or has none to record
    prefers_peak: bool = False  # to samples, on a node whose kernel keeps one

    def describe(self) -> str:
        if self.interval_seconds is None:
            how = "the kernel's peak for each task"
        elif self.interval_seconds:
            how = f"each task's peak in samples {self.interval_seconds} s apart"
        else:
            how = "each task's one sample, at its end"
        sentence = f"It adds up {how}, over the tasks that ran together on a node."
        if self.may_count_cache:
            sentence += " It may count page cache."
        return sentence


def sampling_of(setting: Callable[[str], str], release: Release) -> Sampling:
    """How a site measures. `setting` gives a value of its slurm.conf, which is empty if it is unset or not known."""
    plugin = setting("JobAcctGatherType")
    leaves_cache_out = plugin.endswith("linux") or "no_file_cache" in setting("JobAcctGatherParams").lower()
    counts_cache = release.accounting_may_count_cache and not leaves_cache_out
    prefers_peak = plugin.endswith("cgroup") and counts_cache and release.accounting_keeps_cgroup_peak
    has_no_gpus = bool(plugin) and "gpu" not in setting("GresTypes")
    records_gpus = has_no_gpus or "gres/gpu" in setting("AccountingStorageTRES").lower()
    given = re.search(r"(?:^|task=)(\d{1,9})", setting("JobAcctGatherFrequency"), re.I | re.A)
    return Sampling(int(given[1]) if given else DEFAULT_INTERVAL_SECONDS, counts_cache, records_gpus, prefers_peak)


def sampling_for(job: Job, site: Sampling, keeps_peak: Callable[[str], bool]) -> Sampling:
    """How this job was measured. `keeps_peak` tells whether a node's kernel has a peak in cgroup v2."""
    if not site.prefers_peak or not job.steps or not job.has_ended:
        return site
    is_cgroup_v1 = any(step.has_virtual_size for step in job.steps)
    return site._replace(interval_seconds=None) if is_cgroup_v1 or all(map(keeps_peak, job.nodes)) else site
