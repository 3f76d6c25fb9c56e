"""Installing, checking and removing the filter, without ever failing a submission."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from slurmkit.errors import SlurmkitError
from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError, cluster_fit, files
from slurmkit.site.cli_filter import validate
from slurmkit.site.cli_filter.read_back import SITE_NAME, Installed, read_installed, read_stamp
from slurmkit.site.cli_filter.render import STAMP, loadable, render
from slurmkit.site.config.settings import Settings, file_of, load_settings
from slurmkit.site.files import InstallReport, read_if_there
from slurmkit.site.sandbox import to_text
from slurmkit.slurm.conf import SlurmConf

_HOOKS = ("slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit")
_EMPTY_HOOKS = "".join(f"function {hook}() return 0 end\n" for hook in _HOOKS)
_DOES_NOTHING = f"""{STAMP}{{"format": 1, "uninstalled": true}}
-- Slurm fails every submission if this file is missing while slurm.conf has CliFilterPlugins=lua.
{_EMPTY_HOOKS}"""


class ValidatedFilter(NamedTuple):
    """A filter that has been run in every Lua."""

    lua: bytes
    site_filter: bytes
    warnings: list[Finding]


def _enables_lua(plugins: str) -> bool:
    return any(name.strip() in ("lua", "cli_filter/lua") for name in plugins.split(","))


def line_to_add(conf: SlurmConf) -> str | None:
    """Return the line that slurm.conf lacks, with the plugins that it has already."""
    plugins = conf.value("CliFilterPlugins")
    if _enables_lua(plugins):
        return None
    return f"CliFilterPlugins={plugins},lua" if plugins else "CliFilterPlugins=lua"


def _why_a_filter_must_stay(conf: SlurmConf) -> str | None:
    """Return what to do before the file can go. Slurm fails every submission if it is missing while Lua is enabled."""
    if not line_to_add(conf):
        return "take lua out of CliFilterPlugins in slurm.conf"
    if _enables_lua(conf.running_value("CliFilterPlugins") or ""):
        return "the controller still has lua in CliFilterPlugins, so run `scontrol reconfigure`"
    if conf.unread:
        return f"{conf.unread[0]} cannot be read, so make sure that CliFilterPlugins has no lua"
    return None


def _site_filter(conf: SlurmConf) -> tuple[Path, bytes]:
    """Return the site's own filter: the live one if slurmkit did not write it, or the one that an install set aside."""
    live = conf.filter_path
    if (source := read_if_there(live)) is not None and read_stamp(source) is None:
        return live, source
    aside = live.with_name(SITE_NAME)
    if not aside.exists() and (installed := read_installed(conf)) and installed.site_filter:
        raise PolicyError(
            f"{aside} is missing, so the site's own rules would stop; bring it back with "
            f"`slurmkit policy show {SITE_NAME}`, or make it an empty file to drop them. Nothing was changed"
        )
    return aside, read_if_there(aside) or b""


def make_filter(settings: Settings, release: Release, conf: SlurmConf | None) -> ValidatedFilter:
    path, site_filter = _site_filter(conf) if conf else (Path(SITE_NAME), b"")
    doubt = site_filter and validate.check_site_filter(
        site_filter, path, cluster_fit.lua_versions_of_slurm(release, conf)
    )
    lua = render(settings, release, site_filter).encode()
    validate.run_sample_commands(lua, release, settings.rollout)
    return ValidatedFilter(lua, site_filter, [doubt] if doubt else [])


def changed_file(settings: Settings, conf: SlurmConf) -> Finding | None:
    """Tell whether the file that installed settings came from now says something else."""
    if not (path := file_of(settings.origin, conf)):
        return None
    again = f"run slurmkit policy install --config {path}"
    try:
        if load_settings(path, conf) == settings:
            return None
    except SlurmkitError as error:
        return Finding("bad_settings", str(error), f"correct the settings, then {again}")
    return Finding("out_of_date", f"{path} differs from the settings that the filter has", again)


def _diff(installed: Installed | None, settings: Settings, site_filter: bytes) -> list[str]:
    old = (installed and installed.settings) or Settings()
    lines = files.diff("settings", old.text, settings.text)
    for name in sorted({*old.files, *settings.files}):
        lines += files.diff(name, old.files.get(name, ""), settings.files.get(name, ""))
    if installed:
        lines += files.diff(SITE_NAME, to_text(installed.site_filter or b""), to_text(loadable(site_filter)))
    return lines


def _new_harmful_findings(
    found: list[Finding], old: Settings | None, release: Release, conf: SlurmConf
) -> list[Finding]:
    """Return the harmful findings that the installed settings do not have.

    A fault that is live already must not keep an admin from upgrading, or from mending another.
    """
    harms = [finding for finding in found if finding.kind in cluster_fit.HARMFUL]
    if harms and old:
        known = cluster_fit.compare_with_cluster(old, release, conf)
        return [finding for finding in harms if finding not in known]
    return harms


def _put_in_place(lua: bytes, live: Path) -> list[str]:
    old, aside, done = read_if_there(live), live.with_name(SITE_NAME), []
    if old not in (None, lua):
        done.append(f"kept the previous filter as {files.back_up(live)}")
    if old is not None and read_stamp(old) is None:
        if os.path.lexists(aside):
            files.back_up(aside)
            aside.unlink()
        shutil.copy2(live, aside, follow_symlinks=False)
    files.replace(live, lua)
    return done


def install(settings: Settings, release: Release, conf: SlurmConf, *, dry_run: bool, force: bool) -> InstallReport:
    """Validate the filter, and put it in place. With `force`, what does not fit the cluster is only a warning."""
    live, installed, validated = conf.filter_path, read_installed(conf), make_filter(settings, release, conf)
    found = cluster_fit.missing_plugins(release, conf) + cluster_fit.compare_with_cluster(settings, release, conf)
    harms = [] if force else _new_harmful_findings(found, installed.settings if installed else None, release, conf)
    warnings = [*validated.warnings, *(finding for finding in found if finding not in harms)]
    warnings += validate.doubtful_tests(settings, release)
    warnings += [*cluster_fit.unknown_people(settings), *filter(None, [changed_file(settings, conf)])]
    report = InstallReport(
        dry_run=dry_run,
        diff=_diff(installed, settings, validated.site_filter),
        warnings=warnings,
        findings=validate.failing_tests(settings, release) + harms,
    )
    if report.findings:
        report.messages.append(
            f"{live} is unchanged" + ("; --force overrules the cluster's objections" if harms else "")
        )
        return report
    if settings.tests:
        report.messages.append(f"all tests pass ({len(settings.tests)})")
    report.changed = not files.is_up_to_date(live, validated.lua)
    if not report.changed:
        report.messages.append(f"{live} is up to date for Slurm {release}; nothing changed")
    elif dry_run:
        was = f", in place of the one for {installed.release}" if installed and installed.release != release else ""
        report.messages.append(f"would install {live} for Slurm {release}{was}; nothing changed")
    else:
        report.messages += [*_put_in_place(validated.lua, live), f"installed {live} for Slurm {release}"]
    if report.changed and validated.site_filter.strip():
        aside = live.with_name(SITE_NAME)
        report.messages.append(f"it runs the site's own filter first; to change that, edit {aside} and install again")
    if line := line_to_add(conf):
        report.messages += ["Copy the filter to every machine that runs srun, then put this line in slurm.conf:", line]
    return report


def uninstall(conf: SlurmConf) -> list[str]:
    live, installed = conf.filter_path, read_installed(conf)
    old, aside = read_if_there(live), live.with_name(SITE_NAME)
    if old is None or read_stamp(old) is None:
        return [f"slurmkit's filter is not installed at {live}; nothing changed"]
    files.require_writable(live.parent)
    done = [f"kept slurmkit's filter as {files.back_up(live)}"] if installed else []
    # As the live filter, a file that does not load or that lacks a hook would fail every submission.
    source = read_if_there(aside) or b""
    running = loadable(source) if installed and installed.damage else (installed and installed.site_filter) or b""
    is_whole = all(hook.encode() in running for hook in _HOOKS)
    if is_whole and loadable(source) == running:
        os.replace(aside, live)
        return [*done, f"put the site's own filter back at {live}"]
    if running.strip():
        files.replace(live, running if is_whole else _EMPTY_HOOKS.encode() + running)
        edited = f"; {aside} has changes that were never installed" if source and loadable(source) != running else ""
        return [*done, f"put the site's own filter back at {live}, from the copy that was running{edited}"]
    if not (first := _why_a_filter_must_stay(conf)):
        live.unlink()
        return [*done, f"removed {live}"]
    files.replace(live, _DOES_NOTHING.encode())
    return [*done, f"{live} now does nothing; {first} before you delete it"]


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
    """Find why the installed filter is stale or broken.

    The files that it came from count only where they are, since a configless node has just the filter.
    """
    if installed.release != release:
        message = f"the filter was rendered for Slurm {installed.release}, but this is {release}"
        return Finding("wrong_version", message, f"{_AGAIN} again, which keeps its settings")
    try:
        validate.run_sample_commands(installed.lua, release, (installed.settings or Settings()).rollout)
    except PolicyError as error:
        return Finding("does_not_load", str(error), _AGAIN)
    if not installed.settings:
        return Finding("bad_settings", f"the filter's settings cannot be read: {installed.damage}", _AGAIN)
    if changed := changed_file(installed.settings, conf):
        return changed
    aside = conf.filter_path.with_name(SITE_NAME)
    source = files.read_if_there(aside) if os.access(aside, os.R_OK) else None
    if source is not None and loadable(source).strip() != (installed.site_filter or b"").strip():
        return Finding("out_of_date", f"{aside} differs from the copy that the filter runs", _AGAIN)
    if render(installed.settings, release, installed.site_filter).encode() != installed.lua:
        message = "the filter was written by another version of slurmkit, or it or a group's id has changed since"
        return Finding("out_of_date", message, f"{_AGAIN}, which keeps its settings")
    return None


def check(release: Release, conf: SlurmConf) -> list[Finding]:
    live, missing = conf.filter_path, cluster_fit.missing_plugins(release, conf)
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
