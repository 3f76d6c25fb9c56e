"""Putting the lines of several machines on the controller's clock."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.logs.records import in_year_nearest

SAME_MOMENT = 2.0  # seconds; covers logs without fractions, and a message's trip
MOST_PAIRS = 2500
# A node's event, and the controller's that come at the same moment when nothing is late.
_SIMULTANEOUS = {
    "launch": ("start", "configured"),
    "prolog_ran": ("start",),
    "ended": ("exited",),
    "stopped": ("node_failure", "preempted", "requeuing"),
    "prolog_failed": ("requeuing",),
}


def machine_of(event: Event) -> str:
    """One name for the lines of one node: its host name, or else its file's name without the marks of rotation."""
    return event.record.host or re.sub(r"([.-]\d[\d-]*)?(\.(gz|xz|zst|bz2))?$", "", event.record.file, count=1)


def seconds_between(earlier: Event | None, later: Event | None) -> float | None:
    if not earlier or not later or earlier.time is None or later.time is None:
        return None
    return later.time - earlier.time


def set_times(events: Sequence[Event]) -> None:
    """Years and zones. A time with no zone is taken to be in the zone that the other logs show."""
    dated = sorted((e for e in events if e.record.wall is not None and e.record.has_year), key=lambda e: e.on_node)
    zone = next((event.record.zone for event in dated if event.record.zone is not None), 0)
    for event in events:
        wall = event.record.wall
        if wall is not None and not event.record.has_year and dated:
            wall = in_year_nearest(wall, dated[-1].record.wall or 0)
        event.time = None if wall is None else wall + zone - (zone if event.record.zone is None else event.record.zone)


def _moment(event: Event) -> float:
    return (event.time or 0) - int(event.details.get("seconds", 0))


def _skew(node: Sequence[Event], controller: Sequence[Event]) -> float | None:
    """How far the node's clock is ahead: 0 if the logs show that it is right, and None if they do not tell."""
    pairs = [
        (_moment(ours) - (theirs.time or 0), (ours.kind, theirs))
        for ours in node
        for theirs in controller
        if theirs.kind in _SIMULTANEOUS.get(ours.kind, ())
    ][:MOST_PAIRS]

    def support(skew: float) -> int:
        agreeing = [what for gap, what in pairs if abs(gap - skew) <= SAME_MOMENT]
        # Lines that come within a moment of each other are one witness, not several.
        return len({(kind, round((theirs.time or 0) / (2 * SAME_MOMENT))) for kind, theirs in agreeing})

    # One pair that disagrees may be just the late launch that we are looking for, so it takes two.
    best = max((gap for gap, _ in pairs), key=support, default=0.0)
    if support(0) and support(best) <= support(0) + 1:
        return 0.0
    if support(best) >= 2 or any(kind == "stopped" and gap == best for gap, (kind, _) in pairs):
        return min(gap for gap, _ in pairs if abs(gap - best) <= SAME_MOMENT)
    # Whatever else is true, nothing happens on a node before the job's first start.
    starts = [event.time or 0 for event in controller if event.kind == "start"]
    complete = starts and not any(event.requeues and (event.time or 0) < starts[0] for event in controller)
    early = min(map(_moment, node)) - starts[0] if complete else 0
    return early if -86400 < early < -SAME_MOMENT else None


def align(events: Sequence[Event]) -> dict[str, float | None]:
    """Move each node's events onto the controller's clock. Returns each machine's skew."""
    timed = sorted((event for event in events if event.time is not None), key=lambda event: event.time or 0)
    controller = [event for event in timed if not event.on_node]
    machines = defaultdict(list)
    for event in timed:
        if event.on_node:
            machines[machine_of(event)].append(event)
    skews = {name: _skew(own, controller) for name, own in machines.items()}
    for name, own in machines.items():
        for event in own:
            event.time = (event.time or 0) - (skews[name] or 0)
    return skews
