"""Putting the rendered filter in place, checking it and taking it away, without ever failing a submission."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from slurmkit.errors import SlurmkitError
from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.site import PolicyError, files
from slurmkit.site.render import STAMP, Chained, read_stamp, render
from slurmkit.site.settings import Settings, load_settings
from slurmkit.site.simulate import LUA_VERSIONS, simulate
from slurmkit.slurm.conf import SlurmConf
from slurmkit.textfile import read_bytes

SITE_NAME = "cli_filter.site.lua"
_TRIALS: tuple[tuple[list[str], dict[str, str]], ...] = (
    (["sbatch", "-c2", "job.sh"], {}),
    (["salloc", "--gres=none", "--gpus=1"], {"SLURM_JOB_ID": "1"}),
    (["srun", "python", "-m", "tensorboard"], {"SLURM_JOB_ID": "1", "SLURM_JOB_CPUS_PER_NODE": "4"}),
    (["srun", "-n1", "hostname"], {"SLURM_JOB_ID": "1", "SLURM_JOB_CPUS_PER_NODE": "4", "SLURM_CPUS_PER_TASK": "2"}),
)
_DOES_NOTHING = f"""{STAMP}{{"format": 1, "uninstalled": true}}
-- Slurm fails every submission if this file is missing while slurm.conf has CliFilterPlugins=lua.
function slurm_cli_setup_defaults() return 0 end
function slurm_cli_pre_submit() return 0 end
function slurm_cli_post_submit() return 0 end
"""


def filter_path(conf: SlurmConf) -> Path:
    moved = re.search(r"cli_filter_lua_path=([^,]+)", conf.value("CliFilterParameters"), re.I)
    return Path(moved[1]) if moved else conf.directory / "cli_filter.lua"


def _enables_lua(plugins: str) -> bool:
    return any(name.strip() in ("lua", "cli_filter/lua") for name in plugins.split(","))


def line_to_add(conf: SlurmConf) -> str | None:
    """The line that slurm.conf lacks, with the plugins that it has already."""
    plugins = conf.value("CliFilterPlugins")
    if _enables_lua(plugins):
        return None
    return f"CliFilterPlugins={plugins},lua" if plugins else "CliFilterPlugins=lua"


def _why_a_filter_must_stay(conf: SlurmConf) -> str | None:
    """What to do before the file can go. Slurm fails every submission if it is missing while Lua is enabled."""
    if not line_to_add(conf):
        return "take lua out of CliFilterPlugins in slurm.conf"
    if _enables_lua(conf.running_value("CliFilterPlugins") or ""):
        return "the controller still has lua in CliFilterPlugins, so run `scontrol reconfigure`"
    if conf.unread:
        return f"{conf.unread[0]} cannot be read, so make sure that CliFilterPlugins has no lua"
    return None


def _read_if_there(path: Path) -> bytes | None:
    return read_bytes(path) if path.exists() else None


def site_filter(conf: SlurmConf) -> Chained | None:
    """The site's own filter: the live one if slurmkit did not write it, or the one that an install set aside."""
    live = filter_path(conf)
    aside, source = live.absolute().with_name(SITE_NAME), _read_if_there(live)
    if source is None or read_stamp(source) is not None:
        source = _read_if_there(aside)
    return None if source is None else Chained(aside, source)


def try_out(lua: bytes, release: Release) -> list[str]:
    """Run the filter in every Lua that Slurm may use. Returns remarks; raises if slurmkit's own part fails."""
    not_loaded = []
    for lua_version in LUA_VERSIONS:
        outcomes = [simulate(lua, words, environ, release, lua_version=lua_version) for words, environ in _TRIALS]
        failures = {failure.part: failure.message for outcome in outcomes for failure in outcome.failures}
        if ours := failures.get("rule") or failures.get("policy"):
            raise PolicyError(f"the filter fails in Lua {'.'.join(lua_version)}: {ours}")
        not_loaded.append(failures.get("site_filter_load"))
    # A site's filter needs to suit only the one Lua that its Slurm has.
    return [f"in a trial without Slurm, {not_loaded[0]}"] if all(not_loaded) else []


def install(settings: Settings, release: Release, conf: SlurmConf) -> list[str]:
    """Returns what was done, line by line."""
    live, chained = filter_path(conf), site_filter(conf)
    lua = render(settings, release, chained).encode()
    done = try_out(lua, release)
    old = _read_if_there(live)
    if old == lua and live.stat().st_mode & 0o004:
        return [*done, f"{live} is up to date for Slurm {release}"]
    if not os.access(live.parent, os.W_OK):
        raise PolicyError(f"cannot write in {live.parent}; run this as root, or give another --conf-dir")
    if old is not None:
        stamp = read_stamp(old)
        done.append(f"kept the previous filter as {files.back_up(live)}")
        if stamp is None and chained:
            if os.path.lexists(chained.path):
                files.back_up(chained.path)
                chained.path.unlink()
            shutil.copy2(live, chained.path, follow_symlinks=False)
        elif stamp and stamp.get("config") and not settings.path:
            done.append(f"the settings in {stamp['config']} no longer apply; give --config to keep them")
    files.replace(live, lua)
    done.append(f"installed {live} for Slurm {release}")
    if chained:
        done.append(f"it runs the site's own filter first; to change that, edit {chained.path} and install again")
    return done


def uninstall(conf: SlurmConf) -> list[str]:
    live = filter_path(conf)
    old, aside = _read_if_there(live), live.with_name(SITE_NAME)
    if old is None or read_stamp(old) is None:
        return [f"slurmkit's filter is not installed at {live}; nothing changed"]
    done = [] if old == _DOES_NOTHING.encode() else [f"kept slurmkit's filter as {files.back_up(live)}"]
    if aside.exists():
        os.replace(aside, live)
        return [*done, f"put the site's own filter back at {live}"]
    if not (first := _why_a_filter_must_stay(conf)):
        live.unlink()
        return [*done, f"removed {live}"]
    files.replace(live, _DOES_NOTHING.encode())
    return [*done, f"{live} now does nothing; {first} before you delete it"]


def _out_of_date(lua: bytes, release: Release, config: str | None, conf: SlurmConf) -> Finding | None:
    again = f"run slurmkit policy install --config {config}" if config else "run slurmkit policy install"
    try:
        try_out(lua, release)
    except PolicyError as error:
        return Finding("does_not_load", str(error), again)
    try:
        settings = load_settings(Path(config) if config else None, conf.directory)
    except SlurmkitError as error:
        return Finding("bad_settings", str(error), f"correct the settings, then {again}")
    if render(settings, release, site_filter(conf)).encode() != lua:
        return Finding("out_of_date", "the filter, its settings, the site's own filter or slurmkit has changed", again)
    return None


def check(release: Release, conf: SlurmConf) -> list[Finding]:
    live = filter_path(conf)
    lua = _read_if_there(live)
    stamp = read_stamp(lua) if lua else None
    if not lua or stamp is None or stamp.get("uninstalled"):
        return [Finding("not_installed", f"slurmkit's filter is not at {live}", "run slurmkit policy install")]
    problems = []
    if line := line_to_add(conf):
        message, fix = "slurm.conf does not enable the filter", f"add {line} to slurm.conf"
        if conf.unread:
            message += f", unless it does so in {conf.unread[0]}, which cannot be read"
            fix = f"make that file readable, or {fix}"
        problems.append(Finding("not_enabled", message, fix))
    if not live.stat().st_mode & 0o004:
        problems.append(Finding("unreadable", f"users cannot read {live}, so they cannot submit", f"chmod a+r {live}"))
    if stamp.get("slurm") != release:
        message = f"the filter was rendered for Slurm {stamp.get('slurm')}, but this is {release}"
        problems.append(Finding("wrong_version", message, "run slurmkit policy install again"))
    elif problem := _out_of_date(lua, release, stamp.get("config"), conf):
        problems.append(problem)
    return problems
