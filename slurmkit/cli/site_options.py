"""Options and output that the policy, spank and lint commands share."""

from __future__ import annotations

import os
from pathlib import Path

import click

from slurmkit.cli.output import print_json, print_lines, remark
from slurmkit.errors import SlurmCommandError
from slurmkit.findings import Finding
from slurmkit.notation.releases import NEWEST, Release, parse_release
from slurmkit.site import PolicyError
from slurmkit.site.cluster_facts import with_cluster_facts
from slurmkit.site.config.settings import Settings
from slurmkit.site.files import InstallReport
from slurmkit.site.filters.read_back import choose_settings
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import NO_ROOT, SlurmConf, find_conf_dir, under_root

ASSUMING_NEWEST = f"found no Slurm here, so assuming {NEWEST}; --slurm-version chooses another"

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The site's settings. Default: those that are installed, or slurmkit.toml beside slurm.conf.",
)
conf_dir_option = click.option(
    "--conf-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The directory of slurm.conf. Default: that of $SLURM_CONF, or /etc/slurm.",
)
root_option = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Work in an image or a staging directory, which the installed files will not mention.",
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
version_option = click.option("--slurm-version", metavar="V", help="Such as 24.11. Default: the installed one.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def existing_directory(path: Path, flag: str) -> Path:
    if not path.is_dir():
        raise click.BadParameter(f"there is no directory {path}.", param_hint=flag)
    return path


def find_slurm_conf(conf_dir: Path | None, root: Path | None = None) -> SlurmConf | None:
    root = Path(os.path.abspath(root or NO_ROOT))
    if conf_dir:
        staged = under_root(root, Path(os.path.abspath(conf_dir))) if root != NO_ROOT else conf_dir
        return SlurmConf(existing_directory(staged, "--conf-dir"), root)
    found = find_conf_dir(root)
    return SlurmConf(found, root) if found else None


def read_slurm_conf(conf_dir: Path | None, root: Path | None = None) -> SlurmConf:
    if not (conf := find_slurm_conf(conf_dir, root)):
        raise PolicyError(f"found no slurm.conf{f' under {root}' if root else ''}; give its directory with --conf-dir")
    return conf


def read_settings(config: Path | None, conf: SlurmConf | None) -> Settings:
    return with_cluster_facts(choose_settings(config, conf), conf)


def release_or_installed(text: str | None, *, or_newest: bool = False) -> Release:
    try:
        return parse_release(installed_release() if text is None else text)
    except SlurmCommandError as error:
        if not or_newest:
            raise PolicyError(f"cannot tell Slurm's version ({error}); give --slurm-version") from None
        remark(ASSUMING_NEWEST)
        return NEWEST


def with_fix(finding: Finding) -> str:
    return f"{finding.message}. Fix: {finding.fix}."


def report_findings(findings: list[Finding], as_json: bool, all_well: str) -> int:
    """Returns the exit status, which a note does not change."""
    has_faults = any(finding.level != "note" for finding in findings)
    if as_json:
        print_json({"findings": findings})
    else:
        print_lines([*map(with_fix, findings), *([] if has_faults else [all_well])])
    return 1 if has_faults else 0


def report_install(report: InstallReport, as_json: bool) -> int:
    """Returns the exit status."""
    if as_json:
        print_json(report)
    else:
        for warning in report.warnings:
            remark(f"{warning.level or 'warning'}: {with_fix(warning)}")
        for finding in report.findings:
            remark(with_fix(finding))
        print_lines([*(report.diff if report.dry_run else ()), *report.messages])
    return 1 if report.findings else 0
