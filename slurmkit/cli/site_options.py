"""Options and output that the policy, spank and lint commands share."""

from __future__ import annotations

from pathlib import Path

import click

from slurmkit.cli.output import print_json, print_lines, remark
from slurmkit.errors import SlurmCommandError
from slurmkit.findings import Finding
from slurmkit.notation.releases import NEWEST, Release, parse_release
from slurmkit.site import PolicyError
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import SlurmConf, find_conf_dir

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


def read_slurm_conf(conf_dir: Path | None) -> SlurmConf:
    if not (found := conf_dir or find_conf_dir()):
        raise PolicyError("found no slurm.conf; give its directory with --conf-dir")
    return SlurmConf(found)


def release_or_installed(text: str | None, *, or_newest: bool = False) -> Release:
    try:
        return parse_release(installed_release() if text is None else text)
    except SlurmCommandError as error:
        if not or_newest:
            raise PolicyError(f"cannot tell Slurm's version ({error}); give --slurm-version") from None
        remark(f"found no Slurm here, so assuming {NEWEST}; --slurm-version chooses another")
        return NEWEST


def report_findings(findings: list[Finding], as_json: bool, all_well: str) -> int:
    """Returns the exit status."""
    if as_json:
        print_json({"findings": findings})
    else:
        print_lines([f"{finding.message}. Fix: {finding.fix}." for finding in findings] or [all_well])
    return 1 if findings else 0
