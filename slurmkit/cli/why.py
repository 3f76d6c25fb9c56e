"""slurmkit why."""

from __future__ import annotations

import gc
import math
import re
import textwrap
from collections.abc import Collection
from datetime import datetime

import click

from slurmkit.cli.options import clusters_option, python_option
from slurmkit.cli.output import Progress, print_json, print_lines, print_table, remark, to_text
from slurmkit.diagnose.requeue.from_logs import Period
from slurmkit.diagnose.requeue.report import JobReport, LogLine, Requeue, RequeueCounts, Timeline
from slurmkit.diagnose.verdict import Citation, Verdict
from slurmkit.diagnose.why import (
    OwnJobs,
    WhyReport,
    count_requeues,
    explain_from_logs,
    explain_on_cluster,
    explain_own_jobs,
)
from slurmkit.errors import BadValueError, SlurmkitError
from slurmkit.escaping import printable
from slurmkit.notation.job_ids import parse_pasted_job_id
from slurmkit.notation.times import parse_moment

JOBS_SHOWN = 5
WIDTH = 100


def _parse_limit(context: click.Context, option: click.Parameter, text: str | None) -> float:
    is_end = option.name == "until"
    if text is None:
        return math.inf if is_end else -math.inf
    try:
        return parse_moment(text, datetime.now(), end=is_end)
    except BadValueError as error:
        raise click.BadParameter(str(error)) from None


def _paragraph(text: str, first: str = "  ", bold: bool = False) -> None:
    # A command stays on one line, so that it can be copied. No NUL is left in printable text.
    glued = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), to_text(text))
    wrapper = textwrap.TextWrapper(WIDTH, first, " " * len(first), break_long_words=False, break_on_hyphens=False)
    click.secho(wrapper.fill(glued).replace("\0", " "), bold=bold or None)


def _print_verdict(verdict: Verdict) -> None:
    _paragraph(verdict.summary, "", bold=True)
    for step in verdict.next_steps:
        _paragraph(step, "Next: ")
    if len(verdict.tasks) > 1:
        click.echo()
        rows = [(textwrap.shorten(one.tasks.replace(",", ", "), 40, placeholder=" ..."), one) for one in verdict.tasks]
        print_table(
            ("TASKS", ">COUNT", "VERDICT", "THE FIRST OF THEM"),
            [
                (tasks, one.count, one.kind, textwrap.shorten(one.summary, 70, placeholder=" ..."))
                for tasks, one in rows
            ],
        )
    if verdict.evidence:
        click.secho("\nEvidence", bold=True)
        for text in verdict.evidence:
            if isinstance(text, Citation):
                print_lines([f"  - {text}"])
            else:
                _paragraph(text, "  - ")
    if verdict.output:
        click.secho(f"\nThe end of {to_text(verdict.output.path)}", bold=True)
        print_lines(f"  {line}" for line in verdict.output.last_lines)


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


def _print_requeues(report: JobReport) -> None:
    count = len(report.requeues)
    times = {0: "shows no requeue", 1: "was requeued once"}.get(count, f"was requeued {count} times")
    click.secho(f"\nJob {report.job} {times}.", bold=True)
    timelines = {timeline.attempt: timeline for timeline in report.attempts}
    requeues = {requeue.attempt: requeue for requeue in report.requeues}
    for number in sorted({*timelines, *requeues}):
        _print_attempt(number, timelines.get(number), requeues.get(number))
    if report.unrecognized:
        click.secho("\nOther lines about the job, not understood", bold=True)
        _print_log_lines(report.unrecognized)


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


def _print_report(report: WhyReport) -> None:
    _print_verdict(report.verdict)
    # Accounting's one line adds nothing to the verdict on a job that ran once.
    if report.history.requeues or report.history.source == "logs":
        _print_requeues(report.history)
    for note in report.history.notes:
        _paragraph(note, "Note: ")


def _print_own_jobs(own: OwnJobs) -> None:
    for report in own.reports:
        _paragraph(report.verdict.summary, "", bold=True)
        for step in report.verdict.next_steps:
            _paragraph(step, "Next: ")
        click.echo()
    click.echo(
        "`slurmkit why JOB` has the evidence." if own.reports else "No job of yours waits, or has failed lately."
    )
    for note in own.notes:
        remark(printable(note))


def _without_a_job(names: tuple[str, ...], period: Period, as_json: bool, clusters: str | None, python: str) -> None:
    own = None
    with Progress() as progress:
        counts = count_requeues(names, period, progress.reading) if clusters is None else None
        try:
            own = None if names else explain_own_jobs(clusters, period, progress.reading, python)
        except SlurmkitError as error:
            if not counts:
                raise
            counts.notes.append(str(error))
    if as_json:
        jobs, notes = [report.by_key for report in own.reports] if own else [], own.notes if own else []
        print_json(
            {"jobs": jobs, "groups": counts.groups if counts else [], "notes": notes + (counts.notes if counts else [])}
        )
        return
    if own:
        _print_own_jobs(own)
    if counts:
        _print_counts(counts)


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
@clusters_option
@python_option
def why(
    job: str | None,
    names: tuple[str, ...],
    since: float,
    until: float,
    as_json: bool,
    clusters: str | None,
    python: str,
) -> None:
    """Explain why a job waits, hangs, died or was requeued.

    It asks the controller and accounting, and reads the job's output and any of Slurm's logs that you may read. With
    --log it reads only the logs that you name. With no JOB, it explains your own jobs that wait or failed in the last
    day, and counts the requeues in the logs by node and cause.

    \b
    Examples:
      slurmkit why
      slurmkit why 1234
      slurmkit why 1234 --log slurmctld.log --log slurmd.log
      slurmkit why --since 7d
    """
    if clusters is not None and names:
        raise click.UsageError("-M says which cluster to ask, and logs are read as they are; leave it out.")
    gc.disable()  # a long history is millions of objects, none of them garbage, which it would walk again and again
    if job is None:
        _without_a_job(names, (since, until), as_json, clusters, python)
        return
    job = parse_pasted_job_id(job)
    with Progress() as progress:
        if names:
            answer = explain_from_logs(job, names, (since, until), progress.reading)
        else:
            answer = explain_on_cluster(job, clusters, (since, until), progress.reading, python)
    if as_json:
        print_json(answer.by_key)
    else:
        _print_report(answer)
