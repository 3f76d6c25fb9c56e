"""slurmkit usage."""

from __future__ import annotations

import gc
import os
import sys

import click

from slurmkit.cli.options import clusters_option, parse_since, parse_users, python_option
from slurmkit.cli.output import print_json, remark
from slurmkit.cli.usage_view import print_group, print_job
from slurmkit.context import here
from slurmkit.notation.job_ids import parse_pasted_job_id
from slurmkit.slurm.clusters import chosen_clusters
from slurmkit.usage.totals import find
from slurmkit.usage.totals.report import advise, summarize


@click.command()
@click.argument("job_ids", metavar="[JOB]...", nargs=-1)
@click.option("--since", metavar="TIME", help="Your jobs since then: 2026-03-01, 12h or 7d.")
@click.option("--user", "users", multiple=True, callback=parse_users, metavar="NAME", help="With --since: this user's.")
@click.option("--name", metavar="NAME", help="With --since: only the jobs of this name.")
@click.option("--all", "show_all", is_flag=True, help="List every job, however many there are.")
@click.option("--exit-status", type=int, default=0, metavar="N", help="In an EXIT trap: how the script is ending.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@clusters_option
@python_option
def usage(
    job_ids: tuple[str, ...],
    since: str | None,
    users: list[str],
    name: str | None,
    show_all: bool,
    exit_status: int,
    as_json: bool,
    clusters: str | None,
    python: str,
) -> None:
    """Show what a job used, and what to ask for next time.

    With no JOB, it shows the job that it runs in. An array, several jobs or --since give a table, and one request that
    would have fitted them all.

    \b
    Examples:
      slurmkit usage 1234
      slurmkit usage --since 7d --name train
      trap 'slurmkit usage --exit-status $?' EXIT
    """
    if sys.platform != "linux":
        raise click.UsageError("slurmkit usage needs Linux; run it on one of the cluster's machines.")
    if since is not None and job_ids:
        raise click.UsageError("--since chooses the jobs itself; give it or JOB, and not both.")
    if since is None and (users or name is not None):
        raise click.UsageError("--user and --name narrow --since; add it, as in --since 7d.")
    if clusters is not None and since is None and not job_ids:
        raise click.UsageError("-M says where to look for JOB or for the jobs of --since; give one of those.")
    gc.disable()  # a large array is many objects, none of them garbage, which it would walk again and again
    wanted = list(dict.fromkeys(parse_pasted_job_id(word) for words in job_ids for word in words.split(",")))
    place, not_found = here(), None
    if since is not None:
        jobs = find.recent_jobs(parse_since(since), users or [str(os.geteuid())], name, clusters)
    elif wanted and (clusters is not None or not find.is_own_job(wanted, place)):
        jobs, not_found = find.named_jobs(wanted, chosen_clusters(clusters), python, place)
    else:
        jobs = [find.own_job(place, python, failed=exit_status != 0)]

    if since is None and len(jobs) == 1 and len(wanted) <= 1:
        advise(jobs[0])
        if as_json:
            print_json(jobs[0].totals)
        else:
            print_job(jobs[0].totals)
    elif as_json:
        print_json(summarize(jobs))
    elif jobs:
        print_group(summarize(jobs), show_all)
    else:
        remark("accounting shows you no such job that ran in that time")
    if not_found:
        raise not_found
