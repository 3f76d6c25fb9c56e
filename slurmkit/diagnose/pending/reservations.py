"""Reservations that keep a job off its nodes, and the one that it asks to run in."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.commands import shorten, update
from slurmkit.diagnose.pending.wait import Wait, is_foreseeable
from slurmkit.model.job import Job
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.model.resources import Reservation

_TIME_TO_START = timedelta(minutes=2)  # left for the user to type the command, and for Slurm to act on it
# The longest time from one start of a reservation to the next.
_PERIODS = {
    "HOURLY": timedelta(hours=1),
    "DAILY": timedelta(days=1),
    "WEEKDAY": timedelta(days=3),
    "WEEKEND": timedelta(days=6),
    "WEEKLY": timedelta(days=7),
}


def in_the_way(
    job: Job, reservations: Sequence[Reservation], nodes: Collection[str], now: datetime
) -> list[Reservation]:
    """Return the reservations on `nodes` that the job would run into if it started now, soonest first."""
    return [
        one
        for one in reservations
        if one.name not in job.reservation.split(",")
        and one.has_whole_nodes
        and one.end > now
        and (not job.least_time or one.start < now + job.least_time)
        and not one.nodes.isdisjoint(nodes)
    ]


def describe(reservation: Reservation, now: datetime) -> str:
    title = "the maintenance reservation" if "MAINT" in reservation.flags else "reservation"
    if reservation.start > now:
        return f"{title} {reservation.name}, which starts at {words.moment(reservation.start, now)}"
    until = f"until {words.moment(reservation.end, now)}" if is_foreseeable(reservation.end, now) else "with no end"
    return f"{title} {reservation.name}, {until}"


def ways_around(job: Job, reservation: Reservation, now: datetime) -> list[NextStep]:
    steps = []
    if (minutes := (reservation.start - now - _TIME_TO_START) // timedelta(minutes=1)) > 0:
        steps.append(Next.END_BEFORE(command=shorten(job, minutes)))
    is_long_enough = job.least_time and job.least_time <= reservation.end - max(reservation.start, now)
    if is_long_enough and (job.user in reservation.users or job.account in reservation.accounts):
        steps.append(Next.USE_RESERVATION(command=update(job.display_id, f"Reservation={reservation.name}")))
    return steps


def _longest_gap(reservation: Reservation) -> timedelta | None:
    """Return the longest gap between two times of a reservation that repeats."""
    period = next((period for flag, period in _PERIODS.items() if flag in reservation.flags), None)
    return period and max(period - (reservation.end - reservation.start), timedelta())


def judge_blocked(job: Job, reservation: Reservation, now: datetime, *, fits_outside: bool) -> Wait:
    """Explain a job that would fit but for another's reservation. `fits_outside` is about nodes, busy or not."""
    if reservation.start > now:
        limit = f"time limit of {words.span(job.least_time)}" if job.least_time else "unlimited time"
        because = f"its {limit} runs into {describe(reservation, now)}"
    else:
        because = f"the nodes that it needs are in {describe(reservation, now)}"
    kind = "unavailable_nodes" if "MAINT" in reservation.flags else "reservation"
    gap, steps = _longest_gap(reservation), ways_around(job, reservation, now)
    if gap is not None and (job.least_time or timedelta.max) > gap:
        because += f". That reservation repeats, with gaps of at most {words.span(gap)}"
        outlook = "It can start when other nodes are free." if fits_outside else ""
        verdict = Wait(kind, because, not fits_outside, outlook)
        if (minutes := (gap - _TIME_TO_START) // timedelta(minutes=1)) > 0:
            steps.append(Next.FIT_A_GAP(command=shorten(job, minutes)))
    elif is_foreseeable(reservation.end, now):
        verdict = Wait(kind, because, False, "It can start when that is over.")
        verdict.evidence.append(f"Reservation {reservation.name} ends at {words.moment(reservation.end, now)}.")
    else:
        verdict = Wait(kind, because, None, "Waiting helps only if the admins end it.")
    verdict.evidence.append(f"Reservation {reservation.name} holds {words.listed(sorted(reservation.nodes))}.")
    verdict.next_steps = steps
    return verdict


def leave(job: Job) -> NextStep:
    return Next.LEAVE_RESERVATION(command=update(job.display_id, "Reservation="))


def judge_gone(job: Job) -> Wait:
    verdict = Wait("reservation", "the reservation that it asked for has ended or was deleted", True)
    verdict.next_steps = [leave(job)]
    return verdict


def judge_own(job: Job, reservation: Reservation | None, now: datetime) -> Wait | None:
    """Explain the wait of a job with --reservation. None if that reservation is there for it now."""
    name = job.reservation
    if not reservation:
        verdict = Wait("reservation", f"of the reservation {name}, which is not in sight", None)
    elif job.least_time and job.least_time > reservation.end - reservation.start and "FLEX" not in reservation.flags:
        length = reservation.end - reservation.start
        because = f"its time limit is longer than reservation {name}, which lasts {words.span(length)}"
        verdict = Wait("reservation", because, None, "Slurm may never start it there, or end it early.")
        verdict.next_steps = [Next.SHORTEN(command=shorten(job, length // timedelta(minutes=1)))]
    elif reservation.start > now:
        verdict = Wait("reservation", f"it asked for {describe(reservation, now)}", False, "It can start then.")
    else:
        return None
    verdict.next_steps.append(leave(job))
    return verdict
