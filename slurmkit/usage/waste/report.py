"""Adding up runs by user, account, partition, name or node. `WasteReport` is `slurmkit usage --by ... --json`."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from slurmkit.usage.waste.failing_nodes import MAY_BE_THE_NODES, NodeFailures
from slurmkit.usage.waste.habits import CPUS, GPUS, MEMORY, SimilarRuns, WasteFinding, findings_for
from slurmkit.usage.waste.runs import Amount, RunUse
from slurmkit.usage.waste.site_rules import SiteRule

MOST_FINDINGS = 5  # in a group
# These keep the memory flat where each job has a name or a request of its own.
MOST_GROUPS, MOST_NAMED_REQUESTS, MOST_REQUESTS = 30_000, 30_000, 60_000
OTHER_NAMES = "(others)"
_FAILED = (*MAY_BE_THE_NODES, "OUT_OF_MEMORY", "TIMEOUT", "DEADLINE")
_LONG_OVERDUE = timedelta(days=1)
_without_numbers = functools.lru_cache(maxsize=4096)(functools.partial(re.compile(r"\d+").sub, ""))


@dataclass
class GroupRow:
    """`_used` and `_wasted` are of the `_measured` hours, and None if there are none."""

    key: str
    jobs: int
    failed: int
    cpu_hours: float
    cpu_hours_measured: float
    cpu_hours_used: float | None
    cpu_hours_wasted: float | None
    memory_gb_hours: float
    memory_gb_hours_measured: float
    memory_gb_hours_used: float | None
    memory_gb_hours_wasted: float | None
    gpu_hours: float | None  # None where accounting does not record GPUs
    gpu_hours_measured: float | None
    gpu_hours_used: float | None
    gpu_hours_wasted: float | None
    findings: list[WasteFinding] = field(default_factory=list)


@dataclass
class WasteReport:
    since: str
    until: str
    by: str
    groups: list[GroupRow]
    total: GroupRow
    rules: list[SiteRule] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Hours:
    __slots__ = ("held", "judged", "measured", "used", "wasted")

    def __init__(self) -> None:
        self.held = self.measured = self.judged = self.used = self.wasted = 0.0

    def add(self, amount: Amount, hours: float) -> None:
        self.held += amount.held * hours
        if amount.used is not None:
            self.measured += amount.held * hours
            self.judged += 0 if math.isinf(amount.included) else hours
            self.used += amount.used * hours
            self.wasted += amount.wasted * hours

    def merge(self, other: _Hours, *, is_believed: bool = True) -> None:
        for name in self.__slots__ if is_believed else ("held",):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def figures(self) -> tuple[float, float, float | None, float | None]:
        used = round(self.used, 6) if self.measured else None
        wasted = round(self.wasted, 6) if self.measured and self.judged else None
        return round(self.held, 6), round(self.measured, 6), used, wasted


class _Group:
    __slots__ = ("cpus", "failed", "gib", "gpus", "jobs")

    def __init__(self) -> None:
        self.jobs = self.failed = 0
        self.cpus, self.gib = _Hours(), _Hours()
        self.gpus = defaultdict[str, _Hours](_Hours)  # by partition

    def add(self, use: RunUse, hours: float, *, is_new_job: bool, may_blame: bool = True) -> None:
        self.jobs += is_new_job
        self.failed += may_blame and use.job.state in _FAILED
        self.cpus.add(use.cpus, hours)
        self.gib.add(use.gib, hours)
        if use.gpus.held:
            self.gpus[use.job.partition].add(use.gpus, hours)


class Tally:
    def __init__(self, by: str, *, records_gpus: bool) -> None:
        self.by, self._records_gpus = by, records_gpus
        self.total, self._groups = _Group(), defaultdict[str, _Group](_Group)
        self.has_other_names = self.lacks_capacities = False
        self._similar: dict[tuple[object, ...], SimilarRuns] = {}  # the first two items are the group and the user
        self.runs_not_compared = self.runaways = 0
        self._failures = NodeFailures()

    def add(self, use: RunUse) -> None:
        job, is_new_job = use.job, not use.job.earlier_runs
        self.total.add(use, use.hours, is_new_job=is_new_job)
        self.lacks_capacities |= use.capacity is None
        if job.state == "RUNNING" and job.elapsed and job.time_limit and job.elapsed > job.time_limit + _LONG_OVERDUE:
            self.runaways += 1
        if self.by == "node":
            self._failures.add(job)
            for node in job.nodes:  # accounting does not record how a job was spread
                may_blame = job.failed_node in ("", node)
                self._groups[node].add(use, use.hours / len(job.nodes), is_new_job=True, may_blame=may_blame)
            return
        key = getattr(job, self.by) or ""
        if len(self._groups) >= MOST_GROUPS and key not in self._groups:
            key, self.has_other_names = OTHER_NAMES, True
        self._groups[key].add(use, use.hours, is_new_job=is_new_job)
        self._add_to_similar(key, use)

    def _add_to_similar(self, key: str, use: RunUse) -> None:
        job = use.job
        request = key, job.user, job.partition, len(job.nodes), job.time_limit, use.cpus[:2], use.gib[:2], use.gpus[:2]
        named = (*request, _without_numbers(job.name))
        kind = named if named in self._similar or len(self._similar) < MOST_NAMED_REQUESTS else request
        if kind not in self._similar and len(self._similar) < MOST_REQUESTS:
            self._similar[kind] = SimilarRuns(use)
        if similar := self._similar.get(kind):
            similar.add(use)
        else:
            self.runs_not_compared += 1

    @property
    def similar(self) -> Collection[SimilarRuns]:
        return self._similar.values()

    def partitions_reading_gpus(self) -> set[str]:
        """Slurm records 0 where it cannot read the GPUs, so a 0 counts only in a partition that also shows use."""
        return {partition for partition, hours in self.total.gpus.items() if hours.used}

    def _row(self, key: str, group: _Group, reading_gpus: set[str]) -> GroupRow:
        gpus = _Hours()
        for partition, hours in group.gpus.items():
            gpus.merge(hours, is_believed=partition in reading_gpus)
        of_gpus = gpus.figures() if self._records_gpus or self.total.gpus else (None, None, None, None)
        return GroupRow(key, group.jobs, group.failed, *group.cpus.figures(), *group.gib.figures(), *of_gpus)

    def finish(self, since: datetime, until: datetime) -> WasteReport:
        reading_gpus = self.partitions_reading_gpus()
        rows = {key: self._row(key, group, reading_gpus) for key, group in self._groups.items()}
        total = self._row("", self.total, reading_gpus)
        held = {CPUS: total.cpu_hours, MEMORY: total.memory_gb_hours, GPUS: total.gpu_hours}

        def share(resource: str, hours: float | None) -> float:
            return (hours or 0) / (held[resource] or 1)

        def rank(row: GroupRow) -> tuple[object, ...]:
            wasted = map(share, held, (row.cpu_hours_wasted, row.memory_gb_hours_wasted, row.gpu_hours_wasted))
            return not (self.by == "node" and row.findings), -max(wasted), -row.cpu_hours, row.key

        of_users, days = defaultdict(list), (until - since).total_seconds() / 86400
        for (key, user, *_), similar in self._similar.items():
            of_users[str(key), user].append(similar)
        found = [(key, *one) for (key, _), runs in of_users.items() for one in findings_for(runs, reading_gpus, days)]
        for key, _, _, finding in sorted(found, key=lambda one: (-share(one[1], one[2]), -one[3].jobs)):
            if len(rows[key].findings) < MOST_FINDINGS:
                rows[key].findings.append(finding)
        for node, finding in self._failures.findings():
            if node in rows:
                rows[node].findings.append(finding)
        start, end = (moment.astimezone().isoformat(timespec="seconds") for moment in (since, until))
        return WasteReport(start, end, self.by, sorted(rows.values(), key=rank), total)
