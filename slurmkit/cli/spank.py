"""slurmkit spank."""

from __future__ import annotations

import os
from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.output import print_lines
from slurmkit.site.plugin import install as plugin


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
@site_options.root_option
@site_options.version_option
@click.option(
    "--plugin-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where the plugin goes. Default: where it is, or beside slurm.conf.",
)
@click.option(
    "--side-by-side",
    is_flag=True,
    help="Put the plugin in this release's PluginDir, so that one plugstack.conf serves several releases.",
)
@site_options.dry_run_option
@site_options.json_option
def install(
    config: Path | None,
    conf_dir: Path | None,
    root: Path | None,
    slurm_version: str | None,
    plugin_dir: Path | None,
    side_by_side: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Compile the plugin for the installed Slurm, and add it to plugstack.conf as optional.

    \b
    Example:
      sudo slurmkit spank install --plugin-dir /shared/slurm
    """
    conf = site_options.read_slurm_conf(conf_dir, root)
    if plugin_dir and root:
        plugin_dir = conf.on_disk(os.path.abspath(plugin_dir))
    elif plugin_dir:
        site_options.existing_directory(plugin_dir, "--plugin-dir")
    settings, release = plugin.choose_settings(config, conf), site_options.release_or_installed(slurm_version)
    report = plugin.install(settings, release, conf, plugin_dir, side_by_side=side_by_side, dry_run=dry_run)
    if report.changed and not dry_run:
        report.messages.append("Both files must be on every node. Run this again after each Slurm upgrade.")
    return site_options.report_install(report, as_json)


@spank.command()
@site_options.conf_dir_option
@site_options.root_option
@site_options.version_option
@site_options.json_option
def check(conf_dir: Path | None, root: Path | None, slurm_version: str | None, as_json: bool) -> int:
    """Find a plugin that is missing here, unreadable or out of date. Exits 1 if so.

    \b
    Example:
      clush -a slurmkit spank check
    """
    release = site_options.release_or_installed(slurm_version)
    findings = plugin.check(release, site_options.read_slurm_conf(conf_dir, root))
    return site_options.report_findings(findings, as_json, f"The plugin is registered and built for Slurm {release}.")


@spank.command()
@site_options.conf_dir_option
@site_options.root_option
def uninstall(conf_dir: Path | None, root: Path | None) -> None:
    """Take the plugin out of plugstack.conf, and delete it.

    \b
    Example:
      sudo slurmkit spank uninstall
    """
    print_lines(plugin.uninstall(site_options.read_slurm_conf(conf_dir, root)))
