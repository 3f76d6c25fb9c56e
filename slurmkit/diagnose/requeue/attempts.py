"""One job's attempts. The controller's lines make them, and the nodes' lines are fitted to them."""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from slurmkit.diagnose.logs.events import END_KINDS, Event
from slurmkit.diagnose.requeue.clocks import SAME_MOMENT, machine_of, seconds_between

# How many attempts away a node's line can belong. Comparing it with all would take quadratic time.
NEIGHBOURS = 12
_NEEDS_AN_ATTEMPT = ("configured", "missing", "prolog_failed", "launch_failed")
_OPENS_A_COPY = ("prolog_ran", "prolog_failed", "launch", "refused", "launch_failed")


def nodes_of(event: Event | None) -> list[str]:
    return event.nodes if event else []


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
    joined: list[Event] = field(default_factory=list)
    """Lines that name no job, and show why this attempt was requeued."""
    requeue: Event | None = None
    _first_of_kind: dict[tuple[str, bool], Event] = field(default_factory=dict)

    def add(self, *events: Event) -> None:
        for event in events:
            (self.node if event.on_node else self.controller).append(event)
            self._first_of_kind.setdefault((event.kind, event.on_node), event)
            if event.requeues and not self.requeue:
                self.requeue = event

    def first(self, *kinds: str, on_node: bool = False) -> Event | None:
        for (kind, is_of_node), event in self._first_of_kind.items():
            if kind in kinds and is_of_node == on_node:
                return event
        return None

    @property
    def start(self) -> Event | None:
        return self._first_of_kind.get(("start", False))

    @property
    def launch(self) -> Event | None:
        return self._first_of_kind.get(("launch", True))

    @property
    def began(self) -> float:
        start = self.first("start", "configured")
        return self.earliest if not start or start.time is None else start.time

    @property
    def never_launched(self) -> bool:
        failed = self.first("prolog_failed") or self.first("prolog_failed", "refused", "launch_failed", on_node=True)
        return failed is not None

    @property
    def events(self) -> list[Event]:
        return in_order([*self.joined, *self.controller, *self.afterwards, *self.node, *self.doubtful])


def in_order(events: Sequence[Event]) -> list[Event]:
    """Sort the events by time, and otherwise as in the files. A line that two logs both hold counts once."""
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
    ran = running = ended = False
    for event in events:
        if (event.kind == "submit" and ran) or (event.kind == "start" and ended):
            jobs.append([])
            ran = running = ended = False
        jobs[-1].append(event)
        if not event.on_node:
            # A job whose dependency has failed already is cancelled just before its submission is logged.
            ran |= event.kind in ("submit", "start", *END_KINDS) and event.kind != "killed_for_dependency"
            ran |= event.requeues
            if event.kind == "start" or event.requeues:
                running, ended = event.kind == "start", False
            elif event.kind in END_KINDS:
                # An abandoned copy's end is logged like the job's, but comes after the requeue and before any start.
                ended = running
    return jobs


def _from_controller(events: Sequence[Event], starts_unlogged: bool) -> list[Attempt]:
    attempts = [Attempt()]
    last_requeued = None
    for event in events:
        current = attempts[-1]
        pending = current.first("requeuing")
        is_new = event.kind == "start" and bool(current.requeue or current.start)
        if pending and not is_new:
            # A pending job can be cancelled too, so only the end of a script shows a start that was not logged.
            ends_script = event.kind in END_KINDS and event.kind != "kill_request"
            is_new = event.requeues or event.kind in _NEEDS_AN_ATTEMPT or (starts_unlogged and ends_script)
        if is_new:
            ended = pending or current.requeue
            attempts.append(Attempt(-math.inf if not ended or ended.time is None else ended.time))
            if event.kind == "requeuing" and (exits := [e for e in current.afterwards if e.kind == "exited"]):
                current.afterwards.remove(exits[-1])
                attempts[-1].add(exits[-1])
        # An abandoned copy can report in even after the next start.
        if event.kind == "wrong_node" and last_requeued:
            last_requeued.afterwards.append(event)
        elif pending and not is_new:
            current.afterwards.append(event)
        else:
            attempts[-1].add(event)
        if attempts[-1].requeue:
            last_requeued = attempts[-1]
    return attempts


def _copies(events: Sequence[Event]) -> list[list[Event]]:
    """Group each node's events by the launch that they are about."""
    copies: list[list[Event]] = []
    latest: dict[str, tuple[list[Event], set[str]]] = {}
    for event in events:
        machine = machine_of(event)
        copy, kinds = latest.get(machine, ([], set()))
        follows = kinds <= {"prolog_ran", "routine", "extern_ended"}
        follows |= event.kind == "launch_failed" and "ended" not in kinds
        if event.kind == "launch" and "launch_failed" in kinds:
            follows = False
        if not copy or (event.kind in _OPENS_A_COPY and (not follows or event.kind in kinds)):
            copy, kinds = latest[machine] = [], set()
            copies.append(copy)
        copy.append(event)
        kinds.add(event.kind)
    return copies


@functools.lru_cache(maxsize=4096)
def _words_of_path(path: str) -> list[str]:
    """List each stretch of a path from the start of a word to the end of a word, longest first."""
    words = list(re.finditer(r"[^\W_]+", path))
    stretches = (path[first.start() : last.end()] for at, first in enumerate(words) for last in words[at : at + 8])
    return sorted(stretches, key=len, reverse=True)


def node_of(copy: Sequence[Event], known: Collection[str]) -> str | None:
    """The node that wrote these lines: as they say themselves, or as their file's path does."""
    if not copy:
        return None
    record = copy[0].record
    said = next((event.nodes[0] for event in copy if event.nodes), record.host)
    in_path = next((name for name in _words_of_path(record.file) if name in known), None)
    named = re.match(r"slurmd[-_.]([A-Za-z][\w-]*)\.log", os.path.basename(record.file))
    return said or in_path or (named[1] if named else None)


def _owner(anchor: Event, node: str | None, attempts: Iterable[Attempt]) -> Attempt | None:
    """Find the attempt that a copy of the job belongs to.

    `anchor` is a copy's launch or first line, and `node` its node if the controller has named that one.
    """
    free = (
        attempt
        for attempt in attempts
        if not attempt.first(*_OPENS_A_COPY, on_node=True)
        and not (anchor.kind == "launch" and attempt.never_launched)
        and (not node or not attempt.start or attempt.start.names(node))
    )
    if anchor.time is None:
        return next(free, None)
    begun = [attempt for attempt in free if attempt.began <= anchor.time + (SAME_MOMENT if attempt.start else 0)]
    alive = (a for a in begun if a.requeue and a.requeue.time is not None and anchor.time <= a.requeue.time)
    return next(alive, begun[-1] if begun else None)


def build_attempts(events: Sequence[Event]) -> list[Attempt]:
    """Divide a job's events into its attempts. `events` are one job's, in order and on one clock."""
    controller = [event for event in events if not event.on_node]
    # 26.05 does not log the starts that backfill makes. An excerpt may lack any start.
    first = next((event for event in controller if event.kind == "start" or event.requeues), None)
    starts_unlogged = not first or first.kind != "start" or any(event.sluid for event in events)
    attempts = _from_controller(controller, starts_unlogged)
    known = {name for attempt in attempts for name in nodes_of(attempt.start)}
    beginnings = list(itertools.accumulate((attempt.began for attempt in attempts), max))
    remaining: dict[str, Iterator[Attempt]] = {}  # lines with no times take each machine's attempts in turn
    for copy in _copies([event for event in events if event.on_node]):
        launch = next((event for event in copy if event.kind == "launch"), None)
        anchor, node = launch or copy[0], node_of(copy, known)
        begun = len(attempts) if anchor.time is None else bisect_right(beginnings, anchor.time + SAME_MOMENT)
        if not launch and (anchor.kind == "prolog_ran" or anchor.kind not in _OPENS_A_COPY):
            # Another node of the job, or the rest of a launch that an older file holds.
            attempts[begun - 1].add(*copy)
            continue
        candidates: Iterable[Attempt] = attempts[max(begun - NEIGHBOURS, 0) : begun]
        if anchor.time is None:
            candidates = remaining.setdefault(machine_of(anchor), iter(attempts))
        if not (owner := _owner(anchor, node if node in known else None, candidates)):
            attempts.append(Attempt(attempts[-1].earliest))
            attempts[-1].add(*copy)
            beginnings.append(beginnings[-1])
        elif starts_unlogged and owner is attempts[-1] and (seconds_between(owner.first("requeuing"), launch) or 0) > 0:
            owner.doubtful += copy
        else:
            owner.add(*copy)
    return [attempt for attempt in attempts if attempt.controller or attempt.node]
