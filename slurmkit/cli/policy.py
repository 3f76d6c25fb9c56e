"""slurmkit policy."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.output import print_json, print_lines, remark
from slurmkit.site import install as installer
from slurmkit.site import preview as previews
from slurmkit.site.render import render as render_filter
from slurmkit.site.settings import load_settings
from slurmkit.slurm.conf import SlurmConf, find_conf_dir


@click.group()
def policy() -> None:
    """Install defaults and warnings for sbatch, salloc and srun.

    \b
    Example:
      sudo slurmkit policy install
    """


@policy.command()
@site_options.config_option
@site_options.conf_dir_option
@site_options.version_option
def render(config: Path | None, conf_dir: Path | None, slurm_version: str | None) -> None:
    """Print the cli_filter.lua that install would write.

    \b
    Example:
      slurmkit policy render --config site.toml --slurm-version 24.11 >cli_filter.lua
    """
    conf_dir = conf_dir or find_conf_dir()
    settings, release = load_settings(config, conf_dir), site_options.release_or_installed(slurm_version)
    lua = render_filter(settings, release, installer.site_filter(SlurmConf(conf_dir)) if conf_dir else None)
    for line in installer.try_out(lua.encode(), release):
        remark(line)
    click.echo(lua, nl=False)


@policy.command()
@site_options.config_option
@site_options.conf_dir_option
@site_options.version_option
def install(config: Path | None, conf_dir: Path | None, slurm_version: str | None) -> None:
    """Test the filter, then put it beside slurm.conf. The site's own filter keeps running.

    \b
    Example:
      sudo slurmkit policy install --config site.toml
    """
    conf = site_options.read_slurm_conf(conf_dir)
    settings, release = load_settings(config, conf.directory), site_options.release_or_installed(slurm_version)
    print_lines(installer.install(settings, release, conf))
    if line := installer.line_to_add(conf):
        print_lines(["Copy the filter to every machine that runs srun, then put this line in slurm.conf:", line])


@policy.command()
@site_options.conf_dir_option
@site_options.version_option
@site_options.json_option
def check(conf_dir: Path | None, slurm_version: str | None, as_json: bool) -> int:
    """Find a filter that is missing, not enabled, or out of date. Exits 1 if so.

    \b
    Example:
      slurmkit policy check
    """
    release = site_options.release_or_installed(slurm_version)
    findings = installer.check(release, site_options.read_slurm_conf(conf_dir))
    return site_options.report_findings(findings, as_json, f"The policy is enabled and up to date for Slurm {release}.")


@policy.command()
@site_options.conf_dir_option
def uninstall(conf_dir: Path | None) -> None:
    """Take the filter away, and put the site's own back.

    \b
    Example:
      sudo slurmkit policy uninstall
    """
    print_lines(installer.uninstall(site_options.read_slurm_conf(conf_dir)))


@policy.command(context_settings={"allow_interspersed_args": False})
@site_options.config_option
@site_options.conf_dir_option
@site_options.version_option
@click.option("--job", metavar="OPTIONS", help="Run as if in the batch script of a job with these sbatch options.")
@click.option("--no-job", is_flag=True, help="Run an srun as if outside any job, where it creates one.")
@site_options.json_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def preview(
    config: Path | None,
    conf_dir: Path | None,
    slurm_version: str | None,
    job: str | None,
    no_job: bool,
    as_json: bool,
    command: tuple[str, ...],
) -> int:
    """Show what a command would become, with no cluster. Exits 1 if it would be refused.

    \b
    Example:
      slurmkit policy preview --job '-n1 --gres=gpu:1' -- srun tensorboard
    """
    release = site_options.release_or_installed(slurm_version, or_newest=True)
    lua, _ = previews.choose_filter(config, conf_dir, release)
    environ = dict(os.environ)
    if job is not None:
        environ = previews.inside_job(job, environ, release)
    elif no_job:
        environ = previews.outside_any_job(environ)
    elif os.path.basename(command[0]) == "srun" and "SLURM_JOB_ID" not in environ:
        remark("taking this srun for a step of some job; --job describes that job, and --no-job leaves it out")
        environ["SLURM_JOB_ID"] = "1"
    result = previews.preview(lua, command, environ, release)
    if as_json:
        print_json(result)
    else:
        for message in result.messages:
            click.echo(message, err=True)
        if not result.refused:
            print_lines([shlex.join(result.command)])
    return 1 if result.refused else 0
