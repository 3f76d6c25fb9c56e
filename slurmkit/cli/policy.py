"""slurmkit policy."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.counts import remark
from slurmkit.site import install as installer
from slurmkit.site import options
from slurmkit.site.render import render as render_filter
from slurmkit.site.settings import load_settings
from slurmkit.site.simulate import job_variables, simulate
from slurmkit.slurm import conf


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
    conf_dir = conf_dir or conf.find_conf_dir()
    settings, version = load_settings(config, conf_dir), site_options.version_or_installed(slurm_version)
    lua = render_filter(settings, version, installer.site_filter(conf_dir) if conf_dir else None)
    for line in installer.try_out(lua.encode(), version):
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
    conf_dir = site_options.conf_dir_or_usual(conf_dir)
    settings, version = load_settings(config, conf_dir), site_options.version_or_installed(slurm_version)
    site_options.print_lines(installer.install(settings, version, conf_dir))
    if line := installer.line_to_add(conf_dir):
        site_options.print_lines(
            ["Copy the filter to every machine that runs srun, then put this line in slurm.conf:", line]
        )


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
    version = site_options.version_or_installed(slurm_version)
    problems = installer.check(version, site_options.conf_dir_or_usual(conf_dir))
    return site_options.report_problems(problems, as_json, f"The policy is enabled and up to date for Slurm {version}.")


@policy.command()
@site_options.conf_dir_option
def uninstall(conf_dir: Path | None) -> None:
    """Take the filter away, and put the site's own back.

    \b
    Example:
      sudo slurmkit policy uninstall
    """
    site_options.print_lines(installer.uninstall(site_options.conf_dir_or_usual(conf_dir)))


def _with_options(words: tuple[str, ...], added: list[dict[str, str]]) -> list[str]:
    flags = [[f"--{name}" + ("" if value == options.SET else f"={value}") for name, value in a.items()] for a in added]
    result = [words[0], *flags.pop(0)]
    for word in words[1:]:
        result += [word, *flags.pop(0)] if word == ":" and flags else [word]
    return result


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
    version = site_options.version_or_installed(slurm_version, or_newest=True)
    lua, _ = site_options.filter_to_try(config, conf_dir, version)
    environ = dict(os.environ)
    if job is not None or no_job:
        environ = {name: value for name, value in environ.items() if not name.startswith(("SLURM_", "SLURMD_"))}
    if job is not None:
        try:
            environ |= job_variables(options.parse("sbatch", shlex.split(job))[0].options)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--job") from None
    elif os.path.basename(command[0]) == "srun" and not no_job and "SLURM_JOB_ID" not in environ:
        remark("taking this srun for a step of some job; --job describes that job, and --no-job leaves it out")
        environ["SLURM_JOB_ID"] = "1"
    outcome = simulate(lua, command, environ, version)
    words = _with_options(command, outcome.added)
    if as_json:
        click.echo(json.dumps({"command": words, "messages": outcome.messages, "refused": outcome.refused}, indent=2))
    else:
        for message in outcome.messages:
            click.echo(message, err=True)
        site_options.print_lines([] if outcome.refused else [shlex.join(words)])
    return int(outcome.refused)
