"""slurmkit usage."""

from __future__ import annotations

import gc
import os
import sys

import click

from slurmkit.cli.options import clusters_option, parse_since, parse_users, python_option
from slurmkit.cli.output import Progress, print_json, remark
from slurmkit.cli.usage_view import print_group, print_job
from slurmkit.context import here, job_id_in
from slurmkit.diagnose.usage_report import report_on
from slurmkit.errors import SlurmkitError
from slurmkit.notation.job_ids import parse_pasted_job_id
from slurmkit.slurm.clusters import chosen_clusters, one_cluster
from slurmkit.slurm.sacct import Choice
from slurmkit.usage.totals import find
from slurmkit.usage.totals.exit_trap import trap_code
from slurmkit.usage.totals.report import Group, Totals
from slurmkit.usage.waste import GROUPINGS


def _show(report: Totals | Group, *, as_json: bool, show_all: bool, verbose: bool) -> None:
    if as_json:
        print_json(report)
    elif isinstance(report, Totals):
        print_job(report, verbose)
    elif report.jobs:
        print_group(report, show_all, verbose)
    else:
        remark("Slurm shows you no such job that has run lately")


def _rank(
    since: str, by: str, choice: Choice, name: str | None, clusters: str | None, *, as_json: bool, show_all: bool
) -> None:
    from slurmkit.cli.site_rules import replay_rules  # a job's own report has no time to spare
    from slurmkit.cli.waste_view import print_waste
    from slurmkit.usage.waste.read import report_waste

    if not all(word.strip(", ") for word in (*choice.accounts, *choice.partitions)):
        raise click.UsageError("--account or --partition is empty; give a name.")
    with Progress() as progress:

        def show(share: float, jobs: int) -> None:
            progress.show(int(100 * share), 100, f"%, {jobs:,} jobs", f"read {share:.0%} of the period, {jobs:,} jobs")

        cluster = one_cluster(chosen_clusters(clusters))
        report = report_waste(parse_since(since), by, choice, name, cluster, show)
        if report.rules:
            replay_rules(report, cluster)
    if as_json:
        print_json(report)
    elif report.groups:
        print_waste(report, show_all)
    else:
        remark(" ".join([f"Slurm shows you no such job that has run since {report.since}.", *report.notes]))


@click.command()
@click.argument("job_ids", metavar="[JOB]...", nargs=-1)
@click.option("--since", metavar="TIME", help="Your jobs since then: 2026-03-01, 12h or 7d.")
@click.option("--user", "users", multiple=True, callback=parse_users, metavar="NAME", help="With --since: this user's.")
@click.option("--name", metavar="NAME", help="With --since: only the jobs of this name.")
@click.option("--all-users", is_flag=True, help="Rank everyone's jobs by what they wasted. Implies --by user.")
@click.option("--by", type=click.Choice(GROUPINGS), help="Add up the jobs of --since, or of 7 days, by this.")
@click.option("--account", "accounts", multiple=True, metavar="NAME", help="With --by: only this account's jobs.")
@click.option("--partition", "partitions", multiple=True, metavar="NAME", help="With --by: only the jobs there.")
@click.option("--all", "show_all", is_flag=True, help="List every job or group, however many there are.")
@click.option("--trap", is_flag=True, help="Print shell code that ends a script's output with the report.")
@click.option("--exit-status", type=int, metavar="N", help="In an EXIT trap: how the script is ending.")
@click.option("--verbose", "-v", is_flag=True, help="Print every remark, and how each figure was measured.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@clusters_option
@python_option
def usage(
    job_ids: tuple[str, ...],
    since: str | None,
    users: list[str],
    name: str | None,
    all_users: bool,
    by: str | None,
    accounts: tuple[str, ...],
    partitions: tuple[str, ...],
    show_all: bool,
    trap: bool,
    exit_status: int | None,
    verbose: bool,
    as_json: bool,
    clusters: str | None,
    python: str,
) -> None:
    """Show what a job used, and what to ask for next time.

    With no JOB, it shows the job that it runs in, or else your last jobs. An array, several jobs or --since give a
    table, and one request that would have fitted them all. --all-users and --by rank the site's waste.

    \b
    Examples:
      slurmkit usage 1234
      slurmkit usage --since 7d --name train
      slurmkit usage --since 7d --all-users --by account
      eval "$(slurmkit usage --trap)"
    """
    if sys.platform != "linux":
        raise click.UsageError("slurmkit usage needs Linux; run it on one of the cluster's machines.")
    if by := by or ("user" if all_users else None):
        if job_ids or trap or exit_status is not None or (all_users and users):
            raise click.UsageError("--by and --all-users choose the jobs; leave out JOB, --trap and, for all, --user.")
        choice = Choice([] if all_users else users or [str(os.geteuid())], accounts, partitions)
        _rank(since or "7d", by, choice, name, clusters, as_json=as_json, show_all=show_all)
        return
    if accounts or partitions:
        raise click.UsageError("--account and --partition narrow a ranking; add --all-users or --by.")
    if since is not None and job_ids:
        raise click.UsageError("--since chooses the jobs itself; give it or JOB, and not both.")
    if since is None and (users or name is not None):
        raise click.UsageError("--user and --name narrow --since; add it, as in --since 7d.")
    if trap and (job_ids or since is not None or clusters is not None or exit_status is not None):
        raise click.UsageError("--trap is for the job whose script it is in; leave out the options that choose jobs.")
    place, not_found = here(), None
    if trap:
        command = [sys.executable, "-m", "slurmkit", "usage", "--python", python]
        command += ["--json"] * as_json + ["--verbose"] * verbose
        if job_id_in(place.job):  # a script that is run by hand gets no report
            sys.stdout.buffer.write(os.fsencode(trap_code(command, os.environ)))
        return
    gc.disable()  # a large array is many objects, none of them garbage, which it would walk again and again
    wanted = list(dict.fromkeys(parse_pasted_job_id(word) for words in job_ids for word in words.split(",")))
    report: Totals | Group
    if since is not None:
        report = report_on(
            find.recent_jobs(parse_since(since), users or [str(os.geteuid())], name, clusters), is_one_id=False
        )
    elif wanted and (clusters is not None or not find.is_own_job(wanted, place)):
        jobs, not_found = find.named_jobs(wanted, chosen_clusters(clusters), python, place)
        report = report_on(jobs, is_one_id=len(wanted) == 1)
    elif clusters is None and (own := find.own_job(place, python, failed=bool(exit_status))):
        report = report_on([own], is_one_id=True)
    elif exit_status is not None:
        raise SlurmkitError("this is not inside a job, so --exit-status has none to report on")
    else:
        report = report_on(find.last_jobs(clusters), is_one_id=False, as_one_kind=False)
    _show(report, as_json=as_json, show_all=show_all, verbose=verbose)
    if not_found:
        raise not_found
