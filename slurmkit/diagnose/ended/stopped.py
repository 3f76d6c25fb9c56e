"""A job that Slurm or a person stopped."""

from __future__ import annotations

from slurmkit.diagnose import words
from slurmkit.diagnose.ended.ending import WENT_ON, Ending, cite
from slurmkit.diagnose.requeue.wording import about_failed_node
from slurmkit.diagnose.verdict import Verdict
from slurmkit.notation.times import format_duration


def judge_node_failure(ending: Ending) -> Verdict:
    if ending.reason == "PartitionDown" or ending.lines("killed_with_partition"):
        summary = f"Job {ending.name} was ended{ending.after} because its partition was removed."
        return Verdict("node_failure", summary, ["Slurm shows that as NODE_FAIL."], ["Submit it to another partition."])
    if ending.state == "NODE_FAIL" and not ending.has_started:
        summary = f"Job {ending.name} was ended before it started, because its partition or its nodes were removed."
        return Verdict("node_failure", summary, next_steps=["Check the request with `sinfo`, and submit it again."])
    logged = [node for line in ending.lines("killed_with_node") for node in line.nodes]
    node = ending.failed_node or next(iter(logged), None) or (ending.nodes[0] if len(ending.nodes) == 1 else None)
    never_booted = ending.state == "BOOT_FAIL"
    happened, advice = about_failed_node(node, ending.node_lines, never_booted)
    summary = (
        f"Job {ending.name} ended{ending.after} because {'node ' if node else 'one of its nodes'}{node or ''} failed."
    )
    if ending.node_lines or never_booted:
        summary += f" {happened}"
    elif reason := ending.node_reasons.get(node or ""):
        summary += f' It is now out of service, with the reason "{reason}".'
        advice = "Ask the admins about that reason."
    steps = ["Submit it again. With --requeue, Slurm does that by itself.", advice]
    others = [f'{name} is now out of service: "{why}".' for name, why in ending.node_reasons.items() if name != node]
    return Verdict("node_failure", summary, [*map(cite, ending.node_lines), *words.first_few(others, "node")], steps)


def judge_preempted(ending: Ending) -> Verdict:
    by = next((f" by job {line.details['by']}" for line in ending.events if "by" in line.details), "")
    steps = [
        "Use a partition or QOS that is not preempted, or have it save its work as it goes.",
        "--requeue starts it again by itself only where the site's PreemptMode is REQUEUE.",
    ]
    return Verdict("preempted", f"Job {ending.name} was preempted{by}{ending.after}.", next_steps=steps)


def judge_time_limit(ending: Ending) -> Verdict:
    logged = [line.details["why"] for line in ending.lines("timed_out") if "why" in line.details]
    if ending.state == "DEADLINE":
        summary = f"Job {ending.name} was ended{ending.after}, because it could not finish by its --deadline."
        return Verdict(
            "time_limit", summary, next_steps=["Submit it again with a later --deadline or a shorter --time."]
        )
    if logged or "at or exceeds" in ending.reason:
        summary = f"Job {ending.name} was ended{ending.after} by a limit: {logged[0] if logged else ending.reason}."
        return Verdict("time_limit", summary, next_steps=["Ask the admins or the account's coordinator for more."])
    if ending.reason.startswith("Reservation"):
        return Verdict("time_limit", f"Job {ending.name} was ended{ending.after}, when its reservation ended.")
    if ending.reason == "InactiveLimit" or any("inactivity" in line.record.text for line in ending.lines("timed_out")):
        summary = f"Job {ending.name} was ended because its salloc or srun had stopped answering (InactiveLimit)."
        return Verdict("time_limit", summary, next_steps=["Use sbatch, or keep the terminal alive with tmux."])
    limit = f" of {words.span(ending.time_limit)}" if ending.time_limit else ""
    more = f", such as --time={format_duration(2 * ending.time_limit)}" if ending.time_limit else " (--time)"
    step = f"Submit it again with more time{more}. --signal=B:USR1@60 warns the script, so that it can save its work."
    return Verdict("time_limit", f"Job {ending.name} reached its time limit{limit}, and Slurm killed it.", [], [step])


def judge_cancelled(ending: Ending) -> Verdict:
    if ending.reason == "DependencyNeverSatisfied" or ending.lines("killed_for_dependency"):
        summary = f"Slurm cancelled job {ending.name}, because a job that it depended on did not end as it required."
        return Verdict("cancelled", summary, next_steps=["Ask `slurmkit why` about that job, and submit both again."])
    logged = [int(line.details["uid"]) for line in ending.lines("kill_request") if "uid" in line.details]
    user_id = ending.cancelled_by if ending.cancelled_by is not None or not logged else logged[-1]
    if user_id is None and ending.lines("cancelled"):
        summary = f"Job {ending.name} was cancelled by its own salloc or srun, as Ctrl-C or a closed terminal does."
        return Verdict("cancelled", summary)
    if user_id is None:
        unknown = "Nothing that can be read here says who cancelled it. The controller's log does."
        return Verdict("cancelled", f"Job {ending.name} was cancelled{ending.after}.", [unknown])
    who, steps = words.user_name(user_id), []
    if user_id == ending.user_id:
        who += ", its own user,"
    elif user_id == 0:
        who += ", that is, by an admin or by Slurm itself,"
        steps = ["Ask the admins why."]
    return Verdict("cancelled", f"Job {ending.name} was cancelled by {who}{ending.after}".rstrip(",") + ".", [], steps)


def judge_step_out_of_time(ending: Ending) -> Verdict | None:
    steps = [f"{ending.name}.{step.step}" for step in ending.steps if step.state == "TIMEOUT"]
    steps += [one.details["step"] for one in ending.lines("step_stopped") if one.details.get("reason") == "TIME LIMIT"]
    if not steps:
        return None
    summary = f"Job {ending.name} failed{ending.after}, when step {steps[-1]} had reached its own time limit."
    if ending.state == "COMPLETED":
        summary = f"Step {steps[-1]} reached its own time limit, and Slurm killed it. {WENT_ON}"
    return Verdict("time_limit", summary, next_steps=["Raise the --time of that srun, or leave it out."])
