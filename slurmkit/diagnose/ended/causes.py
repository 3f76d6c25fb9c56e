"""The verdicts on a job that Slurm or a person stopped, that ran out of memory, or that never ran its script."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import NamedTuple

from slurmkit.diagnose import commands, words
from slurmkit.diagnose.ended.ending import AT_ONCE, WENT_ON, Ending, cite
from slurmkit.diagnose.ended.exit_codes import OUT_OF_MEMORY, OUTPUT_NOT_OPENED
from slurmkit.diagnose.requeue.explanations import about_failed_node
from slurmkit.diagnose.verdict import Verdict
from slurmkit.model.advice import TIGHT_PERCENT, Measurement, is_idle, suggest
from slurmkit.model.job import ExitCode, Job
from slurmkit.model.next_steps import Next, NextStep
from slurmkit.model.peaks import DEFAULT_INTERVAL_SECONDS, Sampling
from slurmkit.notation.sizes import MIB, format_bytes, format_slurm_memory
from slurmkit.notation.times import whole_minutes

_IDLE = "It was idle: it used next to no CPU, and no GPU that Slurm knows of."
_PERHAPS_AT_WORK = (
    "Whether it hung is not certain: it may have printed up to its end, and work such as a download needs little CPU."
)


def was_idle(ending: Ending) -> bool | None:
    """None if accounting may lack some of its CPU time, and has too little to show that it worked."""
    from slurmkit.usage.totals.accounting import measure  # slow to import

    measured = measure(ending.job, ending.sampling or Sampling(DEFAULT_INTERVAL_SECONDS, may_count_cache=True))
    at_least = round(1000 * (measured.totals.cpu_seconds or 0))
    if not measured.run:
        return None
    run = measured.run._replace(used_gpus=any(step.gpu_percent for step in ending.job.steps))
    if not is_idle(run._replace(cpu_milliseconds=at_least)):
        return False if at_least else None
    return is_idle(run) or None


def _filled_its_memory(job: Job) -> bool:
    peak = max((step.largest_peak_bytes or 0 for step in job.steps), default=0)
    return 100 * peak >= TIGHT_PERCENT * job.granted.mib_per_node * MIB > 0


def judge_node_failure(ending: Ending) -> Verdict:
    if ending.job.why.text == "PartitionDown" or ending.lines("killed_with_partition"):
        summary = f"Job {ending.name} was ended{ending.after} because its partition was removed."
        return Verdict("node_failure", summary, ["Slurm shows that as NODE_FAIL."], [Next.SUBMIT_ELSEWHERE()])
    if ending.job.state == "NODE_FAIL" and not ending.has_started:
        summary = f"Job {ending.name} was ended before it started, because its partition or its nodes were removed."
        return Verdict("node_failure", summary, next_steps=[Next.SUBMIT_ELSEWHERE()])
    logged = [node for line in ending.lines("killed_with_node") for node in line.nodes]
    node = (
        ending.job.failed_node
        or next(iter(logged), None)
        or (ending.job.nodes[0] if len(ending.job.nodes) == 1 else None)
    )
    never_booted = ending.job.state == "BOOT_FAIL"
    happened, advice = about_failed_node(node, ending.node_lines, never_booted)
    summary = (
        f"Job {ending.name} ended{ending.after} because {'node ' if node else 'one of its nodes'}{node or ''} failed."
    )
    if ending.node_lines or never_booted:
        summary += f" {happened}"
    elif reason := ending.node_reasons.get(node or ""):
        summary += f' It is now out of service, with the reason "{reason}".'
        advice = Next.ASK_ABOUT_REASON()
    steps = [Next.REQUEUE_NEXT_TIME(), advice]
    others = [f'{name} is now out of service: "{why}".' for name, why in ending.node_reasons.items() if name != node]
    return Verdict("node_failure", summary, [*map(cite, ending.node_lines), *words.first_few(others, "node")], steps)


def judge_preempted(ending: Ending) -> Verdict:
    by = next((f" by job {line.details['by']}" for line in ending.events if "by" in line.details), "")
    evidence = ["Slurm starts a preempted job again only with --requeue, and where the site's PreemptMode is REQUEUE."]
    return Verdict(
        "preempted", f"Job {ending.name} was preempted{by}{ending.after}.", evidence, [Next.AVOID_PREEMPTION()]
    )


def _more_time(ending: Ending) -> NextStep:
    job, most = ending.job, ending.ceiling.time
    if job.time_limit and most == job.time_limit:
        return Next.SAVE_AND_GO_ON()
    elapsed, limit = (int(time.total_seconds()) if time else 0 for time in (job.elapsed, job.time_limit))
    more = suggest(Measurement(elapsed, limit, out_of_time=True))
    if most and job.time_limit and most > job.time_limit:  # a job that had more has a QOS that lifts the limit
        more = more._replace(minutes=min(more.minutes or 0, whole_minutes(most)))
    options = f"--time={more.options()['time']}" if limit else "twice its --time"
    # An average cannot show a job that worked, and then hung when a part of it failed.
    may_have_hung = was_idle(ending) is not False or any(one.is_fatal for one in ending.messages)
    return (Next.MORE_TIME_IF_BUSY if may_have_hung else Next.MORE_TIME)(options=options)


def judge_time_limit(ending: Ending) -> Verdict:
    logged = [line.details["why"] for line in ending.lines("timed_out") if "why" in line.details]
    if ending.job.state == "DEADLINE":
        summary = f"Job {ending.name} was ended{ending.after}, because it could not finish by its --deadline."
        return Verdict("time_limit", summary, next_steps=[Next.LATER_DEADLINE()])
    if logged or "at or exceeds" in ending.job.why.text:
        summary = (
            f"Job {ending.name} was ended{ending.after} by a limit: {logged[0] if logged else ending.job.why.text}."
        )
        return Verdict("time_limit", summary, next_steps=[Next.ASK_FOR_MORE()])
    if ending.job.why.text.startswith("Reservation"):
        return Verdict("time_limit", f"Job {ending.name} was ended{ending.after}, when its reservation ended.")
    if ending.job.why.text == "InactiveLimit" or any(
        "inactivity" in line.record.text for line in ending.lines("timed_out")
    ):
        summary = f"Job {ending.name} was ended because its salloc or srun had stopped answering (InactiveLimit)."
        return Verdict("time_limit", summary, next_steps=[Next.USE_SBATCH()])
    limit = f" of {words.span(ending.job.time_limit)}" if ending.job.time_limit else ""
    summary = f"Job {ending.name} reached its time limit{limit}, and Slurm killed it."
    if idle := was_idle(ending):
        verdict = Verdict("time_limit", f"{summary} {_IDLE}", next_steps=[Next.FIND_THE_HANG()], causes=["idle"])
        if ending.may_have_printed_late:
            verdict.summary += f" {_PERHAPS_AT_WORK}"
            verdict.next_steps = [Next.FIND_THE_HANG_IF_STUCK(), _more_time(ending)]
        if _filled_its_memory(ending.job):
            verdict.summary += " It came close to its memory limit, at which a job may stall and not be killed."
            verdict.next_steps.insert(0, Next.MORE_MEMORY_FIRST())
        return verdict
    unknown = ["Nothing here has measured its use of CPUs and GPUs, which would tell whether it hung."]
    return Verdict("time_limit", summary, unknown if idle is None else [], [_more_time(ending)])


def judge_cancelled(ending: Ending) -> Verdict:
    if ending.job.why.text == "DependencyNeverSatisfied" or ending.lines("killed_for_dependency"):
        summary = f"Slurm cancelled job {ending.name}, because a job that it depended on did not end as it required."
        return Verdict("cancelled", summary, next_steps=[Next.SUBMIT_BOTH()])
    logged = [int(line.details["uid"]) for line in ending.lines("kill_request") if "uid" in line.details]
    user_id = ending.job.cancelled_by if ending.job.cancelled_by is not None or not logged else logged[-1]
    if user_id is None and ending.lines("cancelled"):
        summary = f"Job {ending.name} was cancelled by its own salloc or srun, as Ctrl-C or a closed terminal does."
        return Verdict("cancelled", summary)
    if user_id is None:
        unknown = "Nothing that can be read here says who cancelled it. The controller's log does."
        return Verdict("cancelled", f"Job {ending.name} was cancelled{ending.after}.", [unknown])
    who, steps = words.user_name(user_id), []
    if user_id == ending.job.user_id:
        who += ", its own user,"
    elif user_id == 0:
        who += ", that is, by an admin or by Slurm itself,"
        steps = [Next.ASK_ADMINS()]
    return Verdict("cancelled", f"Job {ending.name} was cancelled by {who}{ending.after}".rstrip(",") + ".", [], steps)


def judge_step_out_of_time(ending: Ending) -> Verdict | None:
    steps = [f"{ending.name}.{step.step}" for step in ending.job.steps if step.state == "TIMEOUT"]
    steps += [one.details["step"] for one in ending.lines("step_stopped") if one.details.get("reason") == "TIME LIMIT"]
    if not steps:
        return None
    summary = f"Job {ending.name} failed{ending.after}, when step {steps[-1]} had reached its own time limit."
    if ending.job.state == "COMPLETED":
        summary = f"Step {steps[-1]} reached its own time limit, and Slurm killed it. {WENT_ON}"
    return Verdict("time_limit", summary, next_steps=[Next.MORE_TIME_FOR_STEP()])


class MemoryKill(NamedTuple):
    step: str | None  # a number, batch or extern
    used_bytes: int | None = None
    limit_bytes: int | None = None


def find_memory_kill(ending: Ending) -> MemoryKill | None:
    """The first kill for memory that any source shows."""
    for line in ending.lines("over_memory", "oom_kill"):
        used, limit = (int(line.details[name]) if name in line.details else None for name in ("used", "limit"))
        return MemoryKill(line.details.get("step", "").partition(".")[2] or None, used, limit)
    # The job's cgroup counts a kill for the extern and batch steps too, so a numbered step says more.
    killed = sorted(step.step or "" for step in ending.job.steps if step.state == "OUT_OF_MEMORY")
    if (
        killed
        or ending.job.state == "OUT_OF_MEMORY"
        or OUT_OF_MEMORY in (ending.job.exit_code, ending.job.steps_exit_code)
    ):
        return MemoryKill(killed[0] if killed else None)
    return None


def _more_memory(ending: Ending, kill: MemoryKill, limit_bytes: int | None) -> NextStep:
    job, most = ending.job, ending.ceiling.mib_per_node
    if not limit_bytes:
        return Next.MORE_MEMORY(options="twice its --mem")
    killed = Measurement(0, memory_bytes=limit_bytes, peak_bytes=kill.used_bytes, out_of_memory=True)
    more, had = suggest(killed), job.granted.mib_per_node
    if limit_bytes < had * MIB and (kill.step or "").isdigit():
        # An srun that asks for more than its job has is refused.
        mem = more._replace(mib=min(more.mib or had, had)).options()["mem"]
        return Next.MORE_MEMORY_FOR_STEP(memory=words.memory(had), options=f"--mem={mem}")
    if most and most * MIB <= limit_bytes:
        return Next.LARGER_NODES()
    if most and most < (more.mib or 0):
        return Next.MORE_MEMORY(options=f"--mem={format_slurm_memory(most)}")
    options = f"--mem={more.options()['mem']}"
    if job.requested.mib_per_cpu:
        by_cpu = killed._replace(memory_is_divided=True, mib_per_cpu=job.requested.mib_per_cpu)
        options += f" or --mem-per-cpu={suggest(by_cpu).options()['mem-per-cpu']}"
    return Next.MORE_MEMORY(options=options)


def judge_memory(ending: Ending, kill: MemoryKill) -> Verdict:
    record = next((step for step in ending.job.steps if step.step == kill.step), None)
    mib = record.granted.mib_per_node if record and record.granted else None
    limit_bytes = kill.limit_bytes or (mib or ending.job.granted.mib_per_node or 0) * MIB or None
    has_unknown_share = not (kill.limit_bytes or mib) and (kill.step or "").isdigit()
    summary = f"Job {ending.name} ran out of memory"
    if kill.step == "batch":
        summary += " in its batch script"
    elif kill.step:
        summary += f" in step {ending.name}.{kill.step}" + (f" ({record.name})" if record else "")
    granted = f"{words.memory((limit_bytes or 0) // MIB)} that it was granted" + (
        " on a node" if len(ending.job.nodes) > 1 else ""
    )
    if limit_bytes and kill.used_bytes:
        summary += f": it used {format_bytes(kill.used_bytes)}, against the {granted}"
    elif limit_bytes and has_unknown_share:
        summary += f". The whole job had {words.memory(limit_bytes // MIB)}" + (
            " on a node" if len(ending.job.nodes) > 1 else ""
        )
    elif limit_bytes:
        summary += f": it used up the {granted}"
    summary += "."
    if ending.job.state == "COMPLETED":
        summary += f" {WENT_ON}"
    verdict = Verdict("out_of_memory", summary, next_steps=[_more_memory(ending, kill, limit_bytes)])
    if has_unknown_share:
        verdict.next_steps.append(Next.RAISE_STEPS_MEMORY())
    if record and record.largest_peak_bytes and not kill.used_bytes:
        peak = format_bytes(record.largest_peak_bytes)
        verdict.evidence.append(f"Accounting saw {peak} in its largest task. It samples, so it can miss the peak.")
    return verdict


def judge_output_path(ending: Ending) -> Verdict | None:
    logged, problem = ending.lines("cannot_open"), ending.unopened
    wrote_nothing = not ending.last_lines and (ending.job.elapsed or timedelta()) <= AT_ONCE
    is_hidden = (ending.may_hide_unopened_output and ending.job.exit_code == ExitCode(status=1) and wrote_nothing) and (
        problem or (ending.full_directory and ending.left_no_output)
    )
    if not (logged or ending.job.exit_code == OUTPUT_NOT_OPENED or is_hidden):
        return None
    never_ran = "seems never to have run" if is_hidden and not logged else "never ran"
    summary = f"Job {ending.name} {never_ran} its script, because Slurm could not open "
    steps = [Next.WRITABLE_OUTPUT()]
    evidence = []
    if problem:
        summary += f"{problem.path}: {problem.why}."
        if problem.path == ending.job.input_path:
            steps = [Next.READABLE_INPUT()]
        elif problem.lacks_working_directory:
            steps = [Next.CHECK_DIRECTORY()]
        elif problem.needs_mkdir:
            steps.insert(0, Next.MAKE_DIRECTORY(command=commands.typed("mkdir", "-p", os.path.dirname(problem.path))))
    elif logged:
        summary += f"its std{logged[0].details['stream']} file {logged[0].details['why'].rstrip('.')}."
    else:
        summary += f"its output file {words.listed(ending.paths, 'or')}".rstrip() + "."
        evidence.append("Check that the path exists on the node too, and that its disk and your quota have room.")
        evidence.append("An --input file that cannot be read ends a job in the same way.")
    if not logged:
        shown = "exit status 1" if is_hidden else "signal 53"
        evidence.append(f"Slurm shows a file that it could not open as {shown}.")
    if is_hidden and not logged:
        evidence.append("If the path has changed since, as when its directory was moved, the script itself failed.")
    return Verdict("output_path", summary, evidence, steps)


def judge_not_launched(ending: Ending) -> Verdict | None:
    if "Constraints" in ending.job.why.text and not ending.has_started:
        summary = f"Job {ending.name} was refused, because no set of nodes can meet its request."
        return Verdict("resources", summary, next_steps=[Next.LINT()])
    failed = ending.lines("prolog_failed", "launch_failed")
    # Older releases put this line in place of the script, and newer ones cancel the job and drain the node.
    is_replaced = len(ending.last_lines) == 1 and ending.last_lines[0].startswith("Error running slurm prolog")
    is_drained = ending.left_no_output and any(reason.startswith("Prolog") for reason in ending.node_reasons.values())
    if failed or is_replaced or (is_drained and ending.job.cancelled_by != ending.job.user_id):
        is_launch = failed and failed[0].kind == "launch_failed"
        what = "its node could not launch it" if is_launch else "the site's prolog failed"
        steps = [Next.SUBMIT_AND_TELL()]
        return Verdict("node_failure", f"Job {ending.name} never ran, because {what}.", [*map(cite, failed)], steps)
    return None
