"""The rule with which a site could end a habit that comes from a partition's own default."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from slurmkit.model.advice import Measurement, mib_for, minutes_for
from slurmkit.model.defaults import ClusterDefaults
from slurmkit.notation.sizes import format_slurm_memory
from slurmkit.notation.times import format_duration
from slurmkit.usage.waste.habits import SimilarRuns, habits_of

FEWEST_USERS = 2  # who make a habit common


@dataclass
class SiteRule:
    """One item of `rules[]`. The fields from `replayed_since` are `policy replay`'s, and None if it could not run."""

    name: str
    kind: str  # of the habit
    partition: str
    users: int  # whose habit it would end
    toml: str
    replayed_since: str | None = None
    changed: int | None = None
    would_fail: int | None = None
    may_fail: int | None = None
    reserved_cpu_hours_saved: float | None = None
    memory_gb_hours_saved: float | None = None


def _rule(kind: str, option: str, value: str, partition: str, halved: Iterable[SimilarRuns]) -> SiteRule:
    """`halved` are the runs that would get at most half of what they had."""
    having = (runs for runs in halved if any(habit.kind == kind for habit in habits_of(runs, reads_gpus=False)))
    name = f"default_{option.partition('-')[0]}_in_{re.sub('[^a-z0-9]', '_', partition.lower())}"
    when = json.dumps(f"partition == {partition!r}", ensure_ascii=False)  # TOML quotes text as JSON does
    toml = f'[[rules]]\nname = "{name}"\nwhen = {when}\ndefault = {{ {option} = "{value}" }}\n'
    return SiteRule(name, kind, partition, len({runs.first.job.user for runs in having}), toml)


def _shorter_time(partition: str, takers: Sequence[SimilarRuns]) -> SiteRule:
    limit = timedelta(minutes=minutes_for(Measurement(max(runs.seconds for runs in takers))))
    halved = [runs for runs in takers if 2 * limit <= (runs.first.job.time_limit or limit)]
    is_needed = any(runs.keeps_time for runs in takers)
    return _rule("too_much_time", "time", format_duration(limit), partition, () if is_needed else halved)


def _mib_per_cpu(runs: SimilarRuns) -> int:
    """Return what the runs needed for each CPU, or what goes with a CPU if that is more."""
    first, nodes = runs.first, len(runs.first.job.nodes)
    if runs.has_limit_stopped or math.isinf(first.gib.included):
        return math.ceil(1024 * first.gib.asked / first.cpus.held)
    needed = mib_for(runs.peak if math.isinf(runs.most) else max(runs.peak, int(runs.most))) * nodes
    return max(math.ceil(needed / first.cpus.held), int(1024 * first.gib.included / first.cpus.held))


def _less_memory(partition: str, takers: Sequence[SimilarRuns]) -> SiteRule:
    mib = max(map(_mib_per_cpu, takers))
    halved = [runs for runs in takers if 2 * mib * runs.first.cpus.held <= 1024 * runs.first.gib.asked]
    return _rule("too_much_memory", "mem-per-cpu", format_slurm_memory(mib), partition, halved)


def site_rules(similar: Iterable[SimilarRuns], defaults: ClusterDefaults) -> Iterator[SiteRule]:
    """Yield each lower default that would end a common habit, and would have fitted every job that took the old one."""
    by_partition: dict[str, list[SimilarRuns]] = {}
    for runs in similar:
        if runs.first.job.partition in defaults.partitions and runs.first.cpus.held:
            by_partition.setdefault(runs.first.job.partition, []).append(runs)
    for partition, of_partition in sorted(by_partition.items()):
        for took_default, lower in ((defaults.is_time, _shorter_time), (defaults.may_be_memory, _less_memory)):
            takers = [runs for runs in of_partition if took_default(runs.first.job)]
            if takers and (rule := lower(partition, takers)).users >= FEWEST_USERS:
                yield rule
