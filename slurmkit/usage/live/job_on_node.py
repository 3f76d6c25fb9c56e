"""What the cgroup tree shows of each job: its processes, CPUs and memory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from slurmkit.host.cgroup_paths import JobCgroup, job_of_cgroup, node_of_directory
from slurmkit.host.processes import Cgroup
from slurmkit.notation.cpulist import parse_cpu_list

# Below slurmstepd's own directories there are only jobs, and `system`, where it waits for them.
_AMONG_JOBS = re.compile(r"(?:slurmstepd[^/]*\.scope|/slurm(?:_[^/]+)?)/(?!(?:system|slurmd)(?:/|$))")


@dataclass
class JobOnNode:
    """What the kernel shows of one job on one node, at one moment."""

    node: str | None
    job_id: int | None
    sluid: str | None = None
    user_id: int | None = None
    steps: dict[int, str | None] = field(default_factory=dict)  # each of the job's PIDs, with its step
    daemons: set[int] = field(default_factory=set)  # its slurmstepds
    has_unlisted: bool = False  # it has processes whose PIDs we cannot learn
    cpuset: tuple[int, ...] = ()
    step_cpusets: dict[str, tuple[int, ...]] = field(default_factory=dict)
    cpu_microseconds: int | None = None
    memory: Cgroup | None = None
    oom_kills: int = 0

    @property
    def key(self) -> tuple[str | None, int | str | None]:
        return self.node, self.sluid or self.job_id


def nodes_named(hierarchies: Iterable[list[Cgroup]]) -> set[str]:
    """Where a machine runs several slurmds, each has a cgroup that bears its node's name, even with no job."""
    paths = (os.fsdecode(group.path) for groups in hierarchies for group in groups)
    own = (path for path in paths if path.endswith(".scope") or path.count("/") == 1)  # in v2, and in v1
    return {node for path in own if (node := node_of_directory(path.rpartition("/")[2]))}


def _add_limits(job: JobOnNode, place: JobCgroup, group: Cgroup) -> None:
    cpuset = parse_cpu_list(group.cpuset.decode("ascii", "replace")) if group.cpuset else ()
    job.oom_kills = max(job.oom_kills, group.oom_kills)
    if place.step:
        if cpuset and place.below in ([], ["user"]):  # v1, and v2
            job.step_cpusets[place.step] = cpuset
    elif not place.below:
        job.cpuset = job.cpuset or cpuset
        if group.cpu_microseconds >= 0:
            job.cpu_microseconds = group.cpu_microseconds
        if group.anonymous_bytes >= 0:
            job.memory = group


def _add_pids(job: JobOnNode, place: JobCgroup, group: Cgroup) -> None:
    if place.below == ["slurm"] or not (place.step or place.below):  # where v2, and v1, keep slurmstepd
        job.daemons.update(group.pids or ())
    else:
        job.steps.update((pid, place.step) for pid in group.pids or () if pid)
    job.has_unlisted |= group.pids is None or 0 in group.pids


def jobs_in_cgroups(hierarchies: Iterable[list[Cgroup]]) -> tuple[list[JobOnNode], list[str]]:
    """The jobs, and the paths that look like jobs' but fit no layout. A job's PIDs are from its first hierarchy."""
    jobs: dict[tuple[object, ...], JobOnNode] = {}
    strange = []
    for groups in hierarchies:
        listed_already = set(jobs)
        for group in groups:
            path = os.fsdecode(group.path)
            if not (place := job_of_cgroup(path)):
                if group.pids != () and _AMONG_JOBS.search(path):
                    strange.append(path)
                continue
            key = place.node, place.job
            if key not in jobs:
                jobs[key] = JobOnNode(place.node, place.job_id, place.sluid, place.user_id)
            _add_limits(jobs[key], place, group)
            if key not in listed_already:
                _add_pids(jobs[key], place, group)
    return list(jobs.values()), strange
