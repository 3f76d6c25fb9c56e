"""slurmkit policy."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.output import UNKNOWN, print_json, print_lines, print_table, remark
from slurmkit.cli.replay import replay
from slurmkit.host.users import user_id
from slurmkit.notation.releases import Release
from slurmkit.notation.updates import is_update
from slurmkit.site.cluster_facts import with_default_account
from slurmkit.site.cluster_fit import unknown_people
from slurmkit.site.filters import validate
from slurmkit.site.filters.kinds import CLI_FILTER, JOB_SUBMIT
from slurmkit.site.filters.read_back import carried_file
from slurmkit.site.policy import install as installer
from slurmkit.site.policy import preview as previews
from slurmkit.site.policy.check import check as check_policy
from slurmkit.site.users import User, current_user


@click.group()
def policy() -> None:
    """Try, install and check the site's rules for sbatch, salloc and srun.

    \b
    Example:
      sudo slurmkit policy install
    """


policy.add_command(replay)


@policy.command()
@site_options.config_option
@site_options.conf_dir_option
@site_options.version_option
@click.option("--job-submit", is_flag=True, help="Print the job_submit.lua of settings that have enforce = true.")
def render(config: Path | None, conf_dir: Path | None, slurm_version: str | None, job_submit: bool) -> int:
    """Print the cli_filter.lua that install would write. Exits 1, printing nothing, if a test fails.

    \b
    Example:
      slurmkit policy render --config site.toml --slurm-version 24.11 >cli_filter.lua
    """
    conf = site_options.find_slurm_conf(conf_dir)
    settings, release = site_options.read_settings(config, conf), site_options.release_or_installed(slurm_version)
    if job_submit and not settings.enforce:
        raise click.UsageError("--job-submit needs enforce = true at the top of the settings.")
    validated, failures = installer.make_policy(settings, release, conf), validate.failing_tests(settings, release)
    for finding in (*validated.warnings, *unknown_people(settings), *failures):
        remark(site_options.with_fix(finding))
    if failures:
        return 1
    if settings.enforce and not job_submit:
        remark("the controller needs its own file too, which --job-submit prints")
    click.echo(validated.lua[JOB_SUBMIT if job_submit else CLI_FILTER], nl=False)
    return 0


@policy.command()
@site_options.config_option
@site_options.conf_dir_option
@site_options.root_option
@site_options.version_option
@site_options.dry_run_option
@click.option("--force", is_flag=True, help="Install even what does not fit this cluster. Tests must still pass.")
@site_options.json_option
def install(
    config: Path | None,
    conf_dir: Path | None,
    root: Path | None,
    slurm_version: str | None,
    dry_run: bool,
    force: bool,
    as_json: bool,
) -> int:
    """Test the policy, then put it beside slurm.conf. Exits 1, changing nothing, if it fails.

    \b
    Example:
      sudo slurmkit policy install --config site.toml
    """
    conf = site_options.read_slurm_conf(conf_dir, root)
    settings, release = site_options.read_settings(config, conf), site_options.release_or_installed(slurm_version)
    report = installer.install(settings, release, conf, dry_run=dry_run, force=force)
    return site_options.report_install(report, as_json)


@policy.command()
@site_options.conf_dir_option
@site_options.root_option
@site_options.version_option
@site_options.json_option
def check(conf_dir: Path | None, root: Path | None, slurm_version: str | None, as_json: bool) -> int:
    """Find a policy that is missing, not in force, out of date or at odds with the cluster. Exits 1 if so.

    \b
    Example:
      slurmkit policy check
    """
    release = site_options.release_or_installed(slurm_version)
    findings = check_policy(release, site_options.read_slurm_conf(conf_dir, root))
    return site_options.report_findings(findings, as_json, f"The policy is enabled and up to date for Slurm {release}.")


@policy.command()
@site_options.conf_dir_option
@site_options.root_option
@click.argument("name", required=False)
def show(conf_dir: Path | None, root: Path | None, name: str | None) -> None:
    """Print the settings that the installed filter carries, or its copy of the file NAME.

    \b
    Example:
      slurmkit policy show >site.toml
    """
    if not (carried := carried_file(site_options.read_slurm_conf(conf_dir, root), name)):
        remark(f"the filter's copy of {name} is empty" if name else "the filter has no settings but the defaults")
    sys.stdout.buffer.write(carried)


@policy.command()
@site_options.conf_dir_option
@site_options.root_option
def uninstall(conf_dir: Path | None, root: Path | None) -> None:
    """Take the policy away, and put the site's own Lua back.

    \b
    Example:
      sudo slurmkit policy uninstall
    """
    print_lines(installer.uninstall(site_options.read_slurm_conf(conf_dir, root)))


def _environment(command: str, job: str | None, no_job: bool, release: Release) -> dict[str, str]:
    if job is not None:
        return previews.inside_job(job, os.environ, release)
    if no_job:
        return previews.outside_any_job(os.environ)
    if os.path.basename(command) == "srun" and "SLURM_JOB_ID" not in os.environ:
        remark("taking this srun for a step of some job; --job describes that job, and --no-job leaves it out")
        return {**os.environ, "SLURM_JOB_ID": "1"}
    return dict(os.environ)


def _fact_cell(value: object) -> str:
    if isinstance(value, list):
        return "{} to {}".format(*value)
    if isinstance(value, bool):
        return str(value).lower()
    return UNKNOWN if value is None else str(value) or '""'


def _print_preview(result: previews.Preview) -> None:
    for message in result.messages:
        click.echo(message, err=True)
    for explanation in result.explanations:
        remark(explanation)
    if not result.refused:
        print_lines([shlex.join(result.command)])
    if components := result.facts:
        headings = [f"COMPONENT {index}" for index in range(len(components))] if components[1:] else ["VALUE"]
        print_table(
            ["FACT", *headings], ([name, *(_fact_cell(one[name]) for one in components)] for name in components[0])
        )


@policy.command(context_settings={"allow_interspersed_args": False})
@site_options.config_option
@site_options.conf_dir_option
@site_options.version_option
@click.option("--job", metavar="OPTIONS", help="The sbatch options of the job that it runs in, or that it updates.")
@click.option("--no-job", is_flag=True, help="Run an srun as if outside any job, where it creates one.")
@click.option("--user", metavar="NAME", help="Submit as this user, with their groups. Default: you.")
@click.option("--facts", "with_facts", is_flag=True, help="Also list the facts that the site's rules would see.")
@site_options.json_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def preview(
    config: Path | None,
    conf_dir: Path | None,
    slurm_version: str | None,
    job: str | None,
    no_job: bool,
    user: str | None,
    with_facts: bool,
    as_json: bool,
    command: tuple[str, ...],
) -> int:
    """Show what a command would become, with no cluster. Exits 1 if it would be refused.

    \b
    Example:
      slurmkit policy preview --config site.toml -- sbatch train.sbatch
    """
    conf, release = (
        site_options.find_slurm_conf(conf_dir),
        site_options.release_or_installed(slurm_version, or_newest=True),
    )
    chosen, who = previews.choose_policy(config, conf, release, asks=True), User(user) if user else current_user()
    who = with_default_account(who, conf) if chosen.job_submit else who
    submission = previews.read_submission(command, _environment(command[0], job, no_job, release), who, release)
    if is_update(command):
        submission = replace(submission, updated_job=previews.words_of_job(job or ""))
    for doubt in submission.doubts(release):
        remark(doubt)
    if user and user_id(user) is None:
        remark(f"this machine knows no user {user}, so their groups are unknown")
    result = previews.preview(chosen, submission, release)
    if with_facts:
        result.facts = previews.facts_of(submission, site_options.read_settings(config, conf), release)
    if as_json:
        print_json(result)
    else:
        _print_preview(result)
    return 1 if result.refused else 0
