"""The verdict on one requeue. It says only what lines show; where they show no cause, the cause is `not_logged`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue import explanations
from slurmkit.diagnose.requeue.attempts import NEIGHBOURS, Attempt, node_of, nodes_of
from slurmkit.diagnose.requeue.clocks import machine_of, seconds_between
from slurmkit.diagnose.requeue.nearby import SAME_RPC, SLOWEST_PROLOG, Nearby, within
from slurmkit.diagnose.requeue.report import LogLine, Requeue, show_time

# Both in seconds.
PROMPT_CLEANUP = 5.0  # from the end of a script to "Requeuing"
PROMPT_KILL = 5.0  # from a requeue to the signal
_BEFORE_THE_SCRIPT = ("prolog_failure", "boot_failure", "login_environment")


def _cause(attempt: Attempt, requeue: Event, nearby: Nearby) -> tuple[str, list[Event]]:
    def lines(*kinds: str) -> list[Event]:
        return [event for event in (*attempt.controller, *attempt.node) if event.kind in kinds]

    if found := lines("missing"):
        return "missing_from_node", found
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
