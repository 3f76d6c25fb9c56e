"""slurmkit steps."""

from __future__ import annotations

import os
import shlex
import sys

import click
from rich.text import Text

import slurmkit
from slurmkit.cli.plain import to_json, to_text
from slurmkit.cli.tables import UNKNOWN, new_console, new_table, size
from slurmkit.diagnose.steps import StepsReport, inspect_steps
from slurmkit.usage.sources import ProbeSettings


def _show(report: StepsReport) -> None:
    console = new_console()
    if not report.steps and not report.waiting:
        console.print(Text(f"Job {report.job_id} is {report.state} and has no steps."))
        return
    table = new_table("STEP", "NAME", ">NODES", ">TASKS", ">CPUS", ">MEMORY", ">GPUS", "OVERLAP", "SRUN")
    for step in report.steps:
        cells = [f"{report.job_id}.{step.step}", to_text(step.name or "")[:20], len(step.nodes), step.tasks]
        if step.step.isdigit():
            overlap = {True: "yes", False: "no", None: None}[step.overlap]
            cells += [step.cpus, size(step.memory_bytes), step.gpus, overlap, f"{step.srun_host}:{step.srun_pid}"]
        table.add_row(*(Text(UNKNOWN if cell is None else to_text(str(cell))) for cell in cells))
    console.print(table)
    for waiting in report.waiting:
        console.print(Text(f"\nWaiting: srun with PID {waiting.srun_pid} on {to_text(str(waiting.srun_host))}", "bold"))
        command = waiting.command and shlex.join(waiting.command)
        for label, text in (("command", command), ("likely cause", waiting.cause), ("fix", waiting.fix)):
            if text:
                console.print(Text(f"  {label}: {to_text(text)}"), soft_wrap=True)
    if not report.waiting:
        console.print("No srun is waiting.")


@click.command()
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--python", default=sys.executable, metavar="PATH", help="The Python that has slurmkit on the nodes.")
def steps(job_id: str | None, as_json: bool, python: str) -> int:
    """Show what each step of a job holds, and why an srun waits.

    Use it when srun says "step creation temporarily disabled". JOB defaults to the current job. Exits with 1 if an
    srun waits.

    \b
    Example:
      slurmkit steps 1234
    """
    if job_id is None and not (job_id := os.environ.get("SLURM_JOB_ID")):
        raise click.UsageError("this is not inside a job; give a job id, as in `slurmkit steps 1234`.")
    job = slurmkit.job(job_id)
    if job.array_job_id and job.array_task_id is None:
        raise click.UsageError(f"job {job.job_id} is an array; name one of its tasks, as in {job.job_id}_1.")
    report = inspect_steps(job, ProbeSettings(0, True, 30, python))
    if as_json:
        click.echo(to_json(report))
    else:
        _show(report)
    return int(bool(report.waiting))
