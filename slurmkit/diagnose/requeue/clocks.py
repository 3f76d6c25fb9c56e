"""Putting the lines of several machines on the controller's clock."""

from __future__ import annotations

import functools
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence

from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.logs.lines import in_year_nearest

SAME_MOMENT = 2.0  # seconds; covers logs without fractions, and a message's trip
SAMPLE = 6  # events from each end of a long list; comparing all with all would take quadratic time
# A node's event, and the controller's that come at the same moment when nothing is late.
_SIMULTANEOUS = {
    "launch": ("start", "configured"),
    "prolog_ran": ("start",),
    "ended": ("exited",),
    "stopped": ("node_failure", "preempted", "requeuing"),
    "prolog_failed": ("requeuing",),
}


@functools.lru_cache(maxsize=4096)
def _without_rotation(path: str) -> str:
    return re.sub(r"([.-]\d[\d-]*)?(\.(gz|xz|zst|bz2))?$", "", path, count=1)


def machine_of(event: Event) -> str:
    """Name the node of a line: by its host name, or else by its file's name without the marks of rotation."""
    return event.record.host or _without_rotation(event.record.file)


def seconds_between(earlier: Event | None, later: Event | None) -> float | None:
    if not earlier or not later or earlier.time is None or later.time is None:
        return None
    return later.time - earlier.time


def set_times(events: Sequence[Event]) -> None:
    """Give the events their years and zones. A time with no zone is in the zone that the other logs show."""
    dated = sorted((e for e in events if e.record.wall is not None and e.record.has_year), key=lambda e: e.on_node)
    zone = next((event.record.zone for event in dated if event.record.zone is not None), 0)
    for event in events:
        wall = event.record.wall
        if wall is not None and not event.record.has_year and dated:
            wall = in_year_nearest(wall, dated[-1].record.wall or 0)
        event.time = None if wall is None else wall + zone - (zone if event.record.zone is None else event.record.zone)


def _moment(event: Event) -> float:
    return (event.time or 0) - int(event.details.get("seconds", 0))


def _ends_of(count: int) -> set[int]:
    return {*range(min(SAMPLE, count)), *range(max(count - SAMPLE, 0), count)}


def _pairs(node: Sequence[Event], controller: Mapping[str, list[float]]) -> list[tuple[float, str, float]]:
    """Pair a node's events with the controller's: how much later each came, its kind, and the controller's time."""
    comparable = [event for event in node if event.kind in _SIMULTANEOUS]
    pairs = []
    for ours in (comparable[index] for index in sorted(_ends_of(len(comparable)))):
        for times in (controller.get(kind, []) for kind in _SIMULTANEOUS[ours.kind]):
            nearest = bisect_left(times, _moment(ours))
            chosen = _ends_of(len(times)) | set(range(max(nearest - SAMPLE, 0), min(nearest + SAMPLE, len(times))))
            pairs += [(_moment(ours) - times[index], ours.kind, times[index]) for index in sorted(chosen)]
    return pairs


def _skew(node: Sequence[Event], controller: Mapping[str, list[float]], first_start: float | None) -> float | None:
    """How far the node's clock is ahead: 0 if the logs show that it is right, and None if they do not tell."""
    pairs = _pairs(node, controller)
    by_gap = sorted(pairs)
    gaps = [gap for gap, _, _ in by_gap]

    def agreeing(skew: float) -> list[tuple[float, str, float]]:
        return by_gap[bisect_left(gaps, skew - SAME_MOMENT) : bisect_right(gaps, skew + SAME_MOMENT)]

    def support(skew: float) -> int:
        # Lines that come within a moment of each other are one witness, not several.
        return len({(kind, round(time / (2 * SAME_MOMENT))) for _, kind, time in agreeing(skew)})

    # One pair that disagrees may be just the late launch that we are looking for, so it takes two.
    best = max((gap for gap, _, _ in pairs), key=support, default=0.0)
    if support(0) and support(best) <= support(0) + 1:
        return 0.0
    if support(best) >= 2 or any(kind == "stopped" and gap == best for gap, kind, _ in pairs):
        return agreeing(best)[0][0]
    # Whatever else is true, nothing happens on a node before the job's first start.
    early = 0 if first_start is None else min(map(_moment, node)) - first_start
    return early if -86400 < early < -SAME_MOMENT else None


def align(events: Sequence[Event]) -> dict[str, float | None]:
    """Move each node's events onto the controller's clock. Returns each machine's skew."""
    timed = sorted((event for event in events if event.time is not None), key=lambda event: event.time or 0)
    controller, machines = defaultdict(list), defaultdict(list)
    for event in timed:
        if event.on_node:
            machines[machine_of(event)].append(event)
        else:
            controller[event.kind].append(event.time or 0)
    first = next((event for event in timed if event.kind == "start" or event.requeues), None)
    first_start = first.time if first and first.kind == "start" else None
    skews = {name: _skew(own, controller, first_start) for name, own in machines.items()}
    for name, own in machines.items():
        for event in own:
            event.time = (event.time or 0) - (skews[name] or 0)
    return skews
