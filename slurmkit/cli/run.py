"""slurmkit run."""

from __future__ import annotations

import functools
import json
import logging
import sys
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import Any

import click

from slurmkit.cli.counts import remark
from slurmkit.errors import BadValueError, printable
from slurmkit.notation.sizes import parse_bytes
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.executor import Executor
from slurmkit.pool.journal import Journal, still_to_run
from slurmkit.pool.lines import Line, parse_lines, run_line
from slurmkit.pool.options import PLACEMENTS
from slurmkit.pool.process import describe_exit
from slurmkit.pool.summary import Summary

FAILURES_SHOWN = 20


class Outcomes:
    """Hears of each line as it ends, so that the journal is up to date whenever the run is stopped."""

    def __init__(self, journal: Journal | None) -> None:
        self.journal = journal
        self.succeeded = 0
        self.failures: list[dict[str, Any]] = []
        self.pool_error: WorkerStartError | None = None

    def hear(self, line: Line, future: Future[int]) -> None:
        if future.cancelled() or isinstance(error := future.exception(), CancelledError):
            return
        if isinstance(error, WorkerStartError):
            self.pool_error = error
            return
        status = None if error else future.result()
        if status == 0:
            self.succeeded += 1
        else:
            cause = str(error) if status is None else describe_exit(status)
            self.failures.append({"line": line.number, "command": line.text, "status": status, "cause": cause})
        try:
            if self.journal:
                self.journal.add(line, status)
        except OSError as why:
            remark(f"cannot write the journal, so --resume would run further lines again: {why.strerror}")
            self.journal = None


def _read(file: str) -> list[Line]:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise BadValueError(f"cannot read {printable(file)}: {error.strerror}") from None
    return parse_lines(data, printable(file))


def _open_journal(file: str, chosen: str | None, resume: bool) -> Journal | None:
    if not chosen and (file == "-" or not Path(file).is_file() or file.startswith("/dev/std")):
        if resume:
            raise click.UsageError("--resume needs --journal when the commands come from a pipe.")
        return None
    path = chosen or f"{file}.journal"
    try:
        return Journal(Path(path), resume)
    except OSError as error:
        problem = f"cannot keep a journal in {printable(path)}: {error.strerror}; name another with --journal"
    if chosen or resume:
        raise BadValueError(problem)
    remark(problem)
    return None


def _run_all(lines: list[Line], outcomes: Outcomes, options: dict[str, Any]) -> Summary:
    if not lines:
        return Summary()
    with Executor(**options) as pool:
        for line in lines:
            pool.submit(run_line, line.command).add_done_callback(functools.partial(outcomes.hear, line))
    if outcomes.pool_error:
        raise outcomes.pool_error
    return pool.summary()


def _report_failures(outcomes: Outcomes, total: int) -> None:
    failures = outcomes.failures
    remark(f"{len(failures)} of {total} lines failed" + "; --resume runs them again" * bool(outcomes.journal))
    for failure in failures[:FAILURES_SHOWN]:
        command = printable(failure["command"][:200]) + "..." * (len(failure["command"]) > 200)
        cause = "\n    ".join(map(printable, failure["cause"].splitlines()))
        click.echo(f"  line {failure['line']}: {command}\n    {cause}", err=True)
    if len(failures) > FAILURES_SHOWN:
        click.echo(f"  and {len(failures) - FAILURES_SHOWN} more; --json lists them all", err=True)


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
    logging.getLogger("parsl").propagate = False
    lines = _read(file)
    with ExitStack() as stack:
        outcomes = Outcomes(_open_journal(file, journal, resume))
        left = lines
        if outcomes.journal:
            left = still_to_run(lines, stack.enter_context(closing(outcomes.journal)).succeeded)
        if skipped := len(lines) - len(left):
            remark(f"skipping {skipped} of {len(lines)} lines, which have succeeded before")
        if not lines:
            remark(f"{printable(file)} has no commands")
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))
        cost = _run_all(left, outcomes, options)
    outcomes.failures.sort(key=lambda failure: failure["line"])
    cost.failed = len(outcomes.failures)
    if as_json:
        report = {"lines": len(lines), "skipped": skipped, "succeeded": outcomes.succeeded}
        click.echo(json.dumps({**report, "failures": outcomes.failures, "summary": cost.to_dict()}, indent=2))
    elif outcomes.failures:
        _report_failures(outcomes, len(lines))
    if summary:
        remark(str(cost))
    return 1 if outcomes.failures else 0
