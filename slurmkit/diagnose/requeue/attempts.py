"""One job's attempts. The controller's lines make them, and the nodes' lines are fitted to them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue.clocks import SAME_MOMENT, machine_of, seconds_between
from slurmkit.errors import BadValueError
from slurmkit.notation.hostlist import expand_hostlist

_ENDS = ("exited", "signalled", "killed")
_NEEDS_AN_ATTEMPT = ("configured", "missing", "prolog_failed", "launch_failed")
_OPENS_A_COPY = ("prolog_ran", "prolog_failed", "launch", "refused", "launch_failed")


def nodes_of(event: Event | None) -> list[str]:
    try:
        return expand_hostlist(event.details.get("nodes", "")) if event else []
    except BadValueError:
        return []


@dataclass(eq=False)
class Attempt:
    """From one start of the job to its end or requeue."""

    earliest: float = -math.inf
    """When it can have started, if the start is not in the log."""
    controller: list[Event] = field(default_factory=list)
    afterwards: list[Event] = field(default_factory=list)
    """The controller's lines once the job was pending again."""
    node: list[Event] = field(default_factory=list)
    doubtful: list[Event] = field(default_factory=list)
    """A launch that may be this attempt's or the next one's."""

    def first(self, *kinds: str, on_node: bool = False) -> Event | None:
        return next((event for event in (self.node if on_node else self.controller) if event.kind in kinds), None)

    @property
    def start(self) -> Event | None:
        return self.first("start")

    @property
    def launch(self) -> Event | None:
        return self.first("launch", on_node=True)

    @property
    def requeue(self) -> Event | None:
        return next((event for event in self.controller if event.requeues), None)

    @property
    def began(self) -> float:
        start = self.first("start", "configured")
        return self.earliest if not start or start.time is None else start.time

    @property
    def never_launched(self) -> bool:
        failed = self.first("prolog_failed") or self.first("prolog_failed", "refused", "launch_failed", on_node=True)
        return failed is not None


def in_order(events: Sequence[Event]) -> list[Event]:
    """By time, and otherwise as in the files. A line that two logs both hold counts once."""
    timed = all(event.time is not None for event in events if event.kind != "unknown")
    keys, last = {}, -math.inf
    for event in events:
        keys[event] = last = last if event.time is None else event.time
    ordered, seen = [], dict[str, Event]()
    for event in sorted(events, key=keys.__getitem__) if timed else events:
        twin = seen.get(event.record.message)
        close = twin and twin.time is not None and event.time is not None and abs(twin.time - event.time) < 1
        if not (twin and close and (twin.record.file != event.record.file or twin.record.text == event.record.text)):
            ordered.append(event)
            seen[event.record.message] = event
    return ordered


def split_reused(events: Sequence[Event]) -> list[list[Event]]:
    """The events of each job that has had this id, oldest first."""
    jobs: list[list[Event]] = [[]]
    ran = ended = False
    for event in events:
        if (event.kind == "submit" and ran) or (event.kind == "start" and ended):
            jobs.append([])
            ran = ended = False
        jobs[-1].append(event)
        if not event.on_node:
            ran |= event.kind in ("submit", "start", *_ENDS) or event.requeues
            if event.kind == "start" or event.requeues:
                ended = False
            elif event.kind in _ENDS:
                # An abandoned copy's end is logged like the job's, but comes after the requeue and before any start.
                marks = [e for e in jobs[-1] if e.kind == "start" or e.requeues]
                ended = bool(marks) and marks[-1].kind == "start"
    return jobs


def _from_controller(events: Sequence[Event], starts_unlogged: bool) -> list[Attempt]:
    attempts = [Attempt()]
    for event in events:
        current = attempts[-1]
        pending = current.first("requeuing")
        is_new = event.kind == "start" and bool(current.requeue or current.first("start"))
        if pending and not is_new:
            is_new = event.requeues or event.kind in _NEEDS_AN_ATTEMPT or (starts_unlogged and event.kind in _ENDS)
        if is_new:
            ended = pending or current.requeue
            attempts.append(Attempt(-math.inf if not ended or ended.time is None else ended.time))
            if event.kind == "requeuing" and (exits := [e for e in current.afterwards if e.kind == "exited"]):
                current.afterwards.remove(exits[-1])
                attempts[-1].controller.append(exits[-1])
        # An abandoned copy can report in even after the next start.
        if event.kind == "wrong_node" and (requeued := [attempt for attempt in attempts if attempt.requeue]):
            requeued[-1].afterwards.append(event)
        elif pending and not is_new:
            current.afterwards.append(event)
        else:
            attempts[-1].controller.append(event)
    return attempts


def _copies(events: Sequence[Event]) -> list[list[Event]]:
    """Each node's events, grouped by the launch that they are about."""
    copies: list[list[Event]] = []
    latest: dict[str, list[Event]] = {}
    for event in events:
        copy = latest.get(machine_of(event))
        kinds = {earlier.kind for earlier in copy or ()}
        follows = kinds <= {"prolog_ran", "routine"} or (event.kind == "launch_failed" and "ended" not in kinds)
        if event.kind == "launch" and kinds & {"launch_failed"}:
            follows = False
        if copy is None or (event.kind in _OPENS_A_COPY and (not follows or event.kind in kinds)):
            copies.append([])
            latest[machine_of(event)] = copies[-1]
        latest[machine_of(event)].append(event)
    return copies


def node_of(copy: Sequence[Event], known: set[str]) -> str | None:
    """The node that wrote these lines: as they say themselves, or as their file's path does."""
    if not copy:
        return None
    record = copy[0].record
    said = next((names[0] for event in copy if (names := nodes_of(event))), record.host)
    in_path = [name for name in known if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", record.file)]
    named = re.match(r"slurmd[-_.]([A-Za-z][\w-]*)\.log", os.path.basename(record.file))
    return said or max(in_path, key=len, default=None) or (named[1] if named else None)


def _owner(copy: list[Event], attempts: Sequence[Attempt], known: set[str]) -> Attempt | None:
    anchor = next((event for event in copy if event.kind == "launch"), copy[0])
    node = node_of(copy, known)
    free = [
        attempt
        for attempt in attempts
        if not attempt.first(*_OPENS_A_COPY, on_node=True)
        and not (anchor.kind == "launch" and attempt.never_launched)
        and (node not in known or not attempt.start or node in nodes_of(attempt.start))
    ]
    if anchor.time is None:
        return free[0] if free else None
    free = [attempt for attempt in free if attempt.began <= anchor.time + (SAME_MOMENT if attempt.start else 0)]
    alive = (a for a in free if a.requeue and a.requeue.time is not None and anchor.time <= a.requeue.time)
    return next(alive, free[-1] if free else None)


def build_attempts(events: Sequence[Event]) -> list[Attempt]:
    """`events` are one job's, in order and on one clock."""
    controller = [event for event in events if not event.on_node]
    # 26.05 does not log the starts that backfill makes. An excerpt may lack any start.
    first = next((event for event in controller if event.kind == "start" or event.requeues), None)
    starts_unlogged = not first or first.kind != "start" or any(event.sluid for event in events)
    attempts = _from_controller(controller, starts_unlogged)
    known = {name for attempt in attempts for name in nodes_of(attempt.start)}
    for copy in _copies([event for event in events if event.on_node]):
        launch = next((event for event in copy if event.kind == "launch"), None)
        owner = _owner(copy, attempts, known)
        if not launch and copy[0].kind in ("prolog_ran", "routine", "step", "ended", "stopped"):
            # Another node of the job, or the rest of a launch that an older file holds.
            began = [a for a in attempts if copy[0].time is None or a.began <= copy[0].time + SAME_MOMENT]
            (began or attempts)[-1].node += copy
        elif not owner:
            attempts.append(Attempt(attempts[-1].earliest, node=copy))
        elif starts_unlogged and owner is attempts[-1] and (seconds_between(owner.first("requeuing"), launch) or 0) > 0:
            owner.doubtful += copy
        else:
            owner.node += copy
    return [attempt for attempt in attempts if attempt.controller or attempt.node]
