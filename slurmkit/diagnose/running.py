"""The verdict on a job that holds its nodes."""

from __future__ import annotations

import shlex

from slurmkit.diagnose import words
from slurmkit.diagnose.cluster import Cluster
from slurmkit.diagnose.pending.wording import is_foreseeable
from slurmkit.diagnose.verdict import Verdict
from slurmkit.errors import SlurmCommandError
from slurmkit.slurm.job_details import JobDetails

_PAUSED = {
    "CONFIGURING": "has its nodes, {nodes}, and waits for them to boot or for the site's prolog. It goes on by itself.",
    "SUSPENDED": "is suspended on {nodes}. After preemption or gang scheduling it goes on by itself, and after "
    "`scontrol suspend` an admin must resume it.",
    "STOPPED": "was stopped on {nodes} by SIGSTOP, and keeps its nodes.",
}


def _blocked_step(details: JobDetails, cluster: Cluster, python: str) -> Verdict | None:
    steps = cluster.controller.steps(details.job)
    if all(step.step for step in steps):
        return None
    from slurmkit.diagnose.steps import inspect_steps  # slow to import

    with_layout = (job for job in cluster.controller.jobs(details.name) if job.job_id == details.job.job_id)
    waiting = inspect_steps(next(with_layout, details.job), steps, python, most_hosts=1).waiting
    if not waiting:
        return None
    first = next((srun for srun in waiting if srun.short_of), waiting[0])
    sruns = "an srun in it waits" if len(waiting) == 1 else f"{len(waiting):,} sruns in it wait"
    cause = f"The likely cause is that {first.cause}" if first.short_of else f"The cause is {first.cause}"
    commands = [
        f"The srun with PID {srun.srun_pid} on {srun.srun_host} waits"
        + (f": {shlex.join(srun.command)}" if srun.command else ".")
        for srun in waiting
    ]
    return Verdict(
        "blocked_step",
        f"Job {details.name} is running, but {sruns} for its step to start. {cause}.",
        evidence=words.first_few(commands, "srun"),
        next_steps=[
            *([f"{first.fix[0].upper()}{first.fix[1:]}."] if first.fix else []),
            f"`slurmkit steps {details.name}` shows what each step holds.",
        ],
    )


def judge_running(details: JobDetails, cluster: Cluster, python: str) -> Verdict:
    """`python` is the one that has slurmkit on the job's nodes."""
    job, nodes = details.job, words.listed(details.job.nodes)
    evidence = [f"It started at {words.moment(job.start_time, cluster.now)}."] if job.start_time else []
    if job.end_time and is_foreseeable(job.end_time, cluster.now) and job.state == "RUNNING":
        evidence.append(f"Its time limit ends at {words.moment(job.end_time, cluster.now)}.")
    if job.state in _PAUSED:
        steps = [f"`scancel --signal=CONT {details.name}` lets it go on."] if job.state == "STOPPED" else []
        return Verdict("running", f"Job {details.name} {_PAUSED[job.state].format(nodes=nodes)}", evidence, steps)
    summary = f"Job {details.name} is running on {nodes}."
    if details.reason == "Prolog":
        return Verdict("running", f"{summary} Its script starts when the site's prolog has ended.", evidence)
    try:
        if blocked := _blocked_step(details, cluster, python):
            blocked.evidence += evidence
            return blocked
        summary += " No srun in it is waiting."
    except SlurmCommandError as error:
        evidence.append(f"Its steps could not be read ({error}).")
    return Verdict("running", summary, evidence, [f"`slurmkit top {details.name}` shows what it is doing."])
