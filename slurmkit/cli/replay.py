"""slurmkit policy replay."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.options import clusters_option, parse_since
from slurmkit.cli.output import Progress, print_json, print_lines, print_table, remark
from slurmkit.notation.times import format_hours
from slurmkit.site.filters.validate import failing_tests
from slurmkit.site.replay import run as replays
from slurmkit.site.replay.report import (
    CHANGED,
    COULD_NOT_TELL,
    MAY_FAIL,
    REFUSED,
    WARNED,
    WOULD_FAIL,
    ReplayReport,
    RuleReport,
)
from slurmkit.slurm.clusters import chosen_clusters, one_cluster
from slurmkit.slurm.commands import installed_release

_MOST_USERS = 8


def saved_hours(reserved_cpu_hours: float | None, memory_gb_hours: float | None) -> str:
    amounts = {"CPU hours of time limits": reserved_cpu_hours, "GiB hours of memory": memory_gb_hours}
    return " and ".join(f"{format_hours(hours)} {unit}" for unit, hours in amounts.items() if hours)


def _about_rule(rule: RuleReport) -> Iterator[str]:
    yield from ("", rule.name)
    if rule.users:
        more = f" and {len(rule.users) - _MOST_USERS} more" if rule.users[_MOST_USERS:] else ""
        yield f"  users: {', '.join(rule.users[:_MOST_USERS])}{more}"
    if saved := saved_hours(rule.reserved_cpu_hours_saved, rule.memory_gb_hours_saved):
        yield f"  saved: {saved}"
    if rule.unknown:
        yield "  could not tell: " + ", ".join(f"{name} ({count})" for name, count in rule.unknown.most_common())
    told = (example for example in rule.examples if example.outcome != COULD_NOT_TELL)
    for heading, examples in groupby(told, lambda one: f"  job {one.job_id} of {one.user}: {one.command}"):
        yield heading
        yield from (f"    {example.outcome.replace('_', ' ')}: {example.detail}" for example in examples)


def _print_report(report: ReplayReport) -> None:
    totals = f"{report.changed} changed, {report.warned} warned and {report.refused} refused"
    lines = [f"Jobs since {report.since}: {report.jobs}, of which {totals}."]
    if report.would_fail:
        lines.append(f"Jobs that completed, and would have been killed under what a rule set: {report.would_fail}.")
    if any(rule.could_not_tell for rule in report.rules):
        lines.append("These counts may be too low, as some rules could not judge every job. The reasons are below.")
    print_lines([*lines, ""])
    failing = [WOULD_FAIL, MAY_FAIL] if any(rule.would_fail or rule.may_fail for rule in report.rules) else []
    counts = [CHANGED, WARNED, REFUSED, *failing, COULD_NOT_TELL]
    rows = ((rule.name, *(getattr(rule, name) for name in counts), len(rule.users)) for rule in report.rules)
    print_table(("RULE", *(f">{name.replace('_', ' ').upper()}" for name in counts), ">USERS"), rows)
    for rule in report.rules:
        if rule.examples:
            print_lines(_about_rule(rule))
    if report.notes:
        print_lines(["", *report.notes])


@click.command()
@site_options.config_option
@site_options.conf_dir_option
@site_options.version_option
@click.option("--since", default="7d", metavar="T", help="Such as 2026-03-01, 12h or 30d. Default: 7d.")
@click.option("--everyone", is_flag=True, help="Include the users that [rollout] leaves out.")
@clusters_option
@site_options.json_option
def replay(
    config: Path | None,
    conf_dir: Path | None,
    slurm_version: str | None,
    since: str,
    everyone: bool,
    clusters: str | None,
    as_json: bool,
) -> None:
    """Say what each rule would have done to past submissions. Changes nothing.

    \b
    Example:
      slurmkit policy replay --config site.toml --since 30d
    """
    start = parse_since(since)
    conf = site_options.find_slurm_conf(conf_dir)
    if conf and conf_dir:
        os.environ["SLURM_CONF"] = str(conf.path)  # for Slurm's commands
    settings = site_options.read_settings(config, conf)
    # Without Slurm there is no history either, so --slurm-version is no way out.
    release = site_options.release_or_installed(slurm_version) if slurm_version else installed_release()
    for finding in failing_tests(settings, release):
        remark(f"warning: {finding.message}")
    with Progress() as progress:

        def show(jobs: int, read_back_to: datetime) -> None:
            day = read_back_to.date()
            progress.show(jobs, None, f"jobs, back to {day}", f"replayed {jobs} jobs, back to {day}")

        settings = replace(settings, rollout=None) if everyone else settings
        report = replays.replay(settings, release, start, one_cluster(chosen_clusters(clusters)), show)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
