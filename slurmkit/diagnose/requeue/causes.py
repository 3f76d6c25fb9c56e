"""The verdict on one requeue. It says only what lines show; where they show no cause, the cause is `not_logged`."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence

from slurmkit.diagnose.logs.events import KINDS_WITHOUT_A_JOB, Event
from slurmkit.diagnose.requeue import explanations
from slurmkit.diagnose.requeue.attempts import NEIGHBOURS, Attempt, node_of, nodes_of
from slurmkit.diagnose.requeue.clocks import machine_of, seconds_between
from slurmkit.diagnose.requeue.report import LogLine, Requeue, show_time

# All in seconds.
SAME_RPC = 1.0  # between two lines that one message made the controller write
SLOW_CLEANUP = 60.0  # from the end of a script, or of a failed prolog, to "Requeuing", with a slow epilog
SLOWEST_PROLOG = 600.0
MOST_CANDIDATES = 20
_SEVERAL = "[]"  # in place of a node, for lines that have a list
# The first of these that is found says best what happened to a node.
_NODE_FAILURES = ("node_not_booted", "node_reason", "node_rebooted", "node_silent", "node_epilog_failed", "node_down")
# Both in seconds.
PROMPT_CLEANUP = 5.0  # from the end of a script to "Requeuing"
PROMPT_KILL = 5.0  # from a requeue to the signal
_BEFORE_THE_SCRIPT = ("prolog_failure", "boot_failure", "login_environment")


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
                self._events[event.kind, None].append(event)
                if hostlist := event.details.get("nodes"):
                    self._events[event.kind, hostlist if event.nodes == [hostlist] else _SEVERAL].append(event)
        self._positions = {key: list(map(_position, found)) for key, found in self._events.items()}

    def _before(self, moment: Event, kind: str, node: str | None = None) -> list[Event]:
        """The last few of a kind, latest first. With no `node`, those about any."""
        latest = []
        for key in ((kind, node), (kind, _SEVERAL)) if node else [(kind, None)]:
            end = bisect_right(self._positions.get(key, []), _position(moment, SAME_RPC))
            latest += self._events.get(key, [])[max(end - MOST_CANDIDATES, 0) : end]
        near = (
            event for event in sorted(latest, key=_position)[::-1] if within(event, moment, -SAME_RPC, SLOW_CLEANUP)
        )
        return [event for event in near if not node or event.names(node)]

    def node_failure(self, nodes: Sequence[str], moment: Event) -> list[Event]:
        """What the controller said of these nodes as it gave one up, the most telling line first."""
        return [event for kind in _NODE_FAILURES for node in nodes for event in self._before(moment, kind, node)[:1]]

    def _is_the_jobs(self, line: Event, attempt: Attempt, requeue: Event, is_same_node: bool) -> bool:
        """Tell whether a line that names no job is about this attempt: one that had begun, and was requeued for it."""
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
        """Find slurmd's line about a login environment, which names no job. Only the batch host loads one."""
        batch_host = nodes_of(attempt.start)[:1]
        for line in self._before(requeue, "no_login_environment"):
            writer = node_of([line], batch_host)
            is_elsewhere = writer and batch_host and writer not in batch_host
            if not is_elsewhere and self._is_the_jobs(line, attempt, requeue, writer in batch_host):
                return line
        return None


def _cause(attempt: Attempt, requeue: Event, nearby: Nearby) -> tuple[str, list[Event]]:
    def lines(*kinds: str) -> list[Event]:
        return [event for event in (*attempt.controller, *attempt.node) if event.kind in kinds]

    if found := lines("missing"):
        # An earlier attempt's copy reports from the wrong node too, but its line is kept with that attempt.
        return "missing_from_node", found + lines("wrong_node", "wrong_host")
    if found := lines("preempted"):
        return "preempted", found
    if found := lines("node_failure"):
        about_node = nearby.node_failure(found[0].nodes or nodes_of(attempt.start), requeue)
        never_booted = about_node and about_node[0].kind == "node_not_booted"
        return "boot_failure" if never_booted else "node_failure", found + about_node
    may_have_run = attempt.launch or attempt.first("exited")
    on_node = None if may_have_run else nearby.failed_prolog(attempt, requeue)
    if found := lines("prolog_failed"):
        return "prolog_failure", ([on_node] if on_node else []) + found
    if not may_have_run and (login := nearby.failed_login(attempt, requeue)):
        return "login_environment", [login, *([on_node] if on_node else []), *lines("launch_failed")]
    if found := lines("launch_failed"):
        return "launch_failure", found
    if on_node:
        return "prolog_failure", [on_node]
    if found := lines("system_requeue"):
        return "launch_failure", found
    exited = attempt.first("exited")
    prompt = within(exited, requeue, 0, PROMPT_CLEANUP) or lines("slow_cleanup")
    if lines("requeue_exit") or (exited and int(exited.details["status"]) and prompt):
        return "exit_code", lines("exited", "requeue_exit")
    for stopped in lines("stopped"):
        if cause := explanations.CAUSE_BY_SIGNAL_REASON.get(stopped.details.get("reason", "")):
            return cause, [stopped]
    return "not_logged", lines("exited", "stopped")


def _script_ran(attempt: Attempt, cause: str) -> bool | None:
    if attempt.never_launched or cause in _BEFORE_THE_SCRIPT:
        return False
    if attempt.launch or attempt.first("stopped", "ended", on_node=True) or cause == "exit_code":
        return True
    return False if attempt.first("launch_failed") else None


def _ran_after(
    attempt: Attempt, requeue: Event, verdict: Requeue, later: Sequence[Attempt]
) -> tuple[bool | None, list[Event]]:
    if reported := [event for event in attempt.afterwards if event.kind == "wrong_node"]:
        return True, reported
    if verdict.script_ran is False or verdict.cause == "exit_code":
        return False, []
    launch, stop = attempt.launch, attempt.first("stopped", "ended", on_node=True)
    shown = [event for event in (launch, stop) if event]
    until_stop = seconds_between(requeue, stop)
    if (seconds_between(requeue, launch) or 0) > SAME_RPC or (until_stop or 0) > PROMPT_KILL:
        return True, shown
    if until_stop is not None or (stop and stop.kind == "stopped"):
        return False, shown
    # slurmd does not launch a job while an earlier copy runs on its node.
    for other in later:
        same_log = launch and other.launch and machine_of(launch) == machine_of(other.launch)
        has_starts = attempt.start and other.start
        same_node = nodes_of(attempt.start)[:1] == nodes_of(other.start)[:1] if has_starts else same_log
        if other.launch and same_node and (seconds_between(requeue, other.launch) or 0) <= SLOWEST_PROLOG:
            return (False, [*shown, other.launch]) if same_log or not launch else (None, shown)
    return None, shown + attempt.doubtful[:1]


def _rounded(seconds: float | None) -> float | None:
    if seconds is None:
        return None
    return round(seconds) if seconds >= 10 else round(max(seconds, 0), 3)


def batch_node(attempt: Attempt) -> str | None:
    return next(iter(nodes_of(attempt.start)), None) or node_of(attempt.node, ())


def judge(attempts: list[Attempt], index: int, nearby: Nearby, skews: Mapping[str, float | None], job: str) -> Requeue:
    attempt, later = attempts[index], attempts[index + 1 : index + 1 + NEIGHBOURS]
    requeue = attempt.requeue
    assert requeue
    cause, shown = _cause(attempt, requeue, nearby)
    node = next((names[0] for event in shown if len(names := nodes_of(event)) == 1), batch_node(attempt))
    if cause == "login_environment":
        node = node or node_of(shown, ())
    verdict = Requeue(cause, node, show_time(requeue.time), index + 1, [])
    verdict.launch_lag_seconds = _rounded(seconds_between(attempt.start, attempt.launch))
    prolog = attempt.first("prolog_ran", on_node=True)
    verdict.prolog_seconds = int(prolog.details["seconds"]) if prolog else None
    verdict.script_ran = _script_ran(attempt, cause)
    verdict.ran_after_requeue, about_copy = _ran_after(attempt, requeue, verdict, later)

    cited = [attempt.start, prolog, attempt.launch, *shown, requeue, attempt.first("requeuing"), *about_copy]
    unique = dict.fromkeys(event for event in cited if event)
    verdict.evidence = [LogLine.of(event) for event in sorted(unique, key=lambda event: event.time or 0)]
    attempt.joined = [event for event in shown if not event.job]
    launched_after = seconds_between(requeue, attempt.launch) or 0
    late_seconds = _rounded(launched_after) if launched_after > SAME_RPC else None
    explanations.put_in_words(verdict, job, shown, late_seconds, launched_in_time=launched_after < -SAME_RPC)
    skew = skews.get(machine_of(attempt.node[0])) if attempt.node else 0
    verdict.cautions = explanations.cautions(verdict, attempt, later, shown, bool(late_seconds), skew)
    return verdict
