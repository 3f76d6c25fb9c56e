"""What a job that completed would not have held, under the time or memory that a rule gave it."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from slurmkit.model.defaults import ClusterDefaults
from slurmkit.model.job import Job
from slurmkit.site.replay.would_fail import Request, lowers_memory, new_memory, new_time_limit, times_granted

_HOUR = timedelta(hours=1)


class Saving(NamedTuple):
    """Each is below 0 if the rule gives more."""

    rule: str
    reserved_cpu_hours: float = 0  # for which the scheduler plans, whether or not the job takes them
    memory_gb_hours: float = 0


def savings(request: Request, run: Job, defaults: ClusterDefaults) -> Iterator[Saving]:
    granted = run.granted.tres
    rule, limit = new_time_limit(request, run, defaults)
    if rule and limit and run.time_limit:
        yield Saving(rule, reserved_cpu_hours=(run.time_limit - limit) / _HOUR * granted.get("cpu", 0))
    if (rule := request.rule_for_memory()) and lowers_memory(request, run, defaults) and run.elapsed:
        option, mib = new_memory(request, defaults)
        count, is_a_guess = times_granted(option, request, run)
        if granted.get("mem") and not is_a_guess:
            yield Saving(rule, memory_gb_hours=(granted["mem"] - mib * count) / 1024 * (run.elapsed / _HOUR))
