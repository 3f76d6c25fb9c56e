"""slurmkit run."""

from __future__ import annotations

import logging
import sys
from contextlib import closing, redirect_stdout
from typing import Any

import click

from slurmkit.cli.output import print_json, remark
from slurmkit.escaping import printable
from slurmkit.notation.sizes import parse_bytes
from slurmkit.pool.options import PLACEMENTS
from slurmkit.pool.run.runner import Runner, RunReport, pass_on_warning_signals

FAILURES_SHOWN = 20


def _print_failures(report: RunReport, has_journal: bool) -> None:
    count = f"{len(report.failures)} of {report.lines} lines failed"
    remark(f"{count}; --resume runs them again" if has_journal else count)
    for failure in report.failures[:FAILURES_SHOWN]:
        command = failure.command if len(failure.command) <= 200 else f"{failure.command[:200]}..."
        cause = "\n    ".join(map(printable, failure.cause.splitlines()))
        click.echo(f"  line {failure.line}: {printable(command)}\n    {cause}", err=True)
    if len(report.failures) > FAILURES_SHOWN:
        click.echo(f"  and {len(report.failures) - FAILURES_SHOWN} more; --json lists them all", err=True)


@click.command()
@click.argument("file")
@click.option("--where", type=click.Choice(PLACEMENTS), default="auto", help="Where the workers run. Default: auto.")
@click.option("-j", "--max-workers", type=click.IntRange(1), metavar="N", help="The most lines to run at once.")
@click.option("--threads-per-worker", type=click.IntRange(1), default=1, metavar="N", help="CPUs for each line.")
@click.option("--memory-per-worker", metavar="SIZE", help="Memory for each line, with a unit: 500M, 1.5G.")
@click.option("--retries", type=click.IntRange(0), default=2, metavar="N", help="Reruns after losing a worker (2).")
@click.option("--linger", type=click.FloatRange(0), metavar="SECONDS", help="How long to keep an idle worker's job.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="An option for the workers' jobs. Repeat it for more.")
@click.option("--address", metavar="HOST", help="Where workers reach this machine: a name, address or interface.")
@click.option("--resume", is_flag=True, help="Skip the lines that have succeeded before.")
@click.option("--journal", metavar="PATH", help="Where to record each line's end. Default: FILE.journal.")
@click.option("--progress/--no-progress", default=True, help="Draw a bar if stderr is a terminal. Default: yes.")
@click.option("--summary", is_flag=True, help="End with the retries, and the CPU time held and used.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON report. What the commands print goes to stderr.")
def run(file: str, resume: bool, journal: str | None, summary: bool, as_json: bool, **options: Any) -> int:
    """Run each line of FILE as a shell command, on a pool of workers.

    Blank lines and comments are skipped. FILE may be - for standard input. Exits 1 if any line fails.

    \b
    Examples:
      slurmkit run commands.txt
      slurmkit run --where jobs -j 50 --sbatch=--time=30 --resume commands.txt
    """
    if options["memory_per_worker"] is not None:
        parse_bytes(options["memory_per_worker"], "--memory-per-worker")  # so that the error names the flag
    if options["where"] != "jobs" and (options["sbatch"] or options["linger"] is not None):
        remark("--sbatch and --linger have no effect without --where jobs")
    logging.basicConfig(format="slurmkit: %(message)s")
    pass_on_warning_signals()
    with closing(Runner(file, journal, resume)) as runner:
        report = runner.report
        if report.skipped:
            remark(f"skipping {report.skipped} of {report.lines} lines, which have succeeded before")
        if not report.lines:
            remark(f"{printable(file)} has no commands")
        try:
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                runner.run(**options)
        except KeyboardInterrupt:
            if runner.journal:
                remark("interrupted; --resume runs the lines that are left")
            raise
    if as_json:
        print_json(report)
    elif report.failures:
        _print_failures(report, has_journal=runner.journal is not None)
    if summary:
        remark(str(report.summary))
    return 1 if report.failures else 0
