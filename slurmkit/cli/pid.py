"""slurmkit pid."""

from __future__ import annotations

import sys

import click

from slurmkit.cli.output import print_json, to_text
from slurmkit.host import Host
from slurmkit.notation.cpulist import format_cpu_list
from slurmkit.usage.live.job_of_pid import ProcessReport, job_of_pid


def _describe(found: ProcessReport) -> str:
    process = f"PID {found.pid}" + (f" ({to_text(found.name)})" if found.name is not None else "")
    if not found.in_job:
        return f"{process} is not in a job"
    facts = {
        "user": found.user,
        "node": found.node,
        "job's Linux CPUs": format_cpu_list(found.cpus),
        "job's Slurm CPU ids": format_cpu_list(found.slurm_cpu_ids),
        "may run on Linux CPUs": format_cpu_list(found.affinity),
        "last ran on Linux CPU": None if found.last_cpu is None else str(found.last_cpu),
    }
    step = f", step {to_text(found.step)}" if found.step else ""
    lines = (f"  {label:23}{to_text(value or 'unknown')}" for label, value in facts.items())
    return "\n".join([f"{process} is in job {found.job_id or found.sluid}{step}", *lines])


@click.command()
@click.argument("number", metavar="PID", type=click.IntRange(1, 2**31 - 1))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def pid(number: int, as_json: bool) -> None:
    """Show the job, step, user and CPUs of a process on this machine.

    \b
    Example:
      slurmkit pid "$(pgrep -n python)"
    """
    if sys.platform != "linux":
        raise click.UsageError("slurmkit pid reads Linux's /proc; run it on one of the cluster's nodes.")
    found = job_of_pid(number, Host())
    if as_json:
        print_json(found)
    else:
        click.echo(_describe(found))
