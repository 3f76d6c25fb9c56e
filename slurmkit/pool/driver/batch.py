"""Calls that go to one worker together, and what the queue may answer about calls."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Union

from slurmkit.pool.causes import Cause
from slurmkit.pool.driver.task import Span
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.room import NO_NEED, Need
from slurmkit.pool.wire.messages import Share


def count_calls(spans: list[Span]) -> int:
    return sum([stop - start for _, start, stop in spans])


def each_call(spans: list[Span]) -> list[Span]:
    return [Span(task, index, index + 1) for task, start, stop in spans for index in range(start, stop)]


def split(spans: list[Span], count: int) -> tuple[list[Span], list[Span]]:
    """The first `count` calls, and the rest."""
    for index, (task, start, stop) in enumerate(spans):
        if count <= 0:
            return spans[:index], spans[index:]
        if count < stop - start:
            middle = start + count
            return [*spans[:index], Span(task, start, middle)], [Span(task, middle, stop), *spans[index + 1 :]]
        count -= stop - start
    return spans, []


@dataclass(eq=False)
class Batch:
    """All its calls have the same request."""

    spans: list[Span]  # the calls that have no outcome yet
    length: int  # of those
    attempts: int = 0  # that it has been charged for; a batch with any has one call
    is_suspect: bool = False  # it was on a group that was lost
    grown: Need = NO_NEED  # what it needs, since it has run out of memory
    seen_bytes: int = 0  # the most that it has held, in any attempt

    # Of this attempt.
    answered: int = 0  # the calls that came before `spans`
    result_bytes: int = 0
    need: Need = NO_NEED
    alone_at: int = 0  # the number of its assignment, if it began on an idle group

    def of(self, spans: list[Span]) -> Batch:
        """A new batch with this one's history."""
        return replace(self, spans=spans, length=count_calls(spans), answered=0, result_bytes=0)


class AssignedBatch(NamedTuple):
    group: WorkerGroup
    worker: int
    batch: Batch
    share: Share | None


class Finished(NamedTuple):
    """These calls end with the outcomes that the event brought, except those at the positions `retried`."""

    spans: list[Span]
    retried: Collection[int] = ()


class Lost(NamedTuple):
    """This call has no retry left."""

    spans: list[Span]
    attempts: int
    cause: Cause


class OutOfMemory(NamedTuple):
    """This call has run out of memory on that group, and cannot get more or may not run again."""

    spans: list[Span]
    seen_bytes: int
    group: WorkerGroup
    may_rerun: bool


class Cancelled(NamedTuple):
    spans: list[Span]


class Returned(NamedTuple):
    """These calls wait again."""

    spans: list[Span]
    may_have_run: bool


class Paused(NamedTuple):
    """This call has raised, and is to be given to `resume` after a pause."""

    spans: list[Span]
    batch: Batch


Action = Union[Finished, Lost, OutOfMemory, Cancelled, Returned, Paused]
