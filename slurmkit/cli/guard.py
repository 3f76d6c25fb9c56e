"""slurmkit guard."""

import click

from slurmkit.cli.output import remark
from slurmkit.diagnose.requeue.superseded import check


@click.command()
def guard() -> int:
    """Exit 1 if Slurm has abandoned this copy of the job.

    It exits 0 otherwise, also when it cannot tell. It is a check, not a lock.

    \b
    Example:
      slurmkit guard || exit 0
    """
    abandoned, reason = check()
    if abandoned is not False:
        remark(f"{'Slurm has abandoned this copy' if abandoned else 'cannot tell, so going on'}: {reason}")
    return 1 if abandoned else 0
