"""A job's steps, and its sruns that wait. These records are `slurmkit steps --json`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from dataclasses import dataclass, field

from slurmkit.errors import SlurmCommandError
from slurmkit.host import Host
from slurmkit.model import step_model
from slurmkit.model.job import Job, Step
from slurmkit.model.step_model import CPUS, GPUS, MEMORY, Amounts, Holder
from slurmkit.model.step_request import StepRequest, read_request
from slurmkit.notation.gres import count_gres_gpus
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB
from slurmkit.slurm.commands import installed_release
from slurmkit.usage.live.probe import Srun, read_srun
from slurmkit.usage.live.sources import PROBE_STEP_NAME, ProbeSettings, step_messages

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
    short_of: list[str] = field(default_factory=list)
    held_by: list[str] = field(default_factory=list)
    cause: str = ""
    flags: list[str] = field(default_factory=list)
    fix: str | None = None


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


def _read_sruns(job: Job, steps: list[Step], host: Host, settings: ProbeSettings, most_hosts: int) -> Sruns:
    """Read each srun's command line, here where possible.

    If one waits, the job's owner also reads them on its nodes.
    """
    here = host.short_hostname()
    nodes_of_job = set(job.nodes)
    found: Sruns = {}
    elsewhere: dict[str, list[int]] = {}
    for step in steps:
        if step.srun_host and step.srun_pid:
            is_here = step.srun_host.partition(".")[0] == here and not job.cluster
            if srun := read_srun(host, step.srun_pid, job.job_id, same_host=is_here):
                found[step.srun_host, step.srun_pid] = srun
            elif step.srun_host in nodes_of_job:
                elsewhere.setdefault(step.srun_host, []).append(step.srun_pid)
    if job.user_id == os.geteuid() and any(step.step is None for step in steps):
        for node in list(elsewhere)[:most_hosts]:
            found |= _read_on_node(job, node, elsewhere[node], settings)
    return found


def _granted(job: Job) -> dict[str, Amounts]:
    # CPU ids count both threads of a core even for a job that uses one.
    cpus_per_id = job.total_cpus / (sum(len(layout.slurm_cpu_ids) for layout in job.layout.values()) or 1)
    return {
        node: {CPUS: len(one.slurm_cpu_ids) * cpus_per_id, MEMORY: one.memory_bytes, GPUS: count_gres_gpus(one.gres)}
        for node, one in job.layout.items()
    }


def _memory_bytes(step: Step) -> int | None:
    """Return the step's memory over all its nodes."""
    return step.granted.tres.get("mem", 0) * MIB if step.granted else None


def _gpus(step: Step, request: StepRequest | None, granted: dict[str, Amounts]) -> int | None:
    """Count the step's GPUs over all its nodes.

    A step that names no GPUs gets all of the job's, and Slurm's record may not show them.
    """
    if step.granted and "gres/gpu" in step.granted.tres:
        return step.granted.gpus
    if request and request.gpus == 0:
        return 0
    if step.requested_gpus:
        return step.requested_gpus
    whole = int(sum(granted[node][GPUS] for node in step.nodes if node in granted))
    return whole if request or not whole else None


def _running_step(
    step: Step, srun: Srun | None, request: StepRequest | None, granted: dict[str, Amounts]
) -> RunningStep:
    # Without its variables, SLURM_OVERLAP may be set and we would not know.
    knows_overlap = srun and request and (request.overlap or srun.variables is not None)
    return RunningStep(
        step=step.step or "",
        name=step.name,
        nodes=list(step.nodes),
        tasks=step.tasks,
        cpus=step.cpus if step.is_numbered else None,
        memory_bytes=_memory_bytes(step) if step.is_numbered else None,
        gpus=_gpus(step, request, granted) if step.is_numbered else None,
        overlap=request.overlap if request and knows_overlap else None,
        srun_host=step.srun_host,
        srun_pid=step.srun_pid,
        command=srun.argv if srun else None,
    )


def _holder(step: RunningStep, request: StepRequest | None, granted: dict[str, Amounts]) -> Holder:
    """Divide a step's totals, which are all that Slurm gives, among its nodes as the job's are divided."""
    # Slurm records all that a step with --mem=0 may use, although it reserves none.
    memory = 0 if request and request.memory_bytes == 0 else step.memory_bytes or 0
    held: dict[str, dict[str, float]] = {node: {} for node in step.nodes if node in granted}
    for resource, total in ((CPUS, step.cpus or 0), (MEMORY, memory), (GPUS, step.gpus)):
        whole = sum(granted[node][resource] for node in held)
        share = total / whole if total is not None and whole else 1
        for node, amounts in held.items():
            amounts[resource] = granted[node][resource] * share
    return Holder(step.step, held, overlap=bool(step.overlap))


def explain_steps(job: Job, steps: list[Step], sruns: Sruns, release: Release) -> StepsReport:
    granted, report = _granted(job), StepsReport(job.job_id, job.state, [], [])
    requests = {
        where: read_request(srun.options(release), srun.variables or {}, release, len(job.nodes) or 1)
        for where, srun in sruns.items()
    }
    for step in steps:
        where = step.srun_host, step.srun_pid
        if step.step:
            report.steps.append(_running_step(step, sruns.get(where), requests.get(where), granted))
    numbered = [step for step in report.steps if step.step.isdigit()]
    holders = [_holder(step, requests.get((step.srun_host, step.srun_pid)), granted) for step in numbered]

    @functools.cache  # a farm has thousands of sruns that ask for the same
    def blocking(request: StepRequest) -> dict[str, list[str]]:
        return step_model.blocking_steps(granted, holders, request, release)

    for where in ((step.srun_host, step.srun_pid) for step in steps if not step.step):
        waiting = WaitingStep(*where, command=sruns[where].argv if where in sruns else None)
        if not (request := requests.get(where)):
            waiting.cause = "unknown: its command line cannot be read from here"
            waiting.fix = f"run `slurmkit steps {job.job_id}` on {waiting.srun_host} as {job.user}"
        elif not (by_resource := blocking(request)):
            waiting.cause = "unknown: its request fits what is free"
        else:
            waiting.short_of = list(by_resource)
            waiting.held_by = sorted({name for names in by_resource.values() for name in names}, key=int)
            names = ", ".join(waiting.held_by)
            subject = f"step {names} holds" if len(waiting.held_by) == 1 else f"steps {names} hold"
            waiting.flags = step_model.flags_to_share(waiting.short_of, request, release)
            finding = step_model.explain_wait(waiting.short_of, waiting.flags, request, release, subject)
            waiting.cause, waiting.fix = finding.message, finding.fix
        report.waiting.append(waiting)
    return report


def inspect_steps(job: Job, steps: list[Step], python: str, most_hosts: int = MOST_HOSTS) -> StepsReport:
    """Report what each step holds, and why an srun waits. `python` is the one that has slurmkit on the job's nodes."""
    steps = [step for step in steps if step.name != PROBE_STEP_NAME]
    settings = ProbeSettings(window_seconds=0, once=True, timeout_seconds=30, python=python)
    return explain_steps(job, steps, _read_sruns(job, steps, Host(), settings, most_hosts), installed_release())
