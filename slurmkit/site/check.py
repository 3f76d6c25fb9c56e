"""What is wrong with the installed filter on this machine."""

from __future__ import annotations

import os

from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError, cluster_fit, files
from slurmkit.site.cli_filter import validate
from slurmkit.site.cli_filter.read_back import SITE_NAME, Installed, filter_path, read_installed
from slurmkit.site.cli_filter.render import loadable, render
from slurmkit.site.config.settings import Settings
from slurmkit.site.policy.install import changed_file, line_to_add
from slurmkit.slurm.conf import SlurmConf

_AGAIN = "run slurmkit policy install"


def _not_enabled(conf: SlurmConf) -> Finding | None:
    if not (line := line_to_add(conf)):
        return None
    message, fix = "slurm.conf does not enable the filter", f"add {line} to slurm.conf"
    if conf.unread:
        message += f", unless it does so in {conf.unread[0]}, which cannot be read"
        fix = f"make that file readable, or {fix}"
    return Finding("not_enabled", message, fix)


def _not_current(installed: Installed, release: Release, conf: SlurmConf) -> Finding | None:
    """The files that it came from count only where they are, since a configless node has just the filter."""
    if installed.release != release:
        message = f"the filter was rendered for Slurm {installed.release}, but this is {release}"
        return Finding("wrong_version", message, f"{_AGAIN} again, which keeps its settings")
    try:
        validate.try_out(installed.lua, release, (installed.settings or Settings()).rollout)
    except PolicyError as error:
        return Finding("does_not_load", str(error), _AGAIN)
    if not installed.settings:
        return Finding("bad_settings", f"the filter's settings cannot be read: {installed.damage}", _AGAIN)
    if changed := changed_file(installed.settings, conf):
        return changed
    aside = filter_path(conf).with_name(SITE_NAME)
    source = files.read_if_there(aside) if os.access(aside, os.R_OK) else None
    if source is not None and loadable(source).strip() != (installed.site_filter or b"").strip():
        return Finding("out_of_date", f"{aside} differs from the copy that the filter runs", _AGAIN)
    if render(installed.settings, release, installed.site_filter).encode() != installed.lua:
        message = "the filter was written by another version of slurmkit, or it or a group's id has changed since"
        return Finding("out_of_date", message, f"{_AGAIN}, which keeps its settings")
    return None


def check(release: Release, conf: SlurmConf) -> list[Finding]:
    live, missing = filter_path(conf), cluster_fit.missing_plugins(release, conf)
    if not (installed := read_installed(conf)):
        return [*missing, Finding("not_installed", f"slurmkit's filter is not at {live}", _AGAIN)]
    problems: list[Finding | None] = [*missing] or [_not_enabled(conf)]
    if not files.users_can_read(live):
        problems.append(Finding("unreadable", f"users cannot read {live}, so they cannot submit", f"chmod a+r {live}"))
    problems.append(_not_current(installed, release, conf))
    if installed.settings and installed.release == release:
        problems += validate.failing_tests(installed.settings, release)
        problems += cluster_fit.compare_with_cluster(installed.settings, release, conf)
    return list(filter(None, problems))
