"""A verdict in plain words: what happened, what the evidence cannot tell, and what to do next."""

from __future__ import annotations

from collections.abc import Mapping

from slurmkit.diagnose.logs.events import Event
from slurmkit.diagnose.requeue.attempts import Attempt
from slurmkit.diagnose.requeue.report import Requeue

# From slurmstepd's "CANCELLED AT ... DUE TO ...".
CAUSE_BY_SIGNAL_REASON = {"PREEMPTION": "preempted", "NODE FAILURE": "node_failure"}

_SUMMARIES = {
    "missing_from_node": "When {node} reported in, the script was not running there, so the controller gave it up.",
    "node_failure": "The controller took {node} for failed, or an admin set it down.",
    "boot_failure": "{node} did not boot within ResumeTimeout.",
    "prolog_failure": "A prolog failed. That is the site's script, not the job's.",
    "launch_failure": "Slurm could not launch the batch script on {node}.",
    "preempted": "The job was preempted{by}.",
    "exit_code": "The script exited with status {status} and was requeued at once, as RequeueExit does.",
    "not_logged": "No cause is on record. `scontrol requeue`, by a person or by the script itself, leaves none.",
}
_RELEASE = "If squeue shows the job as held: `scontrol release {job}`."
_NEXT_STEPS = {
    "missing_from_node": [
        "Raise BatchStartTimeout in slurm.conf (default 10 s; the log calls it BatchStartTime){above}.",
        "Check {node} for a slurmd restart, memory pressure and slow user look-ups: `time id USER` there.",
    ],
    "node_failure": [
        "`scontrol show node {name}` gives the reason. If it was only slow to answer, raise SlurmdTimeout."
    ],
    "boot_failure": ["Read the log of ResumeProgram. If {node} only boots slowly, raise ResumeTimeout."],
    "prolog_failure": [
        "Run the prolog by hand to see why. If it drained the node: `scontrol update nodename={name} state=resume`.",
        _RELEASE,
    ],
    "launch_failure": [
        "Read slurmd's log on {node}; check its spool directory, munge and the user's account.",
        _RELEASE,
    ],
    "preempted": ["Use a partition or QOS that is not preempted, or checkpoint on `sbatch --signal`."],
    "exit_code": ["See `scontrol show config | grep RequeueExit`. To end for good, exit with another status."],
    "not_logged": [
        "Look for `scontrol requeue` in the job's script and in admins' tools. `sbatch --no-requeue` forbids it."
    ],
}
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


def put_in_words(verdict: Requeue, job: str, details: Mapping[str, str], late_seconds: float | None) -> None:
    """`late_seconds` is the time from the requeue to the launch, if the launch came after it."""
    lag = verdict.launch_lag_seconds
    words = {
        "node": verdict.node or "the node",
        "name": verdict.node or "NODE",
        "job": job,
        "status": details.get("status", "other than 0"),
        "by": f" by job {details['by']}" if "by" in details else "",
        "above": f" above {lag:g} s" if lag and late_seconds else "",
    }
    verdict.summary = _SUMMARIES[verdict.cause].format(**words)
    verdict.explanation = _explanation(verdict, late_seconds)
    verdict.next_steps = [step.format(**words) for step in _NEXT_STEPS[verdict.cause]]
    if verdict.ran_after_requeue:
        verdict.next_steps.append(
            "Check the output for a second writer. `slurmkit guard || exit` stops such a copy early."
        )
