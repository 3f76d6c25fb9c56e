"""slurmkit top."""

from __future__ import annotations

import os
import signal
import sys

import click

from slurmkit.cli.output import new_console, print_json, remark, to_text
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.job_ids import parse_job_id
from slurmkit.usage.collect import Collector
from slurmkit.usage.report import TopReport
from slurmkit.usage.sources import ProbeSettings

ONCE_SECONDS, LIVE_SECONDS = 2.0, 10.0


def _seconds(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0.2 <= value <= 3600:  # unlike click.FloatRange, this refuses nan
        raise click.BadParameter("give a number of seconds from 0.2 to 3600.")
    return value


def _show(collector: Collector, report: TopReport | None) -> None:
    """Live if there is no report yet. rich is imported here, since --json has no use for it."""
    from slurmkit.cli.top_live import show_live
    from slurmkit.cli.top_view import PROCESSES, View

    console = new_console()
    view = View(unicode=console.encoding.startswith("utf"))
    if not report:
        show_live(collector, console, view)
    elif report.nodes:
        for line in (*view.lines(report, console.width, PROCESSES, None), view.legend()):
            line.rstrip()
            console.print(line, soft_wrap=True)


@click.command()
@click.argument("job_ids", metavar="[JOB]...", nargs=-1)
@click.option("--once", is_flag=True, help="Print one report and exit, as in a pipe.")
@click.option("--json", "as_json", is_flag=True, help="Print one report as JSON.")
@click.option("--node", "nodes", multiple=True, metavar="NAME", help="Only this node or hostlist; ssh reaches others.")
@click.option("--cluster", is_flag=True, help="Reach every node, or every node of JOB, over ssh.")
@click.option(
    "--window", type=float, callback=_seconds, metavar="SECONDS", help="Measure over this long: 10, or 2 once."
)
@click.option("--timeout", type=float, callback=_seconds, default=20, metavar="SECONDS", help="Wait for a node: 20.")
@click.option("--python", default=sys.executable, metavar="PATH", help="The Python that has slurmkit on other nodes.")
def top(
    job_ids: tuple[str, ...],
    once: bool,
    as_json: bool,
    nodes: tuple[str, ...],
    cluster: bool,
    window: float | None,
    timeout: float,
    python: str,
) -> int:
    """Show which CPUs and processes each job uses.

    With no JOB, shows this node. With JOB, shows all the nodes of that job of yours. A single report exits with 1 if
    it has findings or a node did not answer.

    \b
    Examples:
      slurmkit top 1234
      slurmkit top --cluster --json | jq '.jobs[] | select(.findings != [])'
    """
    if sys.platform != "linux":
        raise click.UsageError("slurmkit top needs Linux; run it on one of the cluster's machines.")
    only = list(dict.fromkeys(name for hostlist in nodes for name in expand_hostlist(hostlist)))
    if nodes and not only:
        raise click.UsageError("--node names no node; give a name or a hostlist, such as 'n[1-4]'.")
    once = once or as_json or not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown")
    settings = ProbeSettings(window or (ONCE_SECONDS if once else LIVE_SECONDS), once, timeout, python)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # leave as on Ctrl-C: the step ended, the terminal restored
        signal.signal(ending, signal.default_int_handler)
    with Collector(settings, [parse_job_id(job_id) for job_id in job_ids]) as collector:
        collector.start(only, cluster)
        if not collector.settings.once:
            _show(collector, None)
            return 0
        collector.finish()
        report = collector.report()
    if as_json:
        print_json(report)
    else:
        _show(collector, report)
    for note in report.notes:
        remark(to_text(note))
    return int(bool(report.unreachable) or any(row.findings for row in report.jobs))
