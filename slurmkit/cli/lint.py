"""slurmkit lint."""

from __future__ import annotations

from pathlib import Path

import click

from slurmkit.cli import site_options
from slurmkit.cli.output import print_json, print_lines, remark
from slurmkit.errors import SlurmkitError
from slurmkit.lint.check import check_file
from slurmkit.site.preview import choose_filter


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
    release = site_options.release_or_installed(slurm_version, or_newest=True)
    lua, installed = choose_filter(config, site_options.find_slurm_conf(None), release)
    rows, unreadable = [], False
    for name in scripts:
        try:
            for found in check_file(Path(name), lua, release, installed=installed):
                rows.append(
                    {"file": name, "line": found.line, "rule": found.kind, "message": found.message, "fix": found.fix}
                )
        except SlurmkitError as error:
            remark(str(error))
            unreadable = True
    if as_json:
        print_json({"findings": rows, "slurm_version": release})
    else:
        for row in rows:
            print_lines(["{file}:{line}: {message} [{rule}]".format(**row)])
            if row["fix"]:  # a site's rule need not give one
                print_lines([f"  Fix: {row['fix']}"])
    if unreadable:
        return 2
    return 1 if rows else 0
