"""A verdict in plain words: what happened, what the evidence cannot tell, and what to do next."""

from __future__ import annotations

from dataclasses import dataclass, field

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


@dataclass
class Facts:
    """What the wording depends on, beside the verdict itself."""

    job: str
    details: dict[str, str] = field(default_factory=dict)
    launched_after_seconds: float | None = None
    has_start: bool = True
    has_node_log: bool = True
    started_again: bool = True
    doubtful_launch: bool = False
    joined_by_time: bool = False
    clock_skew: float | None = 0
    false_cancel: bool = False


def _prolog_part(verdict: Requeue) -> str:
    prolog, lag = verdict.prolog_seconds, verdict.launch_lag_seconds or 0
    if prolog is None:
        return "The prolog's time is not in the log."
    if prolog * 2 >= lag:
        return f"Mostly the prolog, which took {prolog} s: make it faster. For the rest,"
    return f"Not the prolog, which took {prolog} s."


def _explanation(verdict: Requeue, facts: Facts) -> list[str]:
    lines = []
    if verdict.launch_lag_seconds is not None:
        prolog = "" if verdict.prolog_seconds is None else f", of which the prolog took {verdict.prolog_seconds} s"
        lines.append(f"The launch came {verdict.launch_lag_seconds:g} s after the start{prolog}.")
    ran = {True: "The script ran.", False: "The script never started.", None: "Whether the script ran is not known."}
    if not verdict.ran_after_requeue:
        lines.append(ran[verdict.script_ran])
    elif facts.launched_after_seconds:
        lines.append(f"The abandoned copy RAN: it was launched {facts.launched_after_seconds:g} s after the requeue.")
    else:
        lines.append("The abandoned copy kept RUNNING after the requeue.")
    if verdict.ran_after_requeue is False and verdict.script_ran is not False:
        lines.append("No copy of this attempt ran on after the requeue.")
    if verdict.cause == "missing_from_node" and facts.launched_after_seconds:
        lines += [*_LATE_LAUNCH, _LAG.format(prolog=_prolog_part(verdict))]
    return lines


def _cautions(verdict: Requeue, facts: Facts) -> list[str]:
    unknown = verdict.ran_after_requeue is None
    skew = facts.clock_skew
    cautions = {
        "These logs show no second start. If the controller started the job again in lines that are not here, the "
        "launch may be that attempt's.": facts.launched_after_seconds and not facts.started_again,
        "The job was launched after the requeue, but its next start may be unlogged (Slurm 26.05 does not log those by "
        "backfill), so that launch may be either attempt's.": facts.doubtful_launch,
        "No line from the node's slurmd is here, so whether a copy ran after the requeue is not known. Add that log "
        "with --log.": unknown and not facts.has_node_log,
        "The node's log does not show this copy's end.": unknown and facts.has_node_log and not facts.doubtful_launch,
        "This attempt's start is not in the logs, so its launch lag is not known.": not facts.has_start,
        "The line about the prolog names no job; it is joined to this one by node and time.": facts.joined_by_time,
        f"The node's clock seems {abs(skew or 0):.0f} s {'ahead' if (skew or 0) > 0 else 'behind'}; its times were "
        "corrected, so lags are estimates.": skew,
        "Nothing here shows that the node's clock agrees with the controller's.": skew is None,
        '"cancelled by interactive user" after the requeue is the old copy ending. Nobody cancelled the job.': (
            facts.false_cancel
        ),
        f"The script had exited with status {facts.details.get('status')} before; RequeueExit with a slow epilog would "
        "look the same.": verdict.cause == "not_logged" and facts.details.get("status", "0") != "0",
    }
    return [text for text, applies in cautions.items() if applies]


def put_in_words(verdict: Requeue, facts: Facts) -> None:
    lag = verdict.launch_lag_seconds
    words = {
        "node": verdict.node or "the node",
        "name": verdict.node or "NODE",
        "job": facts.job,
        "status": facts.details.get("status", "other than 0"),
        "by": f" by job {facts.details['by']}" if "by" in facts.details else "",
        "above": f" above {lag:g} s" if lag and facts.launched_after_seconds else "",
    }
    verdict.summary = _SUMMARIES[verdict.cause].format(**words)
    verdict.explanation, verdict.cautions = _explanation(verdict, facts), _cautions(verdict, facts)
    verdict.next_steps = [step.format(**words) for step in _NEXT_STEPS[verdict.cause]]
    if verdict.ran_after_requeue:
        verdict.next_steps.append(
            "Check the output for a second writer. `slurmkit guard || exit` stops such a copy early."
        )
