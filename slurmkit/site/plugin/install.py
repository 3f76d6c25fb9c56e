"""Installing, checking and removing the SPANK plugin."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path

from slurmkit.errors import SlurmkitError
from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError, cluster_fit, files
from slurmkit.site.config.settings import NAME as SETTINGS_NAME
from slurmkit.site.config.settings import Settings, file_of, follows_usual_file, load_settings
from slurmkit.site.files import InstallReport
from slurmkit.site.filters import read_back
from slurmkit.site.plugin import plugstack
from slurmkit.site.plugin.build import NAME, STAMP, build, digest
from slurmkit.slurm.conf import SlurmConf

_AGAIN = "run slurmkit spank install, and copy the plugin to every node"


def _for_plugin(settings: Settings) -> Settings:
    return Settings(spank=settings.spank, rollout=settings.rollout)


def choose_settings(config: Path | None, conf: SlurmConf) -> Settings:
    """Load `config`. Without it, the plugin keeps its settings, and one that has none takes the policy's."""
    line = plugstack.registered(conf)
    if config:
        return load_settings(config, conf)
    if not line or not line.arguments:
        return read_back.choose_settings(None, conf)
    carried, policy = line.settings(), read_back.read_installed(conf)
    # A line from slurmkit 0.1.0 does not say where it came from. Most likely that is where the policy did, and it is
    # not a file that has no [spank].
    if not follows_usual_file(carried.origin or (policy.origin if policy else None), conf):
        return carried
    usual = load_settings(conf.directory / SETTINGS_NAME, conf)
    return usual if carried.origin or usual.spank != Settings().spank else carried


def _changed_file(settings: Settings, conf: SlurmConf) -> Finding | None:
    if not (path := file_of(settings.origin, conf)):
        return None
    again = f"run slurmkit spank install --config {path}"
    try:
        now = _for_plugin(load_settings(path, conf))
    except SlurmkitError as error:
        return Finding("bad_settings", str(error), f"correct the settings, then {again}")
    if now == _for_plugin(settings) or (now == Settings() and not settings.origin):
        return None
    return Finding("out_of_date", f"{path} differs from the settings that the plugin has", again)


def _file_named(name: str, release: Release | None, conf: SlurmConf) -> Path | None:
    """Return the file that Slurm loads for this name in plugstack.conf."""
    if name.startswith("/"):
        return conf.on_disk(name)
    candidates = [directory / name for directory in (conf.plugin_directories(release) if release else ())]
    return next((path for path in candidates if path.exists()), candidates[0] if candidates else None)


def _place(release: Release, conf: SlurmConf, plugin_dir: Path | None, side_by_side: bool) -> tuple[Path, str]:
    """Return where the file goes, and what plugstack.conf calls it."""
    line = plugstack.registered(conf)
    if side_by_side or (line and line.plugin == NAME and not plugin_dir):
        path = plugin_dir / NAME if plugin_dir else _file_named(NAME, release, conf)
        if not path:
            raise PolicyError(f"cannot find the PluginDir of Slurm {release}; give it with --plugin-dir")
        return path.absolute(), NAME
    path = (plugin_dir or (conf.on_disk(line.plugin).parent if line else conf.directory)).absolute() / NAME
    if re.search(r"[\s#]", name := str(conf.once_deployed(path))):
        raise PolicyError(f"plugstack.conf cannot hold the path {name}; give a --plugin-dir with no space or #")
    return path, name


def install(
    settings: Settings, release: Release, conf: SlurmConf, plugin_dir: Path | None, *, side_by_side: bool, dry_run: bool
) -> InstallReport:
    before, (path, name) = plugstack.registered(conf), _place(release, conf, plugin_dir, side_by_side)
    line = plugstack.line_for(name, settings, before)
    plugin, stack = build(release), plugstack.with_line(conf, line)
    is_new = not files.is_up_to_date(path, plugin)
    report = InstallReport(
        changed=is_new or stack is not None,
        dry_run=dry_run,
        diff=files.diff("plugstack.conf", before.text if before else "", line),
        warnings=[*cluster_fit.unknown_people(_for_plugin(settings)), *filter(None, [_changed_file(settings, conf)])],
    )
    if not report.changed:
        report.messages.append(f"{path} is up to date for Slurm {release}; nothing changed")
    if stack is not None and not dry_run:
        files.require_writable(plugstack.path_of(conf).resolve().parent)  # before either file changes
    if is_new and not dry_run:
        if conf.is_staged:
            os.makedirs(path.parent, exist_ok=True)
        files.replace(path, plugin)
    if is_new:
        report.messages.append(f"{'would build' if dry_run else 'built'} {path} for Slurm {release}")
    if stack is not None:
        report.messages += [] if dry_run else plugstack.rewrite(conf, stack)
        if before and (old := _file_named(before.plugin, release, conf)) and old != path and old.exists():
            report.messages.append(f"delete {old} once every node has the new plugstack.conf")
        report.messages.append(
            f"{'would register' if dry_run else 'registered'} the plugin in {plugstack.path_of(conf)}"
        )
    report.warnings += filter(None, [] if dry_run else [_unreadable(path, conf)])
    return report


def uninstall(conf: SlurmConf) -> list[str]:
    if not (line := plugstack.registered(conf)):
        return [f"the plugin is not in {plugstack.path_of(conf)}; nothing changed"]
    done = plugstack.rewrite(conf, plugstack.with_line(conf, None) or b"")
    done.append(f"took the plugin out of {plugstack.path_of(conf)}")
    if (path := _file_named(line.plugin, conf.installed_release, conf)) and path.exists():
        files.require_writable(path.parent)
        path.unlink()
        done.append(f"removed {path}")
    return done


def _unreadable(path: Path, conf: SlurmConf) -> Finding | None:
    """Find what keeps users from reading the plugin.

    srun loads the plugin as the user. A directory above slurm.conf must be open already, or Slurm would not work.
    """
    message = f"users cannot read {path}, so each srun and sbatch of theirs fails to load it"
    for directory in path.parents:
        is_closed = os.path.exists(directory) and not directory.stat().st_mode & stat.S_IXOTH
        if is_closed and not conf.directory.absolute().is_relative_to(directory):
            return Finding("unreadable", message, f"chmod a+x {directory}")
    if os.path.exists(path) and not files.users_can_read(path):
        return Finding("unreadable", message, f"chmod a+r {path}")
    return None


def _not_current(path: Path, release: Release) -> Finding | None:
    if not (stamp := STAMP.search(files.read_if_there(path) or b"")):
        return Finding("missing", f"{path} is missing or damaged on this machine", _AGAIN)
    if (built_for := stamp[1].decode()) != release:
        return Finding("wrong_version", f"{path} was built for Slurm {built_for}, not {release}", _AGAIN)
    if stamp[2].decode() != digest(release):
        return Finding("out_of_date", f"{path} was built by another version of slurmkit", _AGAIN)
    return None


def check(release: Release, conf: SlurmConf) -> list[Finding]:
    if not (line := plugstack.registered(conf)):
        return [Finding("not_installed", f"the plugin is not in {plugstack.path_of(conf)}", _AGAIN)]
    problems: list[Finding | None] = []
    if line.is_required:
        problems.append(Finding("required", "as `required`, a stale plugin would stop every job", "make it optional"))
    if path := _file_named(line.plugin, release, conf):
        problems.append(_unreadable(path, conf) or _not_current(path, release))
    else:
        problems.append(Finding("missing", f"found no PluginDir of Slurm {release} on this machine", _AGAIN))
    problems.append(_changed_file(line.settings(), conf))
    return list(filter(None, problems))
