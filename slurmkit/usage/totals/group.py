"""Many jobs at once: the spread of what they used, and one request that would have fitted them all."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slurmkit.notation.sizes import MIB
from slurmkit.sizing.suggestion import REMARKS, Run, Suggestion, mib_for, suggest
from slurmkit.usage.totals.record import Measured, Totals


class Spread(NamedTuple):
    jobs: int  # those for which it is known
    least: float
    median: float
    most: float


@dataclass
class Group:
    jobs: list[Totals]
    states: dict[str, int]
    spread: dict[str, Spread | None]
    suggest: dict[str, str]
    suggest_for_completed: dict[str, str]
    notes: list[str]


class _Advised(NamedTuple):
    run: Run
    suggestion: Suggestion
    nodes: int


def advise(measured: Measured) -> Suggestion:
    """Puts the job's own suggestion in its totals too."""
    suggestion = suggest(measured.run) if measured.run else Suggestion()
    measured.totals.suggest = suggestion.options()
    measured.totals.notes += [REMARKS[remark] for remark in suggestion.remarks]
    return suggestion


def _spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(len(known), min(known), statistics.median(known), max(known)) if known else None


def _needed(job: _Advised) -> tuple[int | None, int | None, int | None]:
    """CPUs for each task, MiB and minutes: what it is advised, or else what it had. None if that is not known."""
    run, suggestion = job.run, job.suggestion
    # Of several nodes only the mean grant is known, and the fullest may have had more.
    had_mib = run.memory_bytes // MIB if run.memory_bytes and job.nodes == 1 else None
    had_minutes = run.limit_seconds and run.limit_seconds // 60
    return suggestion.cpus_per_task or run.cpus_per_task, suggestion.mib or had_mib, suggestion.minutes or had_minutes


def _fits_all(jobs: Sequence[_Advised]) -> Suggestion:
    """A run that was too short to tell decides nothing, but what it was seen to use must fit."""
    telling = [job for job in jobs if "too_short" not in job.suggestion.remarks]
    if not telling:
        return Suggestion()
    cpus, mib, minutes = (max(filter(None, each)) if all(each) else None for each in zip(*map(_needed, telling)))
    short_peaks = (job.run.most_bytes or 0 for job in jobs if "too_short" in job.suggestion.remarks)
    if mib and (peak := max(short_peaks, default=0)):
        mib = max(mib, mib_for(peak))
    # Where a job's tasks are a guess, so is the count that it had. Only a count that some job was advised is safe.
    is_advised = cpus in {job.suggestion.cpus_per_task for job in telling}
    is_alike = len({(job.run.tasks, job.run.cpus_per_task) for job in telling}) == 1
    return Suggestion(cpus if is_advised and is_alike else None, mib, minutes)


def summarize(jobs: Sequence[Measured]) -> Group:
    suggestions = [advise(job) for job in jobs]
    ended = [_Advised(job.run, found, job.totals.nodes) for job, found in zip(jobs, suggestions) if job.run]
    completed = [job for job in ended if not (job.run.cut_short or job.run.out_of_memory or job.run.out_of_time)]
    ran = [job.totals for job in jobs if job.run]
    spread = {
        "busy_cpus": _spread(None if job.busy_cpus is None else round(job.busy_cpus, 2) for job in ran),
        "peak_memory_bytes": _spread(job.peak_memory_bytes for job in ran),
        "elapsed_seconds": _spread(job.elapsed_seconds for job in ran),
    }
    is_heterogeneous = any("+" in job.totals.display_id for job in jobs)
    for_all, for_completed = (Suggestion() if is_heterogeneous else _fits_all(some) for some in (ended, completed))
    remarks = {remark for job in ended for remark in job.suggestion.remarks}
    notes = []
    if is_heterogeneous:
        notes.append("A heterogeneous job's components share no request. Name one, such as 1234+1, for its advice.")
    elif ended and remarks == {"too_short"}:
        notes.append("Each ran too briefly to tell what it needs.")
    if len(completed) < len(ended):
        notes.append(f"{len(ended) - len(completed):,} failed or were stopped, so what those need is not known.")
    if len(ended) < len(jobs):
        notes.append("Jobs that are running or never started are left out of the spread and the request.")
    if len({job.name for job in ran}) > 1:
        notes.append("These jobs have several names, so they may do different work. With --since, --name picks one.")
    if for_all.cpus_per_task or for_completed.cpus_per_task:
        notes += [REMARKS[remark] for remark in ("may_be_bursty", "counts_in_script") if remark in remarks]
    if (for_all.mib or for_completed.mib) and "replaces_mem_per_cpu" in remarks:
        notes.append(REMARKS["replaces_mem_per_cpu"])
    states = Counter(job.totals.state or "UNKNOWN" for job in jobs)
    totals = [job.totals for job in jobs]
    return Group(totals, dict(states.most_common()), spread, for_all.options(), for_completed.options(), notes)
