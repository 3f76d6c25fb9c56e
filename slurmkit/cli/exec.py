"""slurmkit exec."""

from __future__ import annotations

import click

from slurmkit.cli.exec_body import CHECK_SECONDS, MOST_CHECK_SECONDS, run_sized
from slurmkit.cli.sizing import distributed_option, runtime_option


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--limit-threads", is_flag=True, help="Also limit BLAS, OpenMP and their kin to slurmkit cpus.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Also limit them to N threads.")
@runtime_option
@distributed_option
@click.option("--check", is_flag=True, help="Have the ranks meet first, and name any that is missing.")
@click.option(
    "--check-timeout",
    type=click.IntRange(1, MOST_CHECK_SECONDS),
    metavar="SECONDS",
    help=f"The same, waiting so long. Default: {CHECK_SECONDS}.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec(
    *,
    limit_threads: bool,
    threads: int | None,
    runtimes: tuple[str, ...],
    distributed: bool,
    check: bool,
    check_timeout: int | None,
    command: tuple[str, ...],
) -> int:
    """Run a program, and tell it its own CPUs and its rank.

    Python's pools, joblib, Go and rayon then follow the share of this script or task.

    \b
    Examples:
      slurmkit exec -- python analyse.py
      slurmkit exec --runtime java -- java -jar tool.jar
      srun slurmkit exec --distributed --check -- python train.py
    """
    check_seconds = check_timeout or (CHECK_SECONDS if check else None)
    if check_seconds and not distributed:
        raise click.UsageError("--check and --check-timeout need --distributed.")
    return run_sized(
        list(command),
        limits_threads=limit_threads or bool(threads),
        threads=threads,
        runtimes=runtimes,
        is_distributed=distributed,
        check_seconds=check_seconds,
    )
