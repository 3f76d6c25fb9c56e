"""slurmkit exec."""

from __future__ import annotations

import click

from slurmkit.cli.exec_body import run_sized


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--limit-threads", is_flag=True, help="Also limit BLAS, OpenMP and their kin to slurmkit cpus.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Also limit them to N threads.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec(limit_threads: bool, threads: int | None, command: tuple[str, ...]) -> int:
    """Run a program that then sees only its own CPUs.

    os.cpu_count(), multiprocessing.Pool() and joblib follow the share of this script or task, on any Python 3.

    \b
    Examples:
      slurmkit exec -- python analyse.py
      srun slurmkit exec --threads 1 -- python sweep.py
    """
    return run_sized(list(command), limits_threads=limit_threads or bool(threads), threads=threads)
