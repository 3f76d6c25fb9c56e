"""Checking the installed policy, on the machine that this runs on."""

from __future__ import annotations

import os

from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError, cluster_fit, files
from slurmkit.site.cluster_facts import with_cluster_facts
from slurmkit.site.config.settings import Settings
from slurmkit.site.config.vocabulary import FROM_THE_CLUSTER
from slurmkit.site.filters import validate
from slurmkit.site.filters.kinds import CLI_FILTER, JOB_SUBMIT, LuaFile
from slurmkit.site.filters.read_back import Installed, carried_copy, read_installed, read_ours, read_stamp
from slurmkit.site.filters.render import digest_of_settings, loadable, render, render_job_submit
from slurmkit.site.policy.install import changed_file
from slurmkit.site.policy.loaded import loaded_digest, why_not_in_force
from slurmkit.site.policy.ways_round import ways_round
from slurmkit.slurm.conf import SlurmConf

_AGAIN = "run slurmkit policy install"


def _not_enabled(kind: LuaFile, conf: SlurmConf) -> Finding | None:
    if not (line := kind.line_to_add(conf)):
        return None
    what = "the filter" if kind is CLI_FILTER else kind.noun
    message, fix = f"slurm.conf does not enable {what}", f"add {line} to slurm.conf"
    if conf.unread:
        message += f", unless it does so in {conf.unread[0]}, which cannot be read"
        fix = f"make that file readable, or {fix}"
    return Finding("not_enabled", message, fix)


def _sites_own_was_edited(kind: LuaFile, running: bytes | None, conf: SlurmConf) -> Finding | None:
    aside = kind.path(conf).with_name(kind.site_name)
    source = files.read_if_there(aside) if os.access(aside, os.R_OK) else None
    if source is not None and loadable(source).strip() != (running or b"").strip():
        return Finding("out_of_date", f"{aside} differs from the copy that the {kind.noun} runs", _AGAIN)
    return None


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
    if edited := _sites_own_was_edited(CLI_FILTER, installed.site_filter, conf):
        return edited
    if render(installed.settings, release, installed.site_filter).encode() != installed.lua:
        message = "the filter was written by another version of slurmkit, or it or a group's id has changed since"
        return Finding("out_of_date", message, f"{_AGAIN}, which keeps its settings")
    return None


def _cluster_has_changed(settings: Settings, conf: SlurmConf) -> Finding | None:
    is_used = settings.facts() & {*FROM_THE_CLUSTER, "qos"}
    may_be_hidden = os.geteuid() != 0 and conf.value("PrivateData").lower() not in ("", "none")
    if not is_used or may_be_hidden or with_cluster_facts(settings, conf).cluster == settings.cluster:
        return None
    if not settings.cluster:
        message = "the policy was installed with no controller, so it lacks the partitions' defaults and sizes"
        return Finding("out_of_date", message, f"{_AGAIN}, which keeps its settings", level="note")
    message = "the partitions' defaults or sizes have changed since the policy was installed"
    return Finding("out_of_date", message, f"{_AGAIN}, which keeps its settings")


def _is_controllers_machine(conf: SlurmConf) -> bool:
    return os.path.exists(conf.on_disk(conf.value("SlurmctldPidFile") or "/var/run/slurmctld.pid"))


def _job_submit_not_current(lua: bytes, installed: Installed, settings: Settings, conf: SlurmConf) -> Finding | None:
    assert installed.release
    try:
        running = carried_copy(lua)
        validate.run_sample_commands(installed.lua, installed.release, settings.rollout, lua)
    except PolicyError as error:
        return Finding(
            "does_not_load", f"{JOB_SUBMIT.path(conf)} would stop slurmctld at its next start: {error}", _AGAIN
        )
    if render_job_submit(settings, installed.release, running).encode() != lua:
        message = "job_submit.lua differs from what the filter's settings and the groups' members now come to"
        return Finding("out_of_date", message, f"{_AGAIN}, which keeps its settings")
    return _sites_own_was_edited(JOB_SUBMIT, running, conf)


def _not_enforced(installed: Installed, settings: Settings, release: Release, conf: SlurmConf) -> Finding | None:
    """Find why the controller does not run the filter's rules. Only its own machine needs to have the file."""
    live = JOB_SUBMIT.path(conf)
    is_readable = os.access(live, os.R_OK)
    if is_readable and (lua := read_ours(live)):
        stale = _job_submit_not_current(lua, installed, settings, conf)
        return stale or _not_enabled(JOB_SUBMIT, conf) or why_not_in_force((read_stamp(lua) or {})["digest"], conf)
    if (is_readable or not live.exists()) and (_is_controllers_machine(conf) or loaded_digest(conf) is None):
        return Finding(
            "not_installed", f"the settings have enforce = true, but slurmkit's rules are not in {live}", _AGAIN
        )
    return _not_enabled(JOB_SUBMIT, conf) or why_not_in_force(digest_of_settings(settings, release), conf)


def _still_enforced(conf: SlurmConf) -> Finding | None:
    if os.access(live := JOB_SUBMIT.path(conf), os.R_OK) and read_ours(live):
        return Finding("out_of_date", f"{live} has slurmkit's rules, but the filter's settings lack enforce", _AGAIN)
    return None


def check(release: Release, conf: SlurmConf) -> list[Finding]:
    live, missing = conf.filter_path, cluster_fit.missing_plugins(release, conf)
    if not (installed := read_installed(conf)):
        return [*missing, Finding("not_installed", f"slurmkit's filter is not at {live}", _AGAIN)]
    problems: list[Finding | None] = [*missing] or [_not_enabled(CLI_FILTER, conf)]
    if not files.users_can_read(live):
        problems.append(Finding("unreadable", f"users cannot read {live}, so they cannot submit", f"chmod a+r {live}"))
    problems.append(_not_current(installed, release, conf))
    if (settings := installed.settings) and installed.release == release:
        problems.append(
            _not_enforced(installed, settings, release, conf) if settings.enforce else _still_enforced(conf)
        )
        problems.append(_cluster_has_changed(settings, conf))
        problems += validate.failing_tests(settings, release)
        problems += cluster_fit.compare_with_cluster(settings, release, conf)
        problems += ways_round(settings, release)
    return list(filter(None, problems))
