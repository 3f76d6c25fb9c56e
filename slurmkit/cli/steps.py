"""slurmkit steps."""

from __future__ import annotations

import os
import shlex

import click

from slurmkit.cli.options import clusters_option, python_option
from slurmkit.cli.output import print_json, print_lines, print_table, size_cell, to_text
from slurmkit.diagnose.steps import RunningStep, StepsReport, inspect_steps
from slurmkit.notation.job_ids import parse_job_id
from slurmkit.slurm.controller import connect, require_job

_HEADINGS = ("STEP", "NAME", ">NODES", ">TASKS", ">CPUS", ">MEMORY", ">GPUS", "OVERLAP", "SRUN")


def _cells(job_id: int, step: RunningStep) -> list[object]:
    cells: list[object] = [f"{job_id}.{step.step}", to_text(step.name or "")[:20], len(step.nodes), step.tasks]
    if step.step.isdigit():
        overlap = {True: "yes", False: "no", None: None}[step.overlap]
        cells += [step.cpus, size_cell(step.memory_bytes), step.gpus, overlap, f"{step.srun_host}:{step.srun_pid}"]
    return cells


def _show(report: StepsReport) -> None:
    if not report.steps and not report.waiting:
        print_lines([f"Job {report.job_id} is {report.state} and has no steps."])
        return
    print_table(_HEADINGS, (_cells(report.job_id, step) for step in report.steps))
    for waiting in report.waiting:
        click.secho(f"\nWaiting: srun with PID {waiting.srun_pid} on {to_text(str(waiting.srun_host))}", bold=True)
        details = {"command": shlex.join(waiting.command or ()), "likely cause": waiting.cause, "fix": waiting.fix}
        print_lines(f"  {label}: {text}" for label, text in details.items() if text)
    if not report.waiting:
        click.echo("No srun is waiting.")


@click.command()
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@clusters_option
@python_option
def steps(job_id: str | None, as_json: bool, clusters: str | None, python: str) -> int:
    """Show what each step of a job holds, and why an srun waits.

    Use it when srun says "step creation temporarily disabled". JOB defaults to the current job. Exits with 1 if an
    srun waits.

    \b
    Example:
      slurmkit steps 1234
    """
    if job_id is None and (not (job_id := os.environ.get("SLURM_JOB_ID")) or clusters is not None):
        raise click.UsageError("outside a job, and with -M, give a job id, as in `slurmkit steps 1234`.")
    job = require_job(parse_job_id(job_id), clusters)
    if job.array_job_id and job.array_task_id is None:
        raise click.UsageError(f"job {job.job_id} is an array; name one of its tasks, as in {job.job_id}_1.")
    report = inspect_steps(job, connect(job.cluster).steps(job, details=True), python)
    if as_json:
        print_json(report)
    else:
        _show(report)
    return int(bool(report.waiting))
