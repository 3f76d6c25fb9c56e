"""slurmkit side."""

from __future__ import annotations

import os

import click

from slurmkit.cli.output import remark
from slurmkit.context import SALLOC, here, job_id_in
from slurmkit.host.become import become
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.side import as_step, without_gpus


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def side(command: tuple[str, ...]) -> None:
    """Run a helper that blocks no step and gets no GPU.

    From Slurm 22.05 it is an overlapping step. Before that any step blocks others, so it runs here, outside any step.

    \b
    Example:
      slurmkit side -- tensorboard --logdir runs &
      srun python train.py
    """
    place = here()
    if job_id_in(place.own) and not installed_release().overlap_shares_only_cpus:
        become(*as_step(command, os.environ))
    if place.context == SALLOC:
        remark("before Slurm 22.05 the helper runs on this machine, not on the job's nodes")
    become(command, without_gpus(os.environ))
