"""When a run ends, and whether it has earned another. A run is the time from a job's start to its requeue."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from slurmkit.errors import UNFINISHED, RequeueError

if TYPE_CHECKING:
    from slurmkit.model.job import Job

MOST_UNFINISHED_RUNS = 5  # in a row, in which tasks only said that they had more to do
LATE_SHARE, LATE_SECONDS = 0.1, 30.0  # of a job's time; a program that starts past both may get more in the next run


class Margins(NamedTuple):
    """In seconds before the job's end."""

    warning: float
    requeue: float


def margins_of(limit_seconds: float) -> Margins:
    return Margins(min(max(limit_seconds / 6, 10.0), 150.0), min(max(limit_seconds / 12, 5.0), 30.0))


def may_get_more_time(job: Job) -> bool:
    """Tell whether a program that starts now could have much longer in the job's next run."""
    limit, elapsed = (time.total_seconds() if time else 0.0 for time in (job.time_limit, job.elapsed))
    return bool(job.min_time) or elapsed > max(LATE_SHARE * limit, LATE_SECONDS)


class Tally(NamedTuple):
    """A run's tasks."""

    done: int = 0
    reused: int = 0  # of those, from earlier runs
    left: int = 0
    unfinished: int = 0  # of those, that exited with 75

    def plus(self, other: Tally) -> Tally:
        return Tally(*map(sum, zip(self, other)))


class Mark(NamedTuple):
    """How far a job has got: its last run that made progress, and how many have made none since."""

    done: int
    reused: int
    stalls: int = 0


def next_mark(tally: Tally, mark: Mark | None, may_get_more: bool, noun: str) -> Mark:
    """Return the mark for the next run, or raise RequeueError if that run would get no further than this one.

    New results alone are no progress, since tasks whose arguments change from run to run store some in every run.
    """
    mark = mark or Mark(tally.reused, tally.reused)
    has_built_on_it = tally.reused > mark.reused or mark.done == mark.reused
    if tally.done > mark.done and has_built_on_it:
        return Mark(tally.done, tally.reused)
    if mark.stalls < (MOST_UNFINISHED_RUNS if tally.unfinished else int(may_get_more)):
        return mark._replace(stalls=mark.stalls + 1)
    if tally.unfinished:
        raise RequeueError(
            f"no {noun} has finished in {mark.stalls + 1} runs in a row, though some exited with {UNFINISHED}. "
            "If they are getting further, submit the job again, or give it a longer --time"
        )
    if tally.done > tally.reused:
        raise RequeueError(
            f"this run reused {tally.reused} of the {mark.done} results that the run before it had, and got no "
            f"further. Keep the journal where every node sees it, and make each {noun} the same in every run: "
            "no time, fresh seed or temporary name in it, and no edit while the job waits. If tasks ran again because "
            "something changed, an earlier line says what"
        )
    if not tally.left:
        raise RequeueError(
            f"every {noun} so far came from the journal, and the script's own work took the rest of the time. "
            "Give the job a longer --time, or move that work into tasks"
        )
    raise RequeueError(
        f"no {noun} finished in this run, so none would in the next. Give the job a longer --time, split the {noun}s, "
        f"or have each save its state on SIGUSR1 and exit with {UNFINISHED}"
    )
