"""slurmkit why."""

from __future__ import annotations

import calendar
import json
import math
import os
import re
import sys
import textwrap
import time
from dataclasses import asdict
from datetime import datetime

import click

from slurmkit.cli.counts import remark
from slurmkit.diagnose.logs import LogError
from slurmkit.diagnose.logs.logfile import LogFile
from slurmkit.diagnose.requeue import from_logs
from slurmkit.diagnose.requeue.report import JobReport, LogLine, RequeueGroup
from slurmkit.errors import printable, quoted

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _moment(text: str | None, flag: str, default: float) -> float:
    """On the logs' own clock."""
    if text is None:
        return default
    if ago := re.fullmatch(r"(\d{1,4}) ?([smhdw])[a-z]*( ago)?", text.strip(), re.A):
        return calendar.timegm(time.localtime()) - int(ago[1]) * _UNITS[ago[2]]
    try:
        given = datetime.fromisoformat(text.strip())
    except ValueError:
        raise click.BadParameter(
            f"{quoted(text)} is not like 2026-03-01, 2026-03-01T14:00 or 7d", param_hint=flag
        ) from None
    # --until takes in all of the day or second that it names.
    whole = (86400 if len(text.strip()) == 10 else 1) - 1e-3 if flag == "--until" else 0
    return calendar.timegm(given.timetuple()) + whole


class Progress:
    """Silent for a second; then one line that is redrawn, or on a pipe a new line now and then."""

    def __init__(self) -> None:
        self.redraws = sys.stderr.isatty()
        self.due = time.monotonic() + (1 if self.redraws else 3)
        self.drawn = False

    def __call__(self, log: LogFile, done: int) -> None:
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + (0.2 if self.redraws else 10)
        amount = f"{min(done / log.size, 1):.0%}" if log.size else f"{done >> 20} MiB"
        text = f"slurmkit: reading {printable(os.path.basename(log.name))[:50]}: {amount}"
        click.echo(f"\r{text:79}" if self.redraws else text, err=True, nl=not self.redraws)
        self.drawn = self.redraws

    def clear(self) -> None:
        if self.drawn:
            click.echo(f"\r{'':79}\r", err=True, nl=False)


def _paragraph(text: str, first: str = "  ") -> None:
    lines = textwrap.wrap(
        printable(text), 100, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False
    )
    click.echo("\n".join(lines))


def _lines(lines: list[LogLine], marked: set[LogLine] | None = None) -> None:
    for line in lines:
        click.echo(printable(f"  {'*' if line in (marked or ()) else ' '} {line.file}:{line.line}: {line.text}"))


def _print_job(report: JobReport) -> None:
    count = len(report.requeues)
    times = {0: "shows no requeue", 1: "was requeued once"}.get(count, f"was requeued {count} times")
    click.secho(f"Job {report.job} {times}.", bold=True)
    timelines = {timeline.attempt: timeline for timeline in report.attempts}
    requeues = {requeue.attempt: requeue for requeue in report.requeues}
    for number in sorted({*timelines, *requeues}):
        timeline, requeue = timelines.get(number), requeues.get(number)
        node = timeline.node if timeline and timeline.node else requeue and requeue.node
        title = (
            f"Attempt {number}" + (f" on {node}" if node else "") + (f": requeued, {requeue.cause}" if requeue else "")
        )
        click.secho(f"\n{printable(title)}", bold=True)
        lines = timeline.lines if timeline else []
        if requeue:
            for text in (requeue.summary, *requeue.explanation):
                _paragraph(text)
            for label, texts in (("  Caution: ", requeue.cautions), ("  Next: ", requeue.next_steps)):
                for text in texts:
                    _paragraph(text, label)
            click.echo("  Timeline (* marks the evidence):")
            lines = lines + [line for line in requeue.evidence if line not in lines]
        _lines(lines, set(requeue.evidence) if requeue else None)
    if report.unrecognized:
        click.secho("\nOther lines about the job, not understood", bold=True)
        _lines(report.unrecognized)
    for note in report.notes:
        _paragraph(note, "Note: ")


def _print_groups(groups: list[RequeueGroup]) -> None:
    rows = [("NODE", "CAUSE", "REQUEUES", "LAST", "JOBS")] if groups else []
    for group in groups:
        jobs = ", ".join(group.jobs[:5]) + ", ..." * (len(group.jobs) > 5)
        rows.append((printable(group.node or "unknown"), group.cause, str(group.count), group.last or "unknown", jobs))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    if not groups:
        click.echo("No requeues in these logs.")


def _found_logs(notes: list[str]) -> list[LogFile]:
    from slurmkit.slurm.history import log_paths

    logs = []
    for path in log_paths():
        try:
            logs += [log] if (log := LogFile(path)).size else []
        except LogError as error:
            notes.append(f"{error}.")
    notes[3:] = [f"{len(notes) - 3} more logs cannot be read."] * (len(notes) > 3)
    return logs


def _job_report(job: str, logs: from_logs.Logs, period: from_logs.Period, given: bool) -> JobReport:
    report = from_logs.explain_job(logs, job, period) if logs.files else None
    if given and not report:
        names = ", ".join(log.name for log in logs.files)
        raise LogError(
            " ".join([f"job {job} is not in {names}; check the id, or add older, rotated logs.", *logs.notes])
        )
    if report and (given or from_logs.NO_CONTROLLER not in report.notes):
        return report
    from slurmkit.diagnose.requeue import from_accounting

    fallback = from_accounting.explain_job(job)
    fallback.notes[:0] = logs.notes or ["No log of the controller's on this machine has the job."]
    return fallback


@click.command()
@click.argument("job", required=False)
@click.option(
    "--log", "names", multiple=True, metavar="FILE", help="A log of slurmctld or slurmd; - for stdin. Repeat it."
)
@click.option("--since", metavar="TIME", help="Leave out what is older: 2026-03-01, 2026-03-01T14:00, 12h or 7d.")
@click.option("--until", metavar="TIME", help="Leave out what is newer.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def why(job: str | None, names: tuple[str, ...], since: str | None, until: str | None, as_json: bool) -> None:
    """Explain why a job was requeued, and whether it ran twice.

    With no JOB, count all requeues by node and cause. With no --log, read the logs that Slurm's configuration names,
    or else ask sacct.

    \b
    Examples:
      slurmkit why 1234 --log slurmctld.log --log slurmd.log
      slurmkit why --since 7d
    """
    if job is not None and not re.fullmatch(r"\d{1,10}([_+]\d{1,10})?", job, re.A):
        raise click.BadParameter(f"{quoted(job)} is not a job id such as 1234, 1234_7 or 1234+1", param_hint="JOB")
    period = _moment(since, "--since", -math.inf), _moment(until, "--until", math.inf)
    notes: list[str] = []
    progress = Progress()
    logs = from_logs.Logs([LogFile(name) for name in dict.fromkeys(names)] or _found_logs(notes), progress, notes)
    if job is None and not logs.files:
        raise LogError(" ".join(["found no log to read; give one with --log, or pipe journalctl to --log -.", *notes]))
    try:
        result = from_logs.all_requeues(logs, period) if job is None else _job_report(job, logs, period, bool(names))
    finally:
        progress.clear()
    if as_json:
        report = (
            asdict(result)
            if isinstance(result, JobReport)
            else {"groups": list(map(asdict, result)), "notes": logs.notes}
        )
        click.echo(json.dumps(report, indent=2))
    elif isinstance(result, JobReport):
        _print_job(result)
    else:
        _print_groups(result)
        for note in logs.notes:
            remark(printable(note))
