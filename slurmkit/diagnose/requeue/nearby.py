"""Lines that name no job, joined to a job's by node and time."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from slurmkit.diagnose.logs.events import KINDS_WITHOUT_A_JOB, Event
from slurmkit.diagnose.requeue.attempts import Attempt, node_of, nodes_of
from slurmkit.diagnose.requeue.clocks import seconds_between

# All in seconds.
SAME_RPC = 1.0  # between two lines that one message made the controller write
SLOW_CLEANUP = 60.0  # from the end of a script, or of a failed prolog, to "Requeuing", with a slow epilog
SLOWEST_PROLOG = 600.0
MOST_CANDIDATES = 20
# The first of these that is found says best what happened to a node.
_NODE_FAILURES = ("node_not_booted", "node_reason", "node_rebooted", "node_silent", "node_epilog_failed", "node_down")


def within(earlier: Event | None, later: Event | None, least: float, most: float) -> bool:
    if (gap := seconds_between(earlier, later)) is not None:
        return least <= gap <= most
    # With LogTimeFormat=clock, only neighbouring lines can be taken to belong together.
    same_file = earlier and later and earlier.record.file == later.record.file
    return bool(earlier and later and same_file and 0 < later.record.line - earlier.record.line <= 3)


def _position(event: Event, later_by: float = 0) -> tuple[float, str, int]:
    if event.time is None:
        return math.inf, event.record.file, event.record.line
    return event.time + later_by, "", 0


class Nearby:
    """The lines about nodes, and those about other jobs' requeues."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events: dict[tuple[str, str | None], list[Event]] = defaultdict(list)
        for event in sorted(events, key=_position):
            if event.kind in KINDS_WITHOUT_A_JOB or event.kind == "requeuing":
                for node in (None, *event.nodes):
                    self._events[event.kind, node].append(event)
        self._positions = {key: list(map(_position, found)) for key, found in self._events.items()}

    def _before(self, moment: Event, kind: str, node: str | None = None) -> list[Event]:
        """The last few of a kind, latest first. With no `node`, those about any."""
        end = bisect_right(self._positions.get((kind, node), []), _position(moment, SAME_RPC))
        latest = self._events.get((kind, node), [])[max(end - MOST_CANDIDATES, 0) : end]
        return [event for event in reversed(latest) if within(event, moment, -SAME_RPC, SLOW_CLEANUP)]

    def node_failure(self, nodes: Sequence[str], moment: Event) -> list[Event]:
        """What the controller said of these nodes as it gave one up, the most telling line first."""
        return [event for kind in _NODE_FAILURES for node in nodes for event in self._before(moment, kind, node)[:1]]

    def _is_the_jobs(self, line: Event, attempt: Attempt, requeue: Event, is_same_node: bool) -> bool:
        """It is if the attempt had begun, and the requeue came at once or was the first after the line."""
        if is_same_node and line.time is not None and not -SAME_RPC <= line.time - attempt.began <= SLOWEST_PROLOG:
            return False
        others = (other for other in self._before(requeue, "requeuing") if other.job != requeue.job)
        taken = any(within(line, other, 0, SLOW_CLEANUP) and within(other, requeue, 0, math.inf) for other in others)
        return within(line, requeue, -SAME_RPC, SLOW_CLEANUP if is_same_node and not taken else SAME_RPC)

    def failed_prolog(self, attempt: Attempt, requeue: Event) -> Event | None:
        """The controller's line, which names only the node."""
        nodes: Sequence[str | None] = nodes_of(attempt.start) or [None]
        lines = (line for node in nodes for line in self._before(requeue, "node_prolog_failed", node))
        return next((line for line in lines if self._is_the_jobs(line, attempt, requeue, bool(nodes[0]))), None)

    def failed_login(self, attempt: Attempt, requeue: Event) -> Event | None:
        """slurmd's line, which names nothing. Only the batch host loads a login environment."""
        batch_host = nodes_of(attempt.start)[:1]
        for line in self._before(requeue, "no_login_environment"):
            writer = node_of([line], batch_host)
            is_elsewhere = writer and batch_host and writer not in batch_host
            if not is_elsewhere and self._is_the_jobs(line, attempt, requeue, writer in batch_host):
                return line
        return None
