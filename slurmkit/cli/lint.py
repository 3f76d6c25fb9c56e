"""slurmkit lint."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.counts import remark
from slurmkit.errors import SlurmkitError
from slurmkit.lint.check import check_file


@click.command()
@click.argument("scripts", metavar="SCRIPT...", nargs=-1, required=True)
@site_options.version_option
@site_options.config_option
@site_options.json_option
def lint(scripts: tuple[str, ...], slurm_version: str | None, config: Path | None, as_json: bool) -> int:
    """Find faults in job scripts. Exits 1 if there are any.

    \b
    Example:
      slurmkit lint train.sbatch --slurm-version 22.05
    """
    version = site_options.version_or_installed(slurm_version, or_newest=True)
    lua, installed = site_options.filter_to_try(config, None, version)
    findings, unreadable = [], False
    for name in scripts:
        try:
            findings += [{"file": name, **asdict(f)} for f in check_file(Path(name), lua, version, installed=installed)]
        except SlurmkitError as error:
            remark(str(error))
            unreadable = True
    if as_json:
        click.echo(json.dumps({"findings": findings, "slurm_version": str(version)}, indent=2))
    else:
        for finding in findings:
            site_options.print_lines(
                ["{file}:{line}: {message} [{rule}]".format(**finding), f"  Fix: {finding['fix']}"]
            )
    return 2 if unreadable else 1 if findings else 0
