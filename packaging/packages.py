"""The options of packaging/build, which runs this with the checkout installed."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import click

import command_package
import site_package
import slurmkit
from formats import TOOLS, WRITERS
from slurmkit.cli import site_options
from slurmkit.cli.output import remark


def package_version(version: str) -> str:
    """Write a version so that, as for pip, 0.2.0.dev0 and 0.2.0rc1 come before 0.2.0, and in that order."""
    return re.sub(r"(?<=\d)(a|b|rc)", r"~\1", version).replace(".dev", "~~dev")


def _formats(asked: tuple[str, ...]) -> list[str]:
    at_hand = [name for name in asked or TOOLS if shutil.which(TOOLS[name])]
    if missing := [TOOLS[name] for name in asked or (() if at_hand else TOOLS) if name not in at_hand]:
        raise click.UsageError(f"found no {' or '.join(missing)}; install it.")
    return at_hand


@click.command()
@click.option("--wheel", type=click.Path(path_type=Path), required=True, hidden=True)
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="Also package these site settings.")
@click.option("--site-only", is_flag=True, help="Leave out the command's package.")
@site_options.conf_dir_option
@click.option("--force", is_flag=True, help="Package even what does not fit this cluster. Tests must still pass.")
@click.option(
    "--format", "formats", type=click.Choice(list(TOOLS)), multiple=True, help="Default: each that has its tool."
)
@click.option(
    "--revision", metavar="N", help="What follows the version. Default: the time, so each build is an upgrade."
)
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default="dist", help="Default: dist.")
def main(
    wheel: Path,
    config: Path | None,
    site_only: bool,
    conf_dir: Path | None,
    force: bool,
    formats: tuple[str, ...],
    revision: str | None,
    output: Path,
) -> None:
    """Build packages of the slurmkit command, and of a site's filters and plugin. Prints each package's path."""
    if site_only and not config:
        raise click.UsageError("--site-only needs --config.")
    if not re.fullmatch(r"[0-9][A-Za-z0-9.]*", revision := revision or time.strftime("%Y%m%d%H%M%S", time.gmtime())):
        raise click.UsageError("--revision takes a digit, and then digits, letters and dots.")
    chosen, version = _formats(formats), package_version(slurmkit.__version__)
    try:
        with tempfile.TemporaryDirectory() as work:
            packages = []
            if config:
                packages.append(
                    site_package.stage(Path(work, "site"), version, revision, config, conf_dir, force=force)
                )
            if not site_only:
                packages.append(command_package.stage(Path(work, "command"), version, revision, wheel))
            output.mkdir(parents=True, exist_ok=True)
            for package in packages:
                for name in chosen:
                    click.echo(WRITERS[name](package, output))
                for note in package.notes:
                    remark(note)
    except (slurmkit.SlurmkitError, OSError, subprocess.SubprocessError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main(prog_name="packaging/build")
