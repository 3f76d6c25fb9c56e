"""slurmkit explain, cpus, memory, gpus, workers and env."""

from __future__ import annotations

import os
import shlex
import warnings
from collections.abc import Mapping

import click

import slurmkit
from slurmkit.cli.cpus import print_cpus
from slurmkit.cli.exec_body import rank_variables
from slurmkit.cli.output import print_json, remark
from slurmkit.context import here
from slurmkit.context.clean_env import job_variables
from slurmkit.context.thread_variables import MARKER, ON_REQUEST, runtimes_in, users_options
from slurmkit.escaping import quoted
from slurmkit.notation.sizes import parse_bytes
from slurmkit.sizing.task_variables import task_variables
from slurmkit.sizing.threads import thread_variables


def _read_runtimes(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    for name in (names := runtimes_in(values)):
        if name not in ON_REQUEST:
            raise click.BadParameter(
                f"{quoted(name)} is none of {', '.join(ON_REQUEST)} and all. Python, Go and rayon need no option, "
                "and exec --limit-threads or env tells OpenMP and nproc."
            )
    return names


runtime_option = click.option(
    "--runtime",
    "runtimes",
    multiple=True,
    metavar="NAME,...",
    callback=_read_runtimes,
    help=f"Also have these use every CPU of the share: {', '.join(ON_REQUEST)} or all.",
)
distributed_option = click.option(
    "--distributed", is_flag=True, help="Also set RANK, WORLD_SIZE, MASTER_ADDR and torchrun's other variables."
)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def explain(as_json: bool) -> None:
    """Show what this process may use, and why.

    \b
    Example:
      srun -n2 -c4 slurmkit explain
    """
    explanation = slurmkit.explain()
    if as_json:
        print_json(explanation)
    else:
        click.echo(str(explanation))


@click.command()
@click.option("--physical", is_flag=True, help="Count cores, not hardware threads.")
@click.option("--job", is_flag=True, help="Print the job's total over all its nodes.")
def cpus(physical: bool, job: bool) -> int:
    """Print how many CPUs this process may keep busy.

    \b
    Example:
      make -j "$(slurmkit cpus)"
    """
    if physical and job:
        raise click.UsageError("--physical cannot go with --job: the cores of other nodes are not known here.")
    return print_cpus(physical=physical, job=job)


@click.command()
def memory() -> None:
    """Print the tightest memory limit over this process, in bytes.

    \b
    Example:
      java -Xmx"$(( $(slurmkit memory) * 8 / 10 ))" -jar tool.jar
    """
    click.echo(slurmkit.memory())


@click.command()
def gpus() -> None:
    """Print how many GPUs this process may use.

    \b
    Example:
      torchrun --nproc-per-node "$(slurmkit gpus)" train.py
    """
    click.echo(slurmkit.gpus())


@click.command()
@click.option("--threads-per-worker", type=click.IntRange(1), default=1, metavar="N", help="CPUs for each worker.")
@click.option("--memory-per-worker", metavar="SIZE", help="Memory for each worker, with a unit: 500M, 1.5G.")
@click.option("--reserve-cpus", type=click.IntRange(0), default=0, metavar="N", help="CPUs to keep for other work.")
def workers(threads_per_worker: int, memory_per_worker: str | None, reserve_cpus: int) -> None:
    """Print how many workers fit both CPUs and memory.

    \b
    Example:
      xargs -P "$(slurmkit workers --memory-per-worker 2G)" -n1 ./align <samples
    """
    if memory_per_worker is not None:
        parse_bytes(memory_per_worker, "--memory-per-worker")  # so that the error names the flag
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = slurmkit.workers(
            threads_per_worker=threads_per_worker, memory_per_worker=memory_per_worker, reserve_cpus=reserve_cpus
        )
    for warning in caught:
        remark(str(warning.message))
    click.echo(count)


@click.command()
@click.option("--threads", type=click.IntRange(1), metavar="N", help="The limit. Default: slurmkit cpus.")
@runtime_option
@distributed_option
@click.option("--clean", is_flag=True, help="Print unset lines instead, for submitting a job from inside this one.")
def env(threads: int | None, runtimes: tuple[str, ...], distributed: bool, clean: bool) -> None:
    """Print export lines that limit BLAS, OpenMP and their kin.

    \b
    Examples:
      eval "$(slurmkit env)"
      eval "$(slurmkit env --runtime make,cmake)"
      (eval "$(slurmkit env --clean)"; sbatch next.sh)
    """
    if clean:
        if threads or runtimes or distributed:
            raise click.UsageError("--clean goes with no other option; run slurmkit env once for each.")
        kept_options = {name: value for name, value in users_options(os.environ).items() if value}
        _print_assignments(dict.fromkeys(sorted(job_variables(here()))) | kept_options)
        return
    limits = thread_variables(threads, os.environ)
    if kept := [f"{name}={value}" for name, value in limits.items() if limits[MARKER] != value == os.environ.get(name)]:
        remark(f"kept your lower {kept[0]}; --threads {limits[MARKER]} would replace it")
    counts = task_variables(slurmkit.cpus(), os.environ, runtimes, threads, defaults=()) if runtimes else {}
    try:
        _print_assignments({**counts, **limits, **(rank_variables() if distributed else {})})
    except slurmkit.SlurmkitError:
        click.echo("(exit 2)")  # eval has the status of what it runs, and not ours
        raise


def _print_assignments(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if name.isascii() and name.isidentifier():  # anything else would be code to the shell
            click.echo(os.fsencode(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"))
