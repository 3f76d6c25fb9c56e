"""Options and output that the policy, spank and lint commands share."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

import click

from slurmkit.cli.counts import remark
from slurmkit.errors import SlurmCommandError, printable
from slurmkit.site import NEWEST, PolicyError, Problem, Version
from slurmkit.site.install import filter_path, line_to_add
from slurmkit.site.render import read_stamp, render
from slurmkit.site.settings import load_settings
from slurmkit.slurm import conf
from slurmkit.slurm.commands import installed_version

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The site's settings. Default: slurmkit.toml beside slurm.conf, if it is there.",
)
conf_dir_option = click.option(
    "--conf-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The directory of slurm.conf. Default: that of $SLURM_CONF, or /etc/slurm.",
)
version_option = click.option("--slurm-version", metavar="V", help="Such as 24.11. Default: the installed one.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def conf_dir_or_usual(conf_dir: Path | None) -> Path:
    if not (found := conf_dir or conf.find_conf_dir()):
        raise PolicyError("found no slurm.conf; give its directory with --conf-dir")
    return found


def version_or_installed(text: str | None, *, or_newest: bool = False) -> Version:
    try:
        return Version.parse(text if text is not None else "{}.{:02}".format(*installed_version()))
    except SlurmCommandError as error:
        if not or_newest:
            raise PolicyError(f"cannot tell Slurm's version ({error}); give --slurm-version") from None
        remark(f"found no Slurm here, so assuming {NEWEST}; --slurm-version chooses another")
        return NEWEST


def filter_to_try(config: Path | None, conf_dir: Path | None, version: Version) -> tuple[bytes, bool]:
    """The filter from --config, or the one in force, or else the default one; and whether it is the site's."""
    conf_dir = conf_dir or conf.find_conf_dir()
    if not config and conf_dir and (live := filter_path(conf_dir)).exists() and not line_to_add(conf_dir):
        lua = conf.read_bytes(live)
        if (read_stamp(lua) or {}).get("slurm") == str(version):
            return lua, True
    return render(load_settings(config, conf_dir), version).encode(), bool(config)


def print_lines(lines: list[str]) -> None:
    for line in lines:
        click.echo(printable(line))


def report_problems(problems: list[Problem], as_json: bool, all_well: str) -> int:
    if as_json:
        click.echo(json.dumps({"findings": [asdict(problem) for problem in problems]}, indent=2))
    else:
        print_lines([f"{problem.message}. Fix: {problem.fix}." for problem in problems] or [all_well])
    return 1 if problems else 0
