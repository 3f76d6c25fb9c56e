"""slurmkit spank."""

from __future__ import annotations

from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.output import print_lines
from slurmkit.site import spank as plugin
from slurmkit.site.settings import load_settings


@click.group()
def spank() -> None:
    """Install the plugin that tells unmodified programs their CPUs.

    \b
    Example:
      sudo slurmkit spank install
    """


@spank.command()
@site_options.config_option
@site_options.conf_dir_option
@site_options.version_option
@click.option(
    "--plugin-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the plugin goes. Default: where it is, or beside slurm.conf.",
)
def install(config: Path | None, conf_dir: Path | None, slurm_version: str | None, plugin_dir: Path | None) -> None:
    """Compile the plugin for the installed Slurm, and add it to plugstack.conf as optional.

    \b
    Example:
      sudo slurmkit spank install --plugin-dir /shared/slurm
    """
    conf = site_options.read_slurm_conf(conf_dir)
    settings, release = load_settings(config, conf.directory), site_options.release_or_installed(slurm_version)
    print_lines(plugin.install(settings, release, conf, plugin_dir))
    click.echo("Both files must be on every node. Run this again after each Slurm upgrade.")


@spank.command()
@site_options.conf_dir_option
@site_options.version_option
@site_options.json_option
def check(conf_dir: Path | None, slurm_version: str | None, as_json: bool) -> int:
    """Find a plugin that is missing here, or built for another Slurm. Exits 1 if so.

    \b
    Example:
      clush -a slurmkit spank check
    """
    release = site_options.release_or_installed(slurm_version)
    findings = plugin.check(release, site_options.read_slurm_conf(conf_dir))
    return site_options.report_findings(findings, as_json, f"The plugin is registered and built for Slurm {release}.")


@spank.command()
@site_options.conf_dir_option
def uninstall(conf_dir: Path | None) -> None:
    """Take the plugin out of plugstack.conf, and delete it.

    \b
    Example:
      sudo slurmkit spank uninstall
    """
    print_lines(plugin.uninstall(site_options.read_slurm_conf(conf_dir)))
