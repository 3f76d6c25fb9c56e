"""slurmkit top."""

from __future__ import annotations

import os
import re
import signal
import sys

import click

from slurmkit.cli.options import clusters_option, parse_users, python_option
from slurmkit.cli.output import new_console, print_json, remark, to_text
from slurmkit.notation.hostlist import expand_hostlist
from slurmkit.notation.job_ids import parse_job_id
from slurmkit.slurm.clusters import clusters_for, one_cluster
from slurmkit.slurm.conf import settings_of
from slurmkit.usage.live.collect import Collector
from slurmkit.usage.live.report import TopReport, user_name
from slurmkit.usage.live.sources import ProbeSettings

ONCE_SECONDS, LIVE_SECONDS = 2.0, 10.0


def _seconds(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0.2 <= value <= 3600:  # unlike click.FloatRange, this refuses nan
        raise click.BadParameter("give a number of seconds from 0.2 to 3600.")
    return value


def _show(collector: Collector, report: TopReport | None) -> None:
    """Show the report, or the live view if there is none. rich is imported here, since --json has no use for it."""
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


def _leave_out_private_jobs(report: TopReport, cluster: str | None) -> None:
    """Metrics are made for others to read, so they must not have what squeue would hide from those."""
    setting = settings_of(cluster).get("PrivateData")
    if setting is not None and not re.search("job|all", setting, re.I):
        return
    own = [row for row in report.jobs if row.user == user_name(os.geteuid())]
    if len(own) < len(report.jobs):
        report.jobs = own
        hides = "hides" if setting else "may hide"
        report.lacks(f"left out other users' jobs, which PrivateData {hides}; --private-jobs puts them in")


@click.command()
@click.argument("job_ids", metavar="[JOB]...", nargs=-1)
@click.option("--once", is_flag=True, help="Print one report and exit, as in a pipe.")
@click.option("--json", "as_json", is_flag=True, help="Print one report as JSON.")
@click.option(
    "--prometheus",
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Print one report as Prometheus metrics, or replace FILE with them.",
)
@click.option("--private-jobs", is_flag=True, help="With --prometheus: also the jobs that PrivateData hides.")
@click.option("--user", "users", multiple=True, callback=parse_users, metavar="NAME", help="Only this user's jobs.")
@click.option("--node", "nodes", multiple=True, metavar="NAME", help="Only this node or hostlist; ssh reaches others.")
@click.option("--cluster", is_flag=True, help="Reach every node, or every node of JOB, over ssh.")
@click.option(
    "--window", type=float, callback=_seconds, metavar="SECONDS", help="Measure over this long: 10, or 2 once."
)
@click.option("--timeout", type=float, callback=_seconds, default=20, metavar="SECONDS", help="Wait for a node: 20.")
@clusters_option
@python_option
def top(
    job_ids: tuple[str, ...],
    once: bool,
    as_json: bool,
    prometheus: str | None,
    private_jobs: bool,
    users: list[str],
    nodes: tuple[str, ...],
    cluster: bool,
    window: float | None,
    timeout: float,
    clusters: str | None,
    python: str,
) -> int:
    """Show which CPUs, memory and GPUs each job uses, and what it wastes.

    With no JOB, shows this node. With JOB, shows all the nodes of that job of yours. A single report exits with 1 if
    it has findings or a node did not answer.

    \b
    Examples:
      slurmkit top 1234
      slurmkit top --cluster --json | jq '.jobs[] | select(.findings != [])'
      slurmkit top --prometheus /var/lib/node_exporter/slurmkit.prom
    """
    if sys.platform != "linux":
        raise click.UsageError("slurmkit top needs Linux; run it on one of the cluster's machines.")
    only = list(dict.fromkeys(name for hostlist in nodes for name in expand_hostlist(hostlist)))
    if nodes and not only:
        raise click.UsageError("--node names no node; give a name or a hostlist, such as 'n[1-4]'.")
    if prometheus is not None and as_json:
        raise click.UsageError("--json and --prometheus are two forms of one report; give one of them.")
    if prometheus and re.fullmatch(r"[\d_+]+", prometheus):  # as in `top --prometheus 1234`
        job_ids, prometheus = (*job_ids, prometheus), "-"
    once = (
        once
        or as_json
        or prometheus is not None
        or not sys.stdout.isatty()
        or os.environ.get("TERM") in ("dumb", "unknown")
    )
    settings = ProbeSettings(window or (ONCE_SECONDS if once else LIVE_SECONDS), once, timeout, python)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # leave as on Ctrl-C: the step ended, the terminal restored
        signal.signal(ending, signal.default_int_handler)
    is_about_this_node = clusters is None and not (job_ids or users or nodes or cluster)
    wanted = [parse_job_id(job_id) for job_id in job_ids]
    where = None if is_about_this_node else one_cluster(clusters_for(wanted, clusters, running_only=True))
    with Collector(settings, wanted, users, where) as collector:
        collector.start(only, cluster)
        if not collector.settings.once:
            _show(collector, None)
            return 0
        collector.finish()
        report = collector.report()
    if as_json:
        print_json(report)
    elif prometheus is not None:
        from slurmkit.cli.top_metrics import write_metrics

        if not private_jobs:
            _leave_out_private_jobs(report, where)
        write_metrics(report, prometheus)
    else:
        _show(collector, report)
    for note in report.notes:
        remark(to_text(note))
    # To a timer that collects metrics, a finding is data and no failure.
    has_findings = prometheus is None and any(row.findings for row in report.jobs)
    return int(bool(report.unreachable) or has_findings)
