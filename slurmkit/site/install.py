"""Putting the rendered filter in place, checking it and taking it away, without ever failing a submission."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from slurmkit.errors import SlurmkitError
from slurmkit.site import PolicyError, Problem, Version, files
from slurmkit.site.render import STAMP, Chained, read_stamp, render
from slurmkit.site.settings import Settings, load_settings
from slurmkit.site.simulate import LUA_VERSIONS, simulate
from slurmkit.slurm import conf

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


def filter_path(conf_dir: Path) -> Path:
    moved = re.search(r"cli_filter_lua_path=([^,]+)", conf.slurm_setting(conf_dir, "CliFilterParameters"), re.I)
    return Path(moved[1]) if moved else conf_dir / "cli_filter.lua"


def line_to_add(conf_dir: Path) -> str | None:
    """The line that slurm.conf lacks, with the plugins that it has already."""
    plugins = [name for name in conf.slurm_setting(conf_dir, "CliFilterPlugins").split(",") if name]
    return None if {"lua", "cli_filter/lua"} & set(plugins) else f"CliFilterPlugins={','.join([*plugins, 'lua'])}"


def _read_if_there(path: Path) -> bytes | None:
    return conf.read_bytes(path) if path.exists() else None


def site_filter(conf_dir: Path) -> Chained | None:
    """The site's own filter: the live one if slurmkit did not write it, or the one that an install set aside."""
    live = filter_path(conf_dir)
    aside, source = live.absolute().with_name(SITE_NAME), _read_if_there(live)
    if source is None or read_stamp(source) is not None:
        source = _read_if_there(aside)
    return None if source is None else Chained(aside, source)


def try_out(lua: bytes, version: Version) -> list[str]:
    """Run the filter in every Lua that Slurm may use. Returns remarks; raises if slurmkit's own part fails."""
    loads_nowhere = []
    for lua_version in LUA_VERSIONS:
        outcomes = [simulate(lua, words, environ, version, lua_version=lua_version) for words, environ in _TRIALS]
        messages = [message for outcome in outcomes for message in outcome.messages]
        for message in messages:
            if re.match(r"slurmkit: (rule \w+|the policy) failed", message):
                raise PolicyError(f"the filter fails in Lua {'.'.join(lua_version)}: {message}")
        loads_nowhere.append(next((m for m in messages if "own filter did not load" in m), None))
    return [f"in a trial without Slurm, {str(loads_nowhere[0]).removeprefix('slurmkit: ')}"] * all(loads_nowhere)


def install(settings: Settings, version: Version, conf_dir: Path) -> list[str]:
    """Returns what was done, line by line."""
    live, chained = filter_path(conf_dir), site_filter(conf_dir)
    lua = render(settings, version, chained).encode()
    done = try_out(lua, version)
    old = _read_if_there(live)
    if old == lua and live.stat().st_mode & 0o004:
        return [*done, f"{live} is up to date for Slurm {version}"]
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
    done.append(f"installed {live} for Slurm {version}")
    if chained:
        done.append(f"it runs the site's own filter first; to change that, edit {chained.path} and install again")
    return done


def uninstall(conf_dir: Path) -> list[str]:
    live = filter_path(conf_dir)
    old, aside = _read_if_there(live), live.with_name(SITE_NAME)
    if old is None or read_stamp(old) is None:
        return [f"slurmkit's filter is not installed at {live}; nothing changed"]
    done = [] if old == _DOES_NOTHING.encode() else [f"kept slurmkit's filter as {files.back_up(live)}"]
    if aside.exists():
        os.replace(aside, live)
        return [*done, f"put the site's own filter back at {live}"]
    if line_to_add(conf_dir):
        live.unlink()
        return [*done, f"removed {live}"]
    files.replace(live, _DOES_NOTHING.encode())
    return [*done, f"{live} now does nothing; take lua out of CliFilterPlugins in slurm.conf before you delete it"]


def _out_of_date(lua: bytes, version: Version, config: str | None, conf_dir: Path) -> Problem | None:
    again = f"run slurmkit policy install{f' --config {config}' if config else ''}"
    try:
        try_out(lua, version)
    except PolicyError as error:
        return Problem("does_not_load", str(error), again)
    try:
        settings = load_settings(Path(config) if config else None, conf_dir)
    except SlurmkitError as error:
        return Problem("bad_settings", str(error), f"correct the settings, then {again}")
    if render(settings, version, site_filter(conf_dir)).encode() != lua:
        return Problem("out_of_date", "the filter, its settings, the site's own filter or slurmkit has changed", again)
    return None


def check(version: Version, conf_dir: Path) -> list[Problem]:
    live = filter_path(conf_dir)
    lua = _read_if_there(live)
    stamp = read_stamp(lua) if lua else None
    if not lua or stamp is None or stamp.get("uninstalled"):
        return [Problem("not_installed", f"slurmkit's filter is not at {live}", "run slurmkit policy install")]
    problems = []
    if line := line_to_add(conf_dir):
        problems.append(Problem("not_enabled", "slurm.conf does not enable the filter", f"add {line} to slurm.conf"))
    if not live.stat().st_mode & 0o004:
        problems.append(Problem("unreadable", f"users cannot read {live}, so they cannot submit", f"chmod a+r {live}"))
    if stamp.get("slurm") != str(version):
        message = f"the filter was rendered for Slurm {stamp.get('slurm')}, but this is {version}"
        problems.append(Problem("wrong_version", message, "run slurmkit policy install again"))
    elif problem := _out_of_date(lua, version, stamp.get("config"), conf_dir):
        problems.append(problem)
    return problems
