"""A job's steps, and its sruns that wait. These records are `slurmkit steps --json`."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass

from slurmkit.errors import SlurmCommandError
from slurmkit.host import Host
from slurmkit.slurm.commands import installed_version
from slurmkit.slurm.from_commands import CommandBackEnd
from slurmkit.slurm.overlap import STEP_NAME
from slurmkit.slurm.records import Job, Step
from slurmkit.usage.sources import ProbeSettings, step_messages
from slurmkit.usage.srun_options import Srun, read_request, read_srun
from slurmkit.usage.waiting import likely_cause, step_gpus, step_memory_bytes

MOST_HOSTS = 4  # each costs the job one short step
Sruns = dict[tuple["str | None", "int | None"], Srun]


@dataclass
class RunningStep:
    step: str
    name: str | None
    nodes: list[str]
    tasks: int | None
    cpus: int | None
    memory_bytes: int | None
    gpus: int | None
    overlap: bool | None
    srun_host: str | None
    srun_pid: int | None
    command: list[str] | None


@dataclass
class WaitingStep:
    srun_host: str | None
    srun_pid: int | None
    command: list[str] | None
    short_of: list[str]
    held_by: list[str]
    cause: str
    flags: list[str]
    fix: str | None


@dataclass
class StepsReport:
    job_id: int
    state: str
    steps: list[RunningStep]
    waiting: list[WaitingStep]


def _read_on_node(job: Job, node: str, pids: list[int], settings: ProbeSettings) -> Sruns:
    command = settings.probe("-", "sruns", job.job_id, *pids)
    messages = step_messages(job, [node], command, settings.timeout_seconds, lambda: False)
    with contextlib.closing(messages), contextlib.suppress(SlurmCommandError, ValueError, TypeError):
        answer = next(message for _, message in messages if message)
        return {(node, pid): Srun(*srun) for pid, srun in zip(pids, json.loads(answer)) if srun}
    return {}


def _read_sruns(job: Job, steps: list[Step], host: Host, settings: ProbeSettings) -> Sruns:
    """Here where possible. If an srun waits, its job's owner can also read them on the job's nodes."""
    here = host.hostname().partition(".")[0]
    found: Sruns = {}
    elsewhere: dict[str, list[int]] = {}
    for step in steps:
        if step.srun_host and step.srun_pid:
            if srun := read_srun(host, step.srun_pid, job.job_id, same_host=step.srun_host.partition(".")[0] == here):
                found[step.srun_host, step.srun_pid] = srun
            elif step.srun_host in job.nodes:
                elsewhere.setdefault(step.srun_host, []).append(step.srun_pid)
    if job.user_id == os.geteuid() and any(step.step is None for step in steps):
        for node in list(elsewhere)[:MOST_HOSTS]:
            found |= _read_on_node(job, node, elsewhere[node], settings)
    return found


def explain_steps(job: Job, steps: list[Step], sruns: Sruns, release: tuple[int, int]) -> StepsReport:
    report = StepsReport(job.job_id, job.state, [], [])
    requests = {key: read_request(srun, release) for key, srun in sruns.items()}
    running = [(step, requests.get((step.srun_host, step.srun_pid))) for step in steps if step.step]
    for step in steps:
        where = step.srun_host, step.srun_pid
        srun, request = sruns.get(where), requests.get(where)
        command = srun.argv if srun else None
        if step.step:
            holds = (step.cpus, step_memory_bytes(step), step_gpus(job, step, request))
            # Without its variables, SLURM_OVERLAP may be set and we would not know.
            overlap = request.overlap if srun and request and (request.overlap or srun.variables is not None) else None
            counts = holds if step.step.isdigit() else (None, None, None)
            report.steps.append(
                RunningStep(step.step, step.name, list(step.nodes), step.tasks, *counts, overlap, *where, command)
            )
        elif request and (cause := likely_cause(job, request, running, release)):
            report.waiting.append(WaitingStep(step.srun_host, step.srun_pid, command, *cause))
        else:
            why = "its request fits what is free" if request else "its command line cannot be read from here"
            fix = None if request else f"run `slurmkit steps {job.job_id}` on {step.srun_host} as {job.user}"
            report.waiting.append(WaitingStep(*where, command, [], [], f"unknown: {why}", [], fix))
    return report


def inspect_steps(job: Job, settings: ProbeSettings) -> StepsReport:
    # Through scontrol, because pyslurm tells neither a step's memory nor its GPUs.
    steps = [step for step in CommandBackEnd().steps(job) if step.name != STEP_NAME]
    return explain_steps(job, steps, _read_sruns(job, steps, Host(), settings), installed_version())
