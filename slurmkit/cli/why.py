"""slurmkit why."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Collection
from datetime import datetime

import click

from slurmkit.cli.output import Progress, print_json, print_lines, print_table, remark
from slurmkit.diagnose.requeue.explain import count_requeues, explain_job
from slurmkit.diagnose.requeue.report import JobReport, LogLine, Requeue, RequeueCounts, Timeline
from slurmkit.errors import BadValueError
from slurmkit.escaping import printable
from slurmkit.notation.job_ids import parse_job_id
from slurmkit.notation.times import parse_moment

JOBS_SHOWN = 5


def _parse_limit(context: click.Context, option: click.Parameter, text: str | None) -> float:
    is_end = option.name == "until"
    if text is None:
        return math.inf if is_end else -math.inf
    try:
        return parse_moment(text, datetime.now(), end=is_end)
    except BadValueError as error:
        raise click.BadParameter(str(error)) from None


def _paragraph(text: str, first: str = "  ") -> None:
    lines = textwrap.wrap(
        printable(text), 100, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False
    )
    click.echo("\n".join(lines))


def _print_log_lines(lines: list[LogLine], marked: Collection[LogLine] = ()) -> None:
    print_lines(f"  {'*' if line in marked else ' '} {line.file}:{line.line}: {line.text}" for line in lines)


def _print_attempt(number: int, timeline: Timeline | None, requeue: Requeue | None) -> None:
    title, lines = f"Attempt {number}", timeline.lines if timeline else []
    if node := (timeline and timeline.node) or (requeue and requeue.node):
        title += f" on {node}"
    if requeue:
        title += f": requeued, {requeue.cause}"
    click.secho(f"\n{printable(title)}", bold=True)
    if requeue:
        for text in (requeue.summary, *requeue.explanation):
            _paragraph(text)
        for label, texts in (("  Caution: ", requeue.cautions), ("  Next: ", requeue.next_steps)):
            for text in texts:
                _paragraph(text, label)
        click.echo("  Timeline (* marks the evidence):")
        lines = lines + [line for line in requeue.evidence if line not in lines]
    _print_log_lines(lines, set(requeue.evidence) if requeue else ())


def _print_job(report: JobReport) -> None:
    count = len(report.requeues)
    times = {0: "shows no requeue", 1: "was requeued once"}.get(count, f"was requeued {count} times")
    click.secho(f"Job {report.job} {times}.", bold=True)
    timelines = {timeline.attempt: timeline for timeline in report.attempts}
    requeues = {requeue.attempt: requeue for requeue in report.requeues}
    for number in sorted({*timelines, *requeues}):
        _print_attempt(number, timelines.get(number), requeues.get(number))
    if report.unrecognized:
        click.secho("\nOther lines about the job, not understood", bold=True)
        _print_log_lines(report.unrecognized)
    for note in report.notes:
        _paragraph(note, "Note: ")


def _print_counts(counts: RequeueCounts) -> None:
    rows = []
    for group in counts.groups:
        jobs = group.jobs if len(group.jobs) <= JOBS_SHOWN else [*group.jobs[:JOBS_SHOWN], "..."]
        rows.append((group.node or "unknown", group.cause, group.count, group.last or "unknown", ", ".join(jobs)))
    if rows:
        print_table(("NODE", "CAUSE", "REQUEUES", "LAST", "JOBS"), rows)
    else:
        click.echo("No requeues in these logs.")
    for note in counts.notes:
        remark(printable(note))


@click.command()
@click.argument("job", required=False)
@click.option(
    "--log", "names", multiple=True, metavar="FILE", help="A log of slurmctld or slurmd; - for stdin. Repeat it."
)
@click.option(
    "--since",
    metavar="TIME",
    callback=_parse_limit,
    help="Leave out what is older: 2026-03-01, 2026-03-01T14:00, 12h or 7d.",
)
@click.option("--until", metavar="TIME", callback=_parse_limit, help="Leave out what is newer.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def why(job: str | None, names: tuple[str, ...], since: float, until: float, as_json: bool) -> None:
    """Explain why a job was requeued, and whether it ran twice.

    With no JOB, count all requeues by node and cause. With no --log, read the logs that Slurm's configuration names,
    or else ask sacct.

    \b
    Examples:
      slurmkit why 1234 --log slurmctld.log --log slurmd.log
      slurmkit why --since 7d
    """
    report: JobReport | RequeueCounts
    with Progress() as progress:
        if job is None:
            report = count_requeues(names, (since, until), progress.reading)
        else:
            report = explain_job(parse_job_id(job), names, (since, until), progress.reading)
    if as_json:
        print_json(report)
    elif isinstance(report, JobReport):
        _print_job(report)
    else:
        _print_counts(report)
