"""The wasteful habits of jobs that one user submits again and again, with the request that would have fitted them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from slurmkit.model.advice import (
    IDLE_MILLICPUS,
    REMARKS,
    SHORTEST_RUN_SECONDS,
    Measurement,
    Suggestion,
    minutes_for,
    suggest,
)
from slurmkit.notation.sizes import MIB, format_bytes
from slurmkit.notation.times import format_duration, format_hours
from slurmkit.usage.totals.report import MEASURE_IT, TIME_MIN
from slurmkit.usage.totals.submission import needs_its_time_limit
from slurmkit.usage.waste.runs import GIB, RunUse

CPUS, MEMORY, GPUS = "CPU", "GiB", "GPU"  # as in "CPU hours"
FAR_TOO_MUCH = 4  # times the most that any of the jobs needed
FEWEST_CPUS, ONE_THREAD = 3, 1.1
LEAST_SPARE_GIB, LEAST_SPARE_SECONDS = 1, 7200
TINY_SECONDS, TINY_JOBS_A_DAY = 60, 100
LEAST_SHARE = 0.05  # of its user's hours, below which it is no habit
_CONDITIONS = ("may_be_bursty", "unseen_crash", "replaces_mem_per_cpu", "counts_in_script")
_IF_BY_TASKS = "If it asks for its CPUs with --ntasks, lower that instead."


@dataclass
class WasteFinding:
    """One item of `findings[]`. `message` and `fix` are written to be sent to the user."""

    kind: str
    message: str
    fix: str
    user: str | None
    jobs: int
    example_job: str
    suggest: dict[str, str] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)  # under which `suggest` holds


class SimilarRuns:
    """The runs of one user with one request and like names. It keeps the most that any of them needed."""

    def __init__(self, first: RunUse) -> None:
        self.first = first._replace(job=first.job.changed(steps=(), submit_line=""))
        self.runs = self.unmeasured = self.tiny = self.seconds = self.peak = 0
        self.hours = self.wasted_cpus = self.wasted_gib = self.wasted_gpus = 0.0
        self.example, self.example_hours = ("", ""), -1.0  # its id and name
        self.example_leader = 0  # the id under which its script is stored
        self.busy = self.busy_gpus = -1.0  # until one is measured
        self.most: float = 0  # bytes that any can have needed; infinite if that is not known
        self.tasks: int | None = 0  # None if they differ
        self.whole: Measurement | None = None  # one that ran from its start to a good end
        self.has_limit_stopped = self.is_divided = self.keeps_time = False

    def add(self, use: RunUse) -> None:
        job, hours, run = use.job, use.hours, use.measurement
        seconds = int(job.elapsed.total_seconds()) if job.elapsed else 0
        self.runs += 1
        self.hours += hours
        self.seconds = max(self.seconds, seconds)
        self.tiny += job.state == "COMPLETED" and seconds < TINY_SECONDS
        # A job that a limit stopped, or that went on from an earlier run, may need all that it asked for.
        self.has_limit_stopped |= job.state in ("TIMEOUT", "OUT_OF_MEMORY") or bool(job.earlier_runs)
        self.keeps_time |= needs_its_time_limit(job.submit_line)
        if (weight := hours if run else 0) > self.example_hours:
            self.example, self.example_hours, self.example_leader = (job.display_id, job.name), weight, job.leading_id
        if run:
            self._add_measured(use, run)
        self.unmeasured += seconds >= SHORTEST_RUN_SECONDS and None in (use.cpus.used, use.gib.used)

    def _add_measured(self, use: RunUse, run: Measurement) -> None:
        self.has_limit_stopped |= run.out_of_memory
        self.is_divided |= run.memory_is_divided
        self.peak = max(self.peak, run.peak_bytes or 0)
        if not run.cut_short:
            self.most = max(self.most, math.inf if run.most_bytes is None else run.most_bytes)
        if run.elapsed_seconds < SHORTEST_RUN_SECONDS:
            return
        self.wasted_cpus += use.cpus.wasted * use.hours
        self.wasted_gib += use.gib.wasted * use.hours
        self.wasted_gpus += use.gpus.wasted * use.hours
        self.busy = max(self.busy, -1 if use.cpus.used is None else use.cpus.used)
        self.busy_gpus = max(self.busy_gpus, -1 if use.gpus.used is None else use.gpus.used)
        self.tasks = run.tasks if self.tasks in (0, run.tasks) else None
        if not run.cut_short and not run.out_of_time:
            self.whole = run

    def worst(self) -> Measurement | None:
        """Imagine one run that needed the most of everything. None if these runs do not show what they need."""
        if not self.whole or self.has_limit_stopped:
            return None
        return self.whole._replace(
            elapsed_seconds=self.seconds,
            peak_bytes=self.peak or None,
            most_bytes=None if math.isinf(self.most) else int(self.most),
            tasks=self.tasks,
            cpu_milliseconds=round(1000 * self.busy * self.seconds) if self.busy >= 0 else None,
            memory_is_divided=self.is_divided,
        )


class Habit(NamedTuple):
    kind: str
    resource: str
    hours: float  # of that resource, by which habits are ranked
    story: str  # follows "N jobs, such as ..., "
    fix: str
    option: str = ""  # of a suggestion, without which that does not end this habit
    is_waste: bool = True  # whether those hours were unused, or only held
    suggest: dict[str, str] | None = None  # in place of the usual one


def _cpu_habits(runs: SimilarRuns) -> Iterator[Habit]:
    asked, busy = runs.first.cpus.asked, runs.busy
    if busy < 0 or asked < FEWEST_CPUS or runs.first.gpus.asked:  # a GPU's CPUs are of no use to others
        return
    story = f"asked for {asked:g} CPUs, and kept at most {busy:.1f} busy on average"
    if IDLE_MILLICPUS / 1000 <= busy <= ONE_THREAD:
        fix = "The program seems to be serial, so ask for one task of one CPU."
        yield Habit("serial", CPUS, runs.wasted_cpus, story, fix, "cpus-per-task")
    elif FAR_TOO_MUCH * busy <= asked:
        yield Habit("idle_cpus", CPUS, runs.wasted_cpus, story, "Ask for fewer CPUs.", "cpus-per-task")


def _gpu_habits(runs: SimilarRuns) -> Iterator[Habit]:
    asked, busy = runs.first.gpus.asked, runs.busy_gpus
    if asked and busy == 0:
        fix = "Ask for no GPU, or find out why the program does not use it."
        yield Habit("idle_gpus", GPUS, runs.wasted_gpus, "asked for GPUs, and no sample saw one in use", fix)
    elif asked > 1 and 0 < busy <= 1:
        story = f"asked for {asked:g} GPUs, and no sample saw more than one GPU's worth of work"
        yield Habit("unused_gpus", GPUS, runs.wasted_gpus, story, "Ask for one GPU, if the work fits in its memory.")


def _request_habits(runs: SimilarRuns, worst: Measurement) -> Iterator[Habit]:
    gib, nodes = runs.first.gib, len(runs.first.job.nodes)
    needed = runs.peak * nodes / GIB
    if runs.peak and gib.asked >= max(FAR_TOO_MUCH * needed, max(needed, gib.included) + LEAST_SPARE_GIB):
        asked, peak = format_bytes(round(gib.asked * GIB / nodes)), format_bytes(runs.peak)
        story = f"asked for {asked} of memory on a node, and the highest figure in accounting is {peak}"
        fix = "Ask for less memory." if worst.most_bytes else f"Accounting's samples can miss a peak. {MEASURE_IT}"
        yield Habit("too_much_memory", MEMORY, runs.wasted_gib, story, fix, "mem")
    enough, limit = 60 * minutes_for(worst), worst.limit_seconds or 0
    if not runs.keeps_time and limit >= max(FAR_TOO_MUCH * enough, enough + LEAST_SPARE_SECONDS):
        asked, longest = (format_duration(timedelta(seconds=seconds)) for seconds in (limit, runs.seconds))
        story, fix = f"asked for {asked}, and took at most {longest}", "With less time, a job can start sooner."
        yield Habit("too_much_time", CPUS, runs.hours * runs.first.cpus.held, story, fix, "time", is_waste=False)


def _scattering(runs: SimilarRuns) -> Iterator[Habit]:
    first, nodes = runs.first, len(runs.first.job.nodes)
    if not (has := first.capacity) or first.job.requested.nodes < nodes or first.cpus.held >= has.cpus:
        return  # Slurm chose the nodes, or gave all of each
    if 2 * (enough := has.fewest_nodes(nodes, first.cpus.held, first.gib.held, first.gpus.asked)) <= nodes:
        story = f"asked for {nodes} nodes, and would have fitted on {enough}"
        fix = "Ask for fewer nodes, and raise what is asked for each node to match."
        held, request = runs.hours * first.cpus.held, {"nodes": str(enough)}
        yield Habit("scattered", CPUS, held, story, fix, is_waste=False, suggest=request)


def habits_of(runs: SimilarRuns, *, reads_gpus: bool) -> Iterator[Habit]:
    yield from _cpu_habits(runs)
    yield from _gpu_habits(runs) if reads_gpus else ()
    if worst := runs.worst():
        yield from _request_habits(runs, worst)
    if runs.whole:
        yield from _scattering(runs)


def _jobs(count: int, example: tuple[str, str]) -> str:
    named = f"{example[0]} ({example[1]})" if example[1] else example[0]
    return f"Job {named}" if count == 1 else f"{count:,} jobs, such as {named},"


def _suggestion(habit: Habit, runs: SimilarRuns) -> Suggestion:
    """Return the request that would have fitted the runs, if that ends the habit."""
    if not habit.option or not (worst := runs.worst()):
        return Suggestion()
    found = suggest(worst)
    found = found._replace(minutes=None) if runs.keeps_time else found
    keeps_memory = (found.mib or 0) * MIB >= (worst.memory_bytes or 0)
    return found if habit.option in found.options() and not (habit.option == "mem" and keeps_memory) else Suggestion()


def _finding(having: list[tuple[Habit, SimilarRuns]]) -> WasteFinding:
    """Tell of the runs in which a habit cost most, and count the others."""
    habit, runs = max(having, key=lambda pair: pair[0].hours)
    count, hours = sum(one.runs for _, one in having), sum(one.hours for one, _ in having)
    amount = f"{format_hours(hours)} {habit.resource} hours"
    subject = "That" if count == runs.runs else f"In all, {count:,} such jobs"
    cost = f"{subject} left {amount} unused." if habit.is_waste else f"{subject} took {amount}."
    suggestion = _suggestion(habit, runs)
    conditions = [REMARKS[remark] for remark in _CONDITIONS if remark in suggestion.remarks]
    conditions += [_IF_BY_TASKS] if suggestion.cpus_per_task and runs.tasks == 1 else []
    conditions += [REMARKS["unknown_signal"], TIME_MIN] if suggestion.minutes else []
    if runs.unmeasured and habit.is_waste:
        conditions.append(f"Accounting has no whole figures of {runs.unmeasured:,} of these jobs, which may need more.")
    return WasteFinding(
        habit.kind,
        f"{_jobs(runs.runs, runs.example)} {habit.story}. {cost}",
        habit.fix,
        runs.first.job.user,
        count,
        runs.example[0],
        habit.suggest or suggestion.options(),
        conditions,
    )


def _flood(of_user: Collection[SimilarRuns], days: float) -> Iterator[WasteFinding]:
    if (count := sum(runs.tiny for runs in of_user)) >= TINY_JOBS_A_DAY * max(days, 1):
        most = max(of_user, key=lambda runs: runs.tiny)
        message = f"{_jobs(count, most.example)} each completed in under a minute, which burdens the scheduler."
        fix = "Put their commands in a file, and run it in one job with `slurmkit run`."
        yield WasteFinding("tiny_jobs", message, fix, most.first.job.user, count, most.example[0])


def findings_for(
    of_user: Collection[SimilarRuns], reading_gpus: Collection[str], days: float
) -> Iterable[tuple[str, float, WasteFinding]]:
    """Yield each of one user's habits, after the resource and the hours of it that it wasted.

    `reading_gpus` are the partitions in which Slurm is known to read the use of GPUs.
    """
    held = {
        CPUS: sum(runs.hours * runs.first.cpus.held for runs in of_user),
        MEMORY: sum(runs.hours * runs.first.gib.held for runs in of_user),
        GPUS: sum(runs.hours * runs.first.gpus.held for runs in of_user),
    }
    by_kind: dict[str, list[tuple[Habit, SimilarRuns]]] = {}
    for runs in of_user:
        for habit in habits_of(runs, reads_gpus=runs.first.job.partition in reading_gpus):
            by_kind.setdefault(habit.kind, []).append((habit, runs))
    for having in by_kind.values():
        first, hours = having[0][0], sum(habit.hours for habit, _ in having)
        if hours > LEAST_SHARE * held[first.resource]:
            yield first.resource, hours * first.is_waste, _finding(having)
    yield from ((CPUS, 0, finding) for finding in _flood(of_user, days))
