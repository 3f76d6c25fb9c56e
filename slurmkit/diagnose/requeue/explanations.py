"""A verdict in plain words: what happened, what the evidence cannot tell, and what to do next."""

from __future__ import annotations

from collections.abc import Sequence

from slurmkit.diagnose import commands
from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue.attempts import Attempt
from slurmkit.diagnose.requeue.report import Requeue
from slurmkit.model.next_steps import Next, NextStep

# From slurmstepd's "CANCELLED AT ... DUE TO ...".
CAUSE_BY_SIGNAL_REASON = {"PREEMPTION": "preempted", "NODE FAILURE": "node_failure"}

_SUMMARIES = {
    "missing_from_node": "When {node} reported in, the script was not running there, so the controller gave it up.",
    "prolog_failure": "A prolog failed. That is the site's script, not the job's.",
    "login_environment": "slurmd on {node} could not load the user's login environment.",
    "launch_failure": "Slurm could not launch the batch script on {node}{why}.",
    "preempted": "The job was preempted{by}.",
    "exit_code": "The script exited with status {status} and was requeued at once, as RequeueExit does.",
    "not_logged": "No cause is on record. `scontrol requeue`, by a person or by the script itself, leaves none.",
}
_NEXT_STEPS = {
    "login_environment": [Next.CHECK_USERS_PROFILE, Next.RELEASE_IF_HELD],
    "prolog_failure": [Next.RUN_PROLOG, Next.RELEASE_IF_HELD],
    "launch_failure": [Next.CHECK_SLURMD, Next.RELEASE_IF_HELD],
    "preempted": [Next.AVOID_PREEMPTION],
    "exit_code": [Next.SHOW_REQUEUE_EXIT],
    "not_logged": [Next.FORBID_REQUEUE],
}
# By the kind of the line about the node: what happened, and what to do.
_NODE_FAILURES = {
    "node_not_booted": ("{node} did not boot within ResumeTimeout.", Next.CHECK_RESUME),
    "node_reason": ('{node} was set down, with the reason "{why}".', Next.ASK_ABOUT_REASON),
    "node_rebooted": ("{node} rebooted unexpectedly.", Next.READ_KERNEL_LOG),
    "node_silent": ("{node} stopped answering the controller.", Next.CHECK_SILENCE),
    "node_epilog_failed": ("{node} was set down because an epilog failed.", Next.READ_SLURMD_LOG),
    "node_down": ("{node} was set down.", Next.SHOW_NODE),
    "": ("The controller took {node} for failed, or an admin set it down.", Next.SHOW_NODE),
}
_CROSSED = "The controller sent the job to {node}, but it reached {actual}: the nodes' addresses are crossed."
_PROLOG_OR_LOGIN = (
    "A prolog failed on {node}, or slurmd could not load the user's login environment. The controller's line is the "
    "same for both."
)
_LATE_LAUNCH = [
    "Does Slurm cancel a job that it requeues? It tries: it signals the job's steps and revokes its credential. But a "
    "launch that is stuck on the way has no step to signal, and the revocation expires (after 120 s by default), so "
    "that copy can still run.",
    "Who launches the job? Slurm, not the operating system. At the start the controller picks nodes and sends a launch "
    "message; slurmd then runs the prolog, logs Launching, and starts the script.",
]
_LAG = (
    "What causes the lag? {prolog} slurmd can stall while it loads a login environment (--get-user-env, "
    "--export=NONE), looks up the user, waits for other launches, or pages; or the message was late. "
    "The logs cannot tell which."
)


def _prolog_part(verdict: Requeue) -> str:
    prolog, lag = verdict.prolog_seconds, verdict.launch_lag_seconds or 0
    if prolog is None:
        return "The prolog's time is not in the log."
    if prolog * 2 >= lag:
        return f"Mostly the prolog, which took {prolog} s: make it faster. For the rest,"
    return f"Not the prolog, which took {prolog} s."


def _explanation(verdict: Requeue, late_seconds: float | None) -> list[str]:
    lines = []
    if verdict.launch_lag_seconds is not None:
        prolog = "" if verdict.prolog_seconds is None else f", of which the prolog took {verdict.prolog_seconds} s"
        lines.append(f"The launch came {verdict.launch_lag_seconds:g} s after the start{prolog}.")
    ran = {True: "The script ran.", False: "The script never started.", None: "Whether the script ran is not known."}
    if not verdict.ran_after_requeue:
        lines.append(ran[verdict.script_ran])
    elif late_seconds:
        lines.append(f"The abandoned copy RAN: it was launched {late_seconds:g} s after the requeue.")
    else:
        lines.append("The abandoned copy kept RUNNING after the requeue.")
    if verdict.ran_after_requeue is False and verdict.script_ran is not False:
        lines.append("No copy of this attempt ran on after the requeue.")
    if verdict.cause == "missing_from_node" and late_seconds:
        lines += [*_LATE_LAUNCH, _LAG.format(prolog=_prolog_part(verdict))]
    return lines


def cautions(
    verdict: Requeue, attempt: Attempt, later: list[Attempt], shown: list[Event], is_late: bool, skew: float | None
) -> list[str]:
    """What the logs leave open. `shown` are the lines that show the cause, and `skew` is that of the node's clock."""
    unknown = verdict.ran_after_requeue is None
    status = next((event.details["status"] for event in reversed(shown) if event.kind == "exited"), "0")
    texts = {
        "These logs show no second start. If the controller started the job again in lines that are not here, the "
        "launch may be that attempt's.": is_late and not any(other.first("start", "configured") for other in later),
        "The job was launched after the requeue, but its next start may be unlogged (Slurm 26.05 does not log those by "
        "backfill), so that launch may be either attempt's.": attempt.doubtful,
        "No line from the node's slurmd is here, so whether a copy ran after the requeue is not known. Add that log "
        "with --log.": unknown and not attempt.node and not attempt.doubtful,
        "The node's log does not show this copy's end.": unknown and attempt.node and not attempt.doubtful,
        "This attempt's start is not in the logs, so its launch lag is not known.": not attempt.start,
        "The line about the prolog names no job; it is joined to this one by node and time.": (
            [event.kind for event in shown] == ["node_prolog_failed"]
        ),
        "slurmd's line about the environment names no job; it is joined to this one by node and time.": (
            verdict.cause == "login_environment"
        ),
        f"The node's clock seems {abs(skew or 0):.0f} s {'ahead' if (skew or 0) > 0 else 'behind'}; its times were "
        "corrected, so lags are estimates.": skew,
        "Nothing here shows that the node's clock agrees with the controller's.": skew is None,
        '"cancelled by interactive user" after the requeue is the old copy ending. Nobody cancelled the job.': (
            "cancelled" in (event.kind for event in attempt.afterwards)
        ),
        f"The script had exited with status {status} before; RequeueExit with a slow epilog would "
        "look the same.": verdict.cause == "not_logged" and status != "0",
    }
    return [text for text, applies in texts.items() if applies]


def _about_node(node: str | None) -> dict[str, str]:
    name = node or "NODE"
    return {"node": node or "the node", "show": commands.show_node(name), "resume": commands.resume(name)}


def about_failed_node(node: str | None, lines: Sequence[Event], never_booted: bool) -> tuple[str, NextStep]:
    """What happened to it and what to do, by the first of these lines that is about a node."""
    line = next((line for line in lines if line.kind in _NODE_FAILURES), None)
    words = {**_about_node(node), "node": node or "a node", "why": line and line.details.get("why", "")}
    kind = line.kind if line else ""
    happened, advice = _NODE_FAILURES["node_not_booted" if never_booted else kind]
    return happened.format(**words), advice(**words)


def _when_missing(launched_in_time: bool, late_seconds: float | None) -> list[Next]:
    """A longer timeout helps only a launch that came after the controller had looked for it."""
    if launched_in_time:
        return [Next.FIND_KILLER]
    return [Next.RAISE_START_TIMEOUT if late_seconds else Next.READ_SLURMD_LOG, Next.CHECK_STALLS]


def put_in_words(
    verdict: Requeue, job: str, shown: Sequence[Event], late_seconds: float | None, *, launched_in_time: bool = False
) -> None:
    """Fill in the verdict's sentences.

    `shown` are the lines that show the cause. `late_seconds` is the time from the requeue to a later launch.
    """
    details = {name: value for event in shown for name, value in event.details.items()}
    words = {
        **_about_node(verdict.node),
        "actual": details.get("actual"),
        "above": f" above {verdict.launch_lag_seconds:g} s" if verdict.launch_lag_seconds else "",
        "job": job,
        "status": details.get("status", "other than 0"),
        "by": f" by job {details['by']}" if "by" in details else "",
        "why": f": {details['why'].rstrip('.')}" if "why" in details else "",
    }
    if verdict.cause in ("node_failure", "boot_failure"):
        never_booted = verdict.cause == "boot_failure"
        verdict.summary, step = about_failed_node(verdict.node, shown, never_booted)
        verdict.next_steps = [step]
    else:
        summary, steps = _SUMMARIES[verdict.cause], _NEXT_STEPS.get(verdict.cause, [])
        if "actual" in details:
            summary, steps = _CROSSED, [Next.CHECK_ADDRESSES]
        elif verdict.cause == "missing_from_node":
            steps = _when_missing(launched_in_time, late_seconds)
        elif len(shown) == 1 and "or job env setup" in shown[0].record.message:
            summary, steps = _PROLOG_OR_LOGIN, [Next.ADD_SLURMD_LOG, Next.RELEASE_IF_HELD]
        verdict.summary, verdict.next_steps = summary.format(**words), [step(**words) for step in steps]
    verdict.explanation = _explanation(verdict, late_seconds)
    if verdict.ran_after_requeue:
        verdict.next_steps.append(Next.GUARD())
