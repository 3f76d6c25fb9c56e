"""slurmkit time-left and slurmkit requeue."""

import logging

import click

import slurmkit
from slurmkit.cli.output import remark


@click.command("time-left")
def time_left() -> int:
    """Print the whole seconds until this job's time limit.

    Outside a job, or in one with no limit, it prints nothing and exits 1. Each call asks the controller once.

    \b
    Example:
      if left=$(slurmkit time-left) && ((left < 600)); then slurmkit requeue; fi
    """
    logging.basicConfig(format="slurmkit: %(message)s")
    if (left := slurmkit.time_left()) is None:
        remark("there is no time limit, as this is no job or a job that has none")
        return 1
    click.echo(int(left.total_seconds()))
    return 0


@click.command()
def requeue() -> None:
    """Put this job, or this task of an array, back in the queue.

    It does not return, unless the job cannot be requeued. The job's script runs again from its start.

    \b
    Example:
      ./simulate --stop-after 3h --checkpoint state; [ -e finished ] || slurmkit requeue
    """
    logging.basicConfig(format="slurmkit: %(message)s")
    slurmkit.requeue()
