"""Following dependencies through the queue, down to the job that holds up the rest."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from slurmkit.diagnose.pending.reasons import family_of
from slurmkit.diagnose.pending.wording import BY_HOPE
from slurmkit.notation.job_ids import leading_id
from slurmkit.slurm.pending import is_lasting
from slurmkit.slurm.records import ON_NODES, WAITING
from slurmkit.slurm.squeue import QueuedJob

_ITEM = re.compile(
    r"(?P<kind>[a-z]+)(?::(?P<job>\d{1,10}(?:_\d{1,10})?)(?P<array>_\*)?(?:\+(?P<delay>\d{1,9}))?)?(?:\((?P<state>\w+)\))?"
)


class Dependency(NamedTuple):
    kind: str
    job: str  # empty for singleton
    has_failed: bool
    is_array: bool = False
    delay_minutes: int = 0

    def __str__(self) -> str:
        """As --dependency takes it."""
        delay = f"+{self.delay_minutes}" if self.delay_minutes else ""
        return f"{self.kind}:{self.job}{delay}" if self.job else self.kind


def parse_dependencies(text: str) -> list[Dependency]:
    """As Slurm shows those that are not yet met: `afterok:12(failed),afterany:13_*(unfulfilled)`."""
    items = filter(None, map(_ITEM.fullmatch, re.split(r"[,?]", text)))
    return [
        Dependency(
            item["kind"], item["job"] or "", item["state"] == "failed", bool(item["array"]), int(item["delay"] or 0)
        )
        for item in items
    ]


class Link(NamedTuple):
    """One dependency, and the job that decides it. That is None if it is not in the queue."""

    dependency: Dependency
    job: QueuedJob | None


class Chain:
    """Follows dependencies through the queue."""

    def __init__(self, queue: Sequence[QueuedJob]) -> None:
        self._by_id: dict[str, list[QueuedJob]] = defaultdict(list)
        self._by_name: dict[tuple[str, str], QueuedJob] = {}
        for job in queue:
            for key in {job.name, job.job_id, str(leading_id(job.name))}:
                self._by_id[key].append(job)
            if job.state == "PENDING" or job.state in ON_NODES:
                self._by_name.setdefault((job.user, job.job_name), job)
        self._deciding: dict[Dependency, Link] = {}
        self.outlooks: dict[QueuedJob, bool | None] = {}
        """never_starts, for each job that has been followed."""
        self.decisive: dict[QueuedJob, Link] = {}

    def find(self, job_id: str) -> QueuedJob | None:
        return next((job for job in self._by_id[job_id] if job.job_id == job_id), None)

    def _link(self, dependency: Dependency) -> Link:
        """Of an array, it has a task that shows why."""
        waiting_together = (job for job in self._by_id[dependency.job.partition("_")[0]] if "[" in job.name)
        parts = self._by_id[dependency.job] or list(waiting_together)
        unfinished = [job for job in parts if job.state in WAITING | ON_NODES]
        failed = [job for job in parts if is_failure(job.state)]
        # Slurm gives up on an array only when all its tasks have ended, although one failure is enough.
        if dependency.kind == "afterok" and dependency.is_array and failed:
            dependency = dependency._replace(has_failed=True)
        if dependency.has_failed and dependency.kind != "afternotok":
            return Link(dependency, next(iter(failed), None))
        return Link(dependency, next(iter(sorted(unfinished, key=lambda job: job.state != "PENDING") or parts), None))

    def links(self, job: QueuedJob) -> list[Link]:
        links = []
        for dependency in parse_dependencies(job.dependency) if job.state == "PENDING" else []:
            if dependency.kind == "singleton":
                first = self._by_name.get((job.user, job.job_name))
                links.append(Link(dependency, None if first is job else first))
                continue
            if dependency not in self._deciding:
                self._deciding[dependency] = self._link(dependency)
            links.append(self._deciding[dependency])
        return links

    def _outlook_of(self, link: Link) -> bool | None:
        if link.dependency.has_failed:
            return True
        return self.outlooks.get(link.job) if link.job else None

    def _decide(self, job: QueuedJob, links: list[Link]) -> None:
        if not links:
            self.outlooks[job] = _own_outlook(job)
            return
        by_hope = sorted(links, key=lambda link: BY_HOPE.index(self._outlook_of(link)))
        # With ?, one dependency is enough.
        worst = self._outlook_of(by_hope[0] if "?" in job.dependency else by_hope[-1])
        alike = [link for link in links if self._outlook_of(link) is worst]
        # Where all are needed, a failure is the worst. Where one is enough, any other is still a way out.
        self.decisive[job] = min(alike, key=lambda link: link.dependency.has_failed == ("?" in job.dependency))
        self.outlooks[job] = True if not worst and family_of(job.reason) == "held" else worst

    def follow(self, start: QueuedJob) -> list[Link]:
        """From `start` to the job that holds up the rest. There is no recursion, as a chain can be long."""
        stack, seen = [(start, False)], set()
        while stack:
            job, is_ready = stack.pop()
            if is_ready:
                self._decide(job, self.links(job))
            elif job not in seen:
                seen.add(job)
                stack += [(job, True), *((link.job, False) for link in self.links(job) if link.job)]
        path: list[Link] = []
        current: QueuedJob | None = start
        while current and (link := self.decisive.pop(current, None)):
            path.append(link)
            current = None if link.dependency.has_failed else link.job
        return path


def is_failure(state: str) -> bool:
    return state not in WAITING | ON_NODES | {"COMPLETED", "REQUEUED"}


def _own_outlook(job: QueuedJob) -> bool | None:
    if job.state != "PENDING":
        return False
    family = family_of(job.reason)
    if family == "held" or (is_lasting(job.reason) and "," not in job.partition):
        return True
    return False if family in ("priority", "resources", "begin_time", "licenses", "array_limit") else None
