"""From cgroup paths to jobs and steps, in every layout that Slurm has used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmkit.host.scan import Cgroup
from slurmkit.notation.cpulist import parse_cpu_list

_JOB = re.compile(
    r"(?P<above>.*?slurm.*?)/(?:job_(?P<id>\d{1,10})|(?P<sluid>s[0-9A-HJKMNP-TV-Z]{13}))"
    r"(?:/step_(?P<step>[^/+]+)[^/]*)?(?P<below>/.*)?",
    re.S | re.A,
)
_V1_ABOVE = re.compile(r"/slurm(?:_(?P<node>[^/]+))?/uid_(?P<uid>\d{1,10})$", re.A)
_V1_TOP = re.compile(r"/slurm_(?P<node>[^/]+)")
_V2_ABOVE = re.compile(r"/(?P<node>[^/]+)_slurmstepd[^/]*\.scope$")
# Below slurmstepd's own directories there are only jobs, and `system`, where it waits for them.
_AMONG_JOBS = re.compile(r"(?:slurmstepd[^/]*\.scope|/slurm(?:_[^/]+)?)/(?!(?:system|slurmd)(?:/|$))")


class Place(NamedTuple):
    node: str | None  # only where Slurm was built to run several slurmds on a machine
    job_id: int | None
    sluid: str | None
    user_id: int | None  # only in v1
    step: str | None
    below: str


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

    @property
    def key(self) -> tuple[str | None, int | str | None]:
        return self.node, self.sluid or self.job_id


def place_of(path: str) -> Place | None:
    if not (job := _JOB.fullmatch(path)):
        return None
    v1 = _V1_ABOVE.search(job["above"])
    above = v1 or _V2_ABOVE.search(job["above"])
    job_id, user_id = int(job["id"]) if job["id"] else None, int(v1["uid"]) if v1 else None
    return Place(above["node"] if above else None, job_id, job["sluid"], user_id, job["step"], job["below"] or "")


def nodes_named(hierarchies: Iterable[list[Cgroup]]) -> set[str]:
    """Where a machine runs several slurmds, each has a cgroup that bears its node's name, even with no job."""
    paths = (os.fsdecode(group.path) for groups in hierarchies for group in groups)
    return {found["node"] for path in paths if (found := _V2_ABOVE.search(path) or _V1_TOP.fullmatch(path))}


def _add_limits(job: JobOnNode, place: Place, group: Cgroup) -> None:
    cpuset = parse_cpu_list(group.cpuset.decode("ascii", "replace")) if group.cpuset else ()
    if place.step:
        if cpuset and place.below in ("", "/user"):  # v1, and v2
            job.step_cpusets[place.step] = cpuset
    elif not place.below:
        job.cpuset = job.cpuset or cpuset
        if group.cpu_microseconds >= 0:
            job.cpu_microseconds = group.cpu_microseconds
        if group.anonymous_bytes >= 0:
            job.memory = group


def _add_pids(job: JobOnNode, place: Place, group: Cgroup) -> None:
    if place.below == "/slurm" or not (place.step or place.below):  # where v2, and v1, keep slurmstepd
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
            if not (place := place_of(path)):
                if group.pids != () and _AMONG_JOBS.search(path):
                    strange.append(path)
                continue
            key = place[:3]
            if key not in jobs:
                jobs[key] = JobOnNode(*place[:4])
            _add_limits(jobs[key], place, group)
            if key not in listed_already:
                _add_pids(jobs[key], place, group)
    return list(jobs.values()), strange
