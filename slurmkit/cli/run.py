"""slurmkit run."""

from __future__ import annotations

import dataclasses
import logging
import os
import signal
import sys
from contextlib import closing, redirect_stdout, suppress
from datetime import timedelta
from typing import Any

import click

from slurmkit.cli.output import print_json, remark
from slurmkit.errors import UNFINISHED
from slurmkit.escaping import printable, quoted
from slurmkit.notation.sizes import parse_bytes
from slurmkit.notation.times import format_duration
from slurmkit.pool.options import PLACEMENTS, Options, checked_gpus, checked_timeout
from slurmkit.pool.run.runner import Runner, RunSettings, pass_on_warning_signals, status_of
from slurmkit.pool.run.status import JournalStatus

FAILURES_SHOWN = 20


def _print_failures(runner: Runner) -> None:
    report = runner.report
    count = f"{len(report.failures)} of {report.lines} lines failed"
    if report.not_run:
        count += f", and --halt-after kept {report.not_run} from starting"
    remark(f"{count}; --resume runs them again" if runner.journal else count)
    shows_commands = runner.may_show_commands()
    for failure in report.failures[:FAILURES_SHOWN]:
        command = failure.command if len(failure.command) <= 200 else f"{failure.command[:200]}..."
        cause = "\n    ".join(map(printable, failure.cause.splitlines()))
        if log := runner.log_of(failure.line):
            cause += f"; its output is in {printable(str(log))}"
        text = f": {printable(command)}" if shows_commands else ""
        click.echo(f"  line {failure.line}{text}\n    {cause}", err=True)
    if len(report.failures) > FAILURES_SHOWN:
        click.echo(f"  and {len(report.failures) - FAILURES_SHOWN} more; --json lists them all", err=True)


def _numbers(lines: list[int]) -> str:
    shown = ", ".join(map(str, lines[:FAILURES_SHOWN])) + (", ..." if lines[FAILURES_SHOWN:] else "")
    return f"lines {shown}" if lines[1:] else f"line {shown}"


def _print_status(statuses: list[JournalStatus], as_json: bool) -> None:
    if as_json:
        print_json({"journals": statuses})
        return
    for status in statuses:
        age = format_duration(timedelta(seconds=status.seconds_since_change))
        click.echo(
            f"{printable(status.journal)}: {status.succeeded} of {status.lines} lines done, {status.left} left; "
            f"last changed {age} ago"
        )
        for word, lines in (("failed", status.failed), ("unfinished", status.unfinished)):
            if lines:
                click.echo(f"  {len(lines)} {word}: {_numbers(lines)}")


def _count_at_sigterm(runner: Runner) -> None:
    """Slurm ends a job with SIGTERM. Say how far the run had got, and then let the signal act."""

    def on_signal(number: int, _frame: object) -> None:
        if runner.is_being_requeued:  # which has given the count, and ends this process after the script
            return
        with suppress(OSError):
            os.write(2, f"slurmkit: stopped with {runner.counts()}\n".encode())
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_signal)


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise click.BadParameter(f"{quoted(text)} is not a number of seconds; write ten minutes as 600") from None


def _check(settings: RunSettings, where: str, options: dict[str, Any]) -> None:
    """Refuse bad options before the journal is touched, and with an error that names the flag."""
    if options["memory_per_worker"] is not None:
        parse_bytes(options["memory_per_worker"], "--memory-per-worker")
    checked_gpus(options["gpus_per_worker"], "--gpus-per-worker")
    checked_timeout(options["task_timeout"], "--timeout")
    lingers_in_vain = options["linger"] is not None and not options["release_nodes"]
    if where != "jobs" and (options["sbatch"] or lingers_in_vain):
        remark("--sbatch and --linger have no effect without --where jobs")
    if where in ("local", "jobs") and options["release_nodes"]:
        remark(f"--release-nodes has no effect with --where {where}")
    if settings.tag and settings.logs is not None:
        remark("--tag has no effect with --logs")


@click.command()
@click.argument("file")
@click.option("--where", type=click.Choice(PLACEMENTS), default="auto", help="Where the workers run. Default: auto.")
@click.option("-j", "--max-workers", type=click.IntRange(1), metavar="N", help="The most lines to run at once.")
@click.option("--threads-per-worker", type=click.IntRange(1), default=1, metavar="N", help="CPUs for each line.")
@click.option("--memory-per-worker", metavar="SIZE", help="Memory for each line, with a unit: 500M, 1.5G.")
@click.option("--gpus-per-worker", type=float, metavar="N", help="GPUs for each line; 0.5 puts two on one.")
@click.option("--timeout", "task_timeout", type=_seconds, metavar="SECONDS", help="End a line that runs for this long.")
@click.option("--halt-after", type=click.IntRange(1), metavar="N", help="Start no more lines once N have failed.")
@click.option("--retries", type=click.IntRange(0), default=2, metavar="N", help="Reruns after losing a worker (2).")
@click.option("--retry-failed", is_flag=True, help="Also rerun a line that fails or times out, after a pause.")
@click.option("--linger", type=click.FloatRange(0), metavar="SECONDS", help="How long to keep an idle job or node.")
@click.option("--release-nodes", is_flag=True, help="Give this job's idle nodes back to the cluster.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="An option for the workers' jobs. Repeat it for more.")
@click.option("--address", metavar="HOST", help="Where workers reach this machine: a name, address or interface.")
@click.option("--resume", is_flag=True, help="Skip the lines that have succeeded before.")
@click.option("--requeue", is_flag=True, help="Requeue this job at its time limit, and go on. Implies --resume.")
@click.option("--status", is_flag=True, help="Print how many lines are done and left, and run nothing.")
@click.option("--journal", metavar="PATH", help="Where to record each line's end. Default: FILE.journal.")
@click.option("--dry-run", is_flag=True, help="Print the lines that would run, and run nothing.")
@click.option("--logs", metavar="DIR", help="Write each line's output to DIR/NUMBER.log.")
@click.option("--tag", is_flag=True, help="Start each line of output with the number of its command's line.")
@click.option("--progress/--no-progress", default=True, help="Show a bar, or a line now and then. Default: yes.")
@click.option("--summary", is_flag=True, help="End with the retries, the CPU time and the peak memory.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON report. What the commands print goes to stderr.")
def run(file: str, where: str, progress: bool, summary: bool, as_json: bool, status: bool, **options: Any) -> int:
    """Run each line of FILE as a shell command, on a pool of workers.

    Blank lines and comments are skipped. FILE may be - for standard input. Exits 1 if any line fails.
    A line may end in "# slurmkit: cpus=8 memory=40G gpus=1".
    One that exits with 75 has not finished, and runs again with --resume.

    \b
    Examples:
      slurmkit run commands.txt
      slurmkit run --where jobs -j 50 --sbatch=--time=30 --resume commands.txt
      sbatch -N2 --time=4:00:00 --wrap 'slurmkit run --requeue commands.txt'
      slurmkit run --status commands.txt
      seq -f './simulate --seed %.0f' 100 | slurmkit run --timeout 600 --logs logs -
    """
    if status:
        _print_status(status_of(file, options["journal"]), as_json)
        return 0
    options["resume"] |= options["requeue"]
    settings = RunSettings(**{field.name: options.pop(field.name) for field in dataclasses.fields(RunSettings)})
    _check(settings, where, options)
    logging.basicConfig(format="slurmkit: %(message)s")
    pass_on_warning_signals()
    with redirect_stdout(sys.stderr if as_json else sys.stdout), closing(Runner(file, settings)) as runner:
        report = runner.report
        if report.skipped:
            remark(f"skipping {report.skipped} of {report.lines} lines, which have succeeded before")
        if not report.lines:
            remark(f"{printable(file)} has no commands")
        try:
            if settings.dry_run:
                for command in runner.left:
                    click.echo(printable(command.text))
            else:
                _count_at_sigterm(runner)
                runner.run(where, Options(**options), progress)
        except KeyboardInterrupt:
            if runner.journal:
                remark("interrupted; --resume runs the lines that are left")
            raise
    if as_json:
        print_json(report)
    elif report.failures:
        _print_failures(runner)
    if report.unfinished and not as_json:
        again = "; --resume runs them again" if runner.journal else ""
        remark(
            f"{len(report.unfinished)} of {report.lines} lines did not finish ({_numbers(report.unfinished)}){again}"
        )
    if summary:
        remark(str(report.summary))
    return 1 if report.failures else UNFINISHED if report.unfinished else 0
