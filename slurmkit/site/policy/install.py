"""Installing and removing the policy, without ever failing a submission or the controller."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from slurmkit.errors import SlurmkitError
from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.site import cluster_fit, files
from slurmkit.site.config.settings import Settings, file_of, load_settings
from slurmkit.site.files import InstallReport
from slurmkit.site.filters import validate
from slurmkit.site.filters.kinds import CLI_FILTER, JOB_SUBMIT, LuaFile
from slurmkit.site.filters.read_back import Installed, read_installed, read_ours, read_stamp
from slurmkit.site.filters.render import loadable, render, render_job_submit
from slurmkit.site.policy import placing
from slurmkit.site.policy.loaded import why_not_in_force
from slurmkit.site.policy.lowered_defaults import lowered_defaults
from slurmkit.site.policy.ways_round import ways_round
from slurmkit.site.sandbox import to_text
from slurmkit.slurm.conf import SlurmConf

_TO_ENABLE = {
    JOB_SUBMIT: "Copy job_submit.lua to each controller, put this line in slurm.conf, and restart slurmctld:",
    CLI_FILTER: "Copy the filter to every machine that runs srun, then put this line in slurm.conf:",
}
_NOT_ENFORCED = "without enforce = true, a user gets past any rule with `scontrol update` or a SLURM_CONF of their own"


class ValidatedPolicy(NamedTuple):
    """The policy's files, which have been run in every Lua. They are in the order in which they must go live."""

    lua: dict[LuaFile, bytes]
    sites_own: dict[LuaFile, bytes]
    warnings: list[Finding]


def make_policy(settings: Settings, release: Release, conf: SlurmConf | None) -> ValidatedPolicy:
    own, doubts = {}, []
    for kind in (JOB_SUBMIT, CLI_FILTER) if settings.enforce else (CLI_FILTER,):
        path, own[kind] = placing.sites_own(kind, conf) if conf else (Path(kind.site_name), b"")
        if own[kind]:
            versions = cluster_fit.lua_versions_of_slurm(release, conf)
            doubts.append(validate.check_sites_own(own[kind], path, kind, versions))
    settings = replace(settings, has_sites_job_submit=bool(loadable(own.get(JOB_SUBMIT, b"")).strip()))
    renderers = {JOB_SUBMIT: render_job_submit, CLI_FILTER: render}
    lua = {kind: renderers[kind](settings, release, source).encode() for kind, source in own.items()}
    validate.run_sample_commands(lua[CLI_FILTER], release, settings.rollout, lua.get(JOB_SUBMIT))
    return ValidatedPolicy(lua, own, list(filter(None, doubts)))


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
        lines += files.diff(CLI_FILTER.site_name, to_text(installed.site_filter or b""), to_text(loadable(site_filter)))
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


def _install_file(
    kind: LuaFile, policy: ValidatedPolicy, release: Release, conf: SlurmConf, report: InstallReport
) -> None:
    live, lua = kind.path(conf), policy.lua[kind]
    if placing.is_up_to_date(kind, conf, lua):
        report.messages.append(f"{live} is up to date for Slurm {release}; nothing changed")
        return
    report.changed = True
    if report.dry_run:
        old = (read_stamp(read_ours(live) or b"") or {}).get("slurm", release)
        was = f", in place of the one for {old}" if old != release else ""
        report.messages.append(f"would install {live} for Slurm {release}{was}; nothing changed")
    else:
        report.messages += [*placing.put_in_place(kind, conf, lua), f"installed {live} for Slurm {release}"]
    if policy.sites_own[kind].strip():
        how = f"edit {live.with_name(kind.site_name)} and install again"
        report.messages.append(f"it runs the site's own {kind.noun} first; to change that, {how}")


def _stop_enforcing(conf: SlurmConf, report: InstallReport) -> None:
    if read_ours(live := JOB_SUBMIT.path(conf)):
        report.changed = True
        planned = [f"would take the rules out of {live}; nothing changed"]
        report.messages += planned if report.dry_run else placing.take_away(JOB_SUBMIT, conf)


def _have_it_loaded(lua: bytes, conf: SlurmConf, report: InstallReport) -> None:
    """A file that was put back with its old time stamp is up to date, and yet the controller does not load it."""
    digest = (read_stamp(lua) or {})["digest"]
    if (trouble := why_not_in_force(digest, conf)) and trouble.kind == "not_loaded":
        placing.make_newest(JOB_SUBMIT.path(conf), by_seconds=5)  # the one that it loaded may be gone
        if not (trouble := why_not_in_force(digest, conf)):
            report.changed = True
            report.messages.append("the controller had another job_submit.lua, and has now loaded this one")
    report.warnings += filter(None, [trouble])


def install(settings: Settings, release: Release, conf: SlurmConf, *, dry_run: bool, force: bool) -> InstallReport:
    """Validate the policy, and put it in place. With `force`, what does not fit the cluster is only a warning."""
    installed, policy = read_installed(conf), make_policy(settings, release, conf)
    found = cluster_fit.missing_plugins(release, conf, enforce=settings.enforce)
    found += cluster_fit.compare_with_cluster(settings, release, conf)
    harms = [] if force else _new_harmful_findings(found, installed.settings if installed else None, release, conf)
    warnings = [*policy.warnings, *(finding for finding in found if finding not in harms)]
    warnings += [*validate.doubtful_tests(settings, release), *cluster_fit.needs_enforce(settings)]
    warnings += [*cluster_fit.unknown_people(settings), *filter(None, [changed_file(settings, conf)])]
    report = InstallReport(
        dry_run=dry_run,
        diff=_diff(installed, settings, policy.sites_own[CLI_FILTER]),
        warnings=warnings + lowered_defaults(settings, release) + ways_round(settings, release),
        findings=validate.failing_tests(settings, release) + harms,
    )
    if report.findings:
        overrule = "; --force overrules the cluster's objections" if harms else ""
        report.messages.append(f"{conf.filter_path} is unchanged{overrule}")
        return report
    if settings.tests:
        report.messages.append(f"all tests pass ({len(settings.tests)})")
    for kind in () if dry_run or not settings.enforce else policy.lua:  # so that it is both files or neither
        files.require_writable(kind.path(conf).parent)
    for kind in policy.lua:
        _install_file(kind, policy, release, conf, report)
    if not settings.enforce:
        _stop_enforcing(conf, report)
        report.messages += [_NOT_ENFORCED] if any(rule.is_a_limit for rule in settings.rules) else []
    elif not dry_run:
        _have_it_loaded(policy.lua[JOB_SUBMIT], conf, report)
    for kind in policy.lua:
        if line := kind.line_to_add(conf):
            report.messages += [_TO_ENABLE[kind], line]
    return report


def uninstall(conf: SlurmConf) -> list[str]:
    done = placing.take_away(CLI_FILTER, conf)
    done += placing.take_away(JOB_SUBMIT, conf) if read_ours(JOB_SUBMIT.path(conf)) else []
    return done or [f"slurmkit's filter is not installed at {conf.filter_path}; nothing changed"]
