"""The answer for one job, and for many: the spread of what they used, and one request that would have fitted them all.

These records are `slurmkit usage --json`, where None is unknown.
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slurmkit.model.advice import (
    CONDITIONS,
    REMARKS,
    UNSEEN_FILES,
    Measurement,
    Suggestion,
    may_lower,
    mib_for,
    minutes_for,
    suggest,
)
from slurmkit.model.job import ON_NODES, Job
from slurmkit.notation.job_ids import task_ids_of
from slurmkit.notation.sizes import MIB
from slurmkit.plain_data import plain_data
from slurmkit.usage.live.gpus import GpuRow

# Where the figures come from.
CGROUP, NODES, ACCOUNTING, CONTROLLER = "cgroup", "nodes", "accounting", "controller"
_REPLACES_CPUS_PER_GPU = "If it has --cpus-per-gpu, --cpus-per-task takes its place."
TRAP_LINE = '`eval "$(slurmkit usage --trap)"`'
MEASURE_IT = f"To measure it, put {TRAP_LINE} in the script."
ONLY_SAMPLES = f"Accounting's samples can miss short peaks and /dev/shm, so --mem is not lowered. {MEASURE_IT}"
UNREAD = "There are too many jobs to read each one's output, so the longest were not searched for a crash."
SITES_SIGNAL = (
    "This --time is not certain, as a plugin of the site may add a --signal. If so, add its lead and a minute."
)
SRUNS_REQUEST = "An srun with its own --mem or -c fails if the job has less, so lower those too."
SHELLS_SIGNAL = "If the submitting shell set a --signal, as by SBATCH_SIGNAL, add its lead and a minute to --time."
TIME_MIN = "sbatch refuses a --time below the job's --time-min, so lower that too."
UNREAD_SCRIPT = "Its script could not be read, so this holds only if it waited for its background commands."
_CPUS, _MEMORY, _TIME, _LESS = "cpus", "memory", "time", "less"  # what advice can have; the last is less of anything
# A remark goes with advice that has one of the things that it is about. With none, it goes with any.
_ABOUT = {
    REMARKS["may_be_bursty"]: {_CPUS},
    REMARKS["divided_memory"]: set(),
    ONLY_SAMPLES: set(),
    UNREAD: set(),
    REMARKS["counts_in_script"]: {_CPUS, _MEMORY},
    _REPLACES_CPUS_PER_GPU: {_CPUS},
    UNSEEN_FILES: {_MEMORY},
    SRUNS_REQUEST: {_CPUS, _MEMORY},
    UNREAD_SCRIPT: {_LESS},
    SITES_SIGNAL: {_TIME},
    SHELLS_SIGNAL: {_TIME},
    TIME_MIN: {_TIME},
    REMARKS["unseen_crash"]: {_LESS},
    REMARKS["replaces_mem_per_cpu"]: {_MEMORY},
    REMARKS["unknown_signal"]: {_TIME},
}
_OF_SUBMISSION = (SITES_SIGNAL, SHELLS_SIGNAL, TIME_MIN, SRUNS_REQUEST, UNREAD_SCRIPT)
ALL_CONDITIONS = (*CONDITIONS, REMARKS["may_be_bursty"], *_OF_SUBMISSION)
_SINGLED_OUT = {  # of many jobs
    "idle": "ran out of time while idle",
    "impossible": "show an impossible figure",
    "restarted": "may have done only a part of their work",
}
_SHOWN_LAST = "may_be_bursty unseen_crash replaces_mem_per_cpu counts_in_script unknown_signal no_change".split()


class NodeTotals(NamedTuple):
    node: str
    cpus: int | None
    cpu_seconds: float | None
    memory_bytes: int | None
    peak_memory_bytes: int | None


@dataclass
class Totals:
    job_id: int
    display_id: str
    name: str | None
    user: str | None
    state: str | None
    source: str
    nodes: int
    cpus: int | None
    gpus: int | None
    elapsed_seconds: int | None
    time_limit_seconds: int | None
    memory_bytes: int | None  # this and the next three are for the fullest node
    peak_memory_bytes: int | None = None
    peak_memory_at_most_bytes: int | None = None
    cache_bytes: int | None = None
    cpu_seconds: float | None = None
    by_node: list[NodeTotals] = field(default_factory=list)
    gpu_use: list[GpuRow] = field(default_factory=list)
    measured: dict[str, str] = field(default_factory=dict)  # how, for cpu and memory
    suggest: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # the most important first
    details: list[str] = field(default_factory=list)  # remarks that may not apply to it
    cluster: str | None = None  # None for this machine's own
    peak_gpu_utilization_percent: float | None = None  # from accounting, of all its GPUs together
    cpu_is_lower_bound: bool = False  # as no cgroup counted the steps that have ended

    def to_dict(self) -> dict[str, Any]:
        return dict(plain_data(self))

    @property
    def busy_cpus(self) -> float | None:
        """The CPUs that it kept busy on average."""
        if self.cpu_seconds is None or not self.elapsed_seconds:
            return None
        return self.cpu_seconds / self.elapsed_seconds


class Measured(NamedTuple):
    totals: Totals
    run: Measurement | None  # what a suggestion rests on; None for a job that has not shown its need yet
    caveats: Sequence[str] = ()  # why less is lowered than its figures suggest
    job: Job | None = None  # the controller's record, where that was read
    recorded: Job | None = None  # accounting's
    script: str = ""  # where that was read
    conditions: Sequence[str] = ()  # of its submission, each shown if the advice has an option that it is about
    withheld: str = ""  # why its run counts as cut short, although nothing is known to have failed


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
    details: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dict(plain_data(self))


class _Advised(NamedTuple):
    run: Measurement
    suggestion: Suggestion
    nodes: int
    display_id: str


def _is_unfinished(run: Measurement) -> bool:
    return run.cut_short or run.out_of_memory or run.out_of_time


def _going_with(requests: Sequence[Suggestion], notes: Iterable[str], *, lowers: bool) -> list[str]:
    """Return those of the notes that hold for these requests, which may ask for less than a job had if `lowers`."""
    has = {
        _CPUS: any(one.cpus_per_task for one in requests),
        _MEMORY: any(one.mib for one in requests),
        _TIME: any(one.minutes for one in requests),
        _LESS: lowers and any(one.options() for one in requests),
    }
    return [note for note in notes if not _ABOUT[note] or any(has[what] for what in _ABOUT[note])]


def advise(measured: Measured) -> Suggestion:
    """Return the job's suggestion, and put it in its totals too."""
    totals, run = measured.totals, measured.run
    suggestion = suggest(run) if run else Suggestion()
    totals.suggest = suggestion.options()
    first = [REMARKS[remark] for remark in suggestion.remarks if remark not in _SHOWN_LAST]
    if measured.withheld:
        first = [measured.withheld if note == REMARKS["cut_short"] else note for note in first]
    last = [REMARKS[remark] for remark in suggestion.remarks if remark in _SHOWN_LAST]
    lowers = bool(run and may_lower(run))
    has_less_memory = run and suggestion.mib and suggestion.mib * MIB < (run.memory_bytes or 0)
    change = suggestion if has_less_memory else suggestion._replace(mib=None)  # more memory needs no such warning
    last += _going_with([change], [*measured.conditions, UNSEEN_FILES], lowers=lowers)
    if totals.source == ACCOUNTING and totals.gpus != 0:  # it does not record that option
        totals.details += _going_with([change], [_REPLACES_CPUS_PER_GPU], lowers=lowers)
    if lowers:
        totals.notes += [*first, *measured.caveats]
    else:
        totals.notes[:0] = first
        totals.details += measured.caveats
    totals.notes += [note for note in last if note not in totals.details]
    return suggestion


def _spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(len(known), min(known), statistics.median(known), max(known)) if known else None


def _needed(job: _Advised) -> tuple[int | None, int | None, int | None]:
    """Return CPUs for each task, MiB and minutes: what it is advised, or else what it had.

    None if that is not known.
    """
    run, suggestion = job.run, job.suggestion
    # Of several nodes only the mean grant is known, and the fullest may have had more.
    had_mib = run.memory_bytes // MIB if run.memory_bytes and job.nodes == 1 and not run.memory_is_divided else None
    had_minutes = run.limit_seconds and run.limit_seconds // 60
    return suggestion.cpus_per_task or run.cpus_per_task, suggestion.mib or had_mib, suggestion.minutes or had_minutes


def _fits_all(jobs: Sequence[_Advised], running_seconds: int) -> Suggestion:
    """A run that was too short to tell decides nothing, but what any was seen to use must fit."""
    telling = [job for job in jobs if "too_short" not in job.suggestion.remarks]
    if not telling:
        return Suggestion()
    cpus, mib, minutes = (max(filter(None, each)) if all(each) else None for each in zip(*map(_needed, telling)))
    short = (job for job in jobs if "too_short" in job.suggestion.remarks)
    # Where a short run's need is not known, only what it had is sure to do.
    of_short = [mib_for(job.run.most_bytes) if job.run.most_bytes else _needed(job)[1] for job in short]
    mib = max(filter(None, [mib, *of_short])) if mib and all(of_short) else None
    if mib:
        peak = max(job.run.peak_bytes or 0 for job in jobs)
        mib = mib_for(peak) if peak > mib * MIB else mib
    if minutes and running_seconds:
        lead = max(job.run.signal_seconds or 0 for job in jobs)
        minutes = max(minutes, minutes_for(Measurement(running_seconds, signal_seconds=lead)))
    # Where a job's tasks are a guess, so is the count that it had. Only a count that some job was advised is safe.
    is_advised = cpus in {job.suggestion.cpus_per_task for job in telling}
    is_alike = len({(job.run.tasks, job.run.cpus_per_task) for job in telling}) == 1
    # Without --mem, memory that was granted by the CPU would shrink along with the CPUs.
    return Suggestion(cpus if is_advised and is_alike and mib else None, mib, minutes)


def _remarks_on_request(requests: Sequence[Suggestion], given: set[str]) -> list[str]:
    """Return those of the jobs' own remarks that still hold for a common request."""
    return _going_with(requests, [note for note in _ABOUT if note in given], lowers=True)


def summarize(jobs: Sequence[Measured], *, as_one_kind: bool = True) -> Group:
    """Jobs that the user did not pick `as_one_kind` get no common request."""
    suggestions = [advise(job) for job in jobs]
    totals, ran = [job.totals for job in jobs], [job.totals for job in jobs if job.run]
    ended = [
        _Advised(job.run, found, job.totals.nodes, job.totals.display_id)
        for job, found in zip(jobs, suggestions)
        if as_one_kind and job.run and "+" not in job.totals.display_id
    ]
    completed = [job for job in ended if not _is_unfinished(job.run)]
    spread = {
        "busy_cpus": _spread(None if job.busy_cpus is None else round(job.busy_cpus, 2) for job in ran),
        "peak_memory_bytes": _spread(job.peak_memory_bytes for job in ran),
        "elapsed_seconds": _spread(job.elapsed_seconds for job in ran),
    }
    running = max((job.elapsed_seconds or 0 for job in totals if job.state in ON_NODES), default=0)
    for_all, for_completed = _fits_all(ended, running), _fits_all(completed, 0)
    notes = []
    if not as_one_kind:
        unmeasured = next((job.notes[:1] for job in totals if job.source == CONTROLLER and job.measured), None)
        notes += unmeasured or ["`slurmkit usage JOB` has the advice for one job, and --since lists more."]
    for remark, what in _SINGLED_OUT.items():
        if which := [job.display_id for job, found in zip(totals, suggestions) if remark in found.remarks]:
            notes.append(f"{len(which):,} of them {what}, such as {which[0]}. Ask about that one alone.")
    if as_one_kind and (component := next((job.display_id for job in totals if "+" in job.display_id), None)):
        notes.append(f"No request covers a heterogeneous job. Name a component, such as {component}, for its advice.")
    if ended and all(job.suggestion.remarks == ("too_short",) for job in ended):
        notes.append("Each ran too briefly to tell what it needs.")
    if unfinished := [job.display_id for job in ended if _is_unfinished(job.run)]:
        some = f"{len(unfinished):,} of them, such as {unfinished[0]}"
        what = "the job, a step or a command failed or was stopped"
        if any(job.withheld for job in jobs):
            what = "work may have been left in the background, or have failed"
        notes.append(f"In {some}, {what}, so the need is not known.")
    if as_one_kind and len(ran) < len(jobs):
        notes.append(
            "Jobs that still run, never started or were not measured are not in the spread, and may need more."
        )
    if as_one_kind and len({job.name for job in ran}) > 1:
        notes.append("These jobs have several names, so they may do different work. With --since, --name picks one.")
    requests = for_all, for_completed
    given = {note for job in totals for note in job.notes}
    if any(job.run.memory_is_per_cpu for job in ended):  # even if that job was advised no --mem
        given.add(REMARKS["replaces_mem_per_cpu"])
    notes += _remarks_on_request(requests, given) if as_one_kind else []
    details = _remarks_on_request(requests, {note for job in totals for note in job.details} - {*notes})
    states = Counter[str]()
    with_own_row = {job.display_id for job in totals}
    for job in totals:  # the tasks of an array that have not started share one row, which may name others too
        array, is_range, _ = job.display_id.partition("_[")
        count = sum(f"{array}_{task}" not in with_own_row for task in task_ids_of(job.display_id)) if is_range else 1
        states[job.state or "UNKNOWN"] += count
    return Group(totals, dict(states.most_common()), spread, for_all.options(), for_completed.options(), notes, details)
