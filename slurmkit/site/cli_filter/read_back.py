"""Reading an installed filter: its stamp, and the settings and the site's own filter that it carries."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slurmkit.errors import SlurmkitError
from slurmkit.notation.releases import Release, parse_release
from slurmkit.site import PolicyError, migration
from slurmkit.site.cli_filter.render import LAST_LINE, STAMP, loadable
from slurmkit.site.config.settings import NAME, Settings, file_of, follows_usual_file, load_settings, parse_settings
from slurmkit.site.files import read_if_there
from slurmkit.site.sandbox import Sandbox, to_bytes
from slurmkit.slurm.conf import SlurmConf

SITE_NAME = "cli_filter.site.lua"


@dataclass(frozen=True)
class Installed:
    lua: bytes
    release: Release | None
    origin: str | None
    settings: Settings | None = None
    site_filter: bytes | None = None
    damage: str | None = None
    """Why there are no settings."""


def filter_path(conf: SlurmConf) -> Path:
    moved = re.search(r"cli_filter_lua_path=([^,]+)", conf.value("CliFilterParameters"), re.I)
    return conf.on_disk(moved[1] if moved else "cli_filter.lua")


def read_stamp(lua: bytes) -> dict[str, Any] | None:
    """What a filter says about itself, or None if slurmkit did not write it. An editor may have added lines."""
    found = re.search(rb"^(?:\xef\xbb\xbf)?" + re.escape(STAMP.encode()) + rb"(\{.*)", lua, re.M)
    if not found:
        return None
    try:
        return dict(json.loads(found[1]))
    except ValueError:
        return {}


def _tables(lua: bytes) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The filter's `site` and `rules`. With its last line replaced, it defines no hook and runs no site's code."""
    before, last_line, _ = loadable(lua).rpartition(b"\n" + LAST_LINE.encode())
    if not last_line:
        raise PolicyError("its last line is missing")
    sandbox = Sandbox()
    site, rules = sandbox.call(sandbox.compile(before + b"\nreturn site, rules", "cli_filter.lua"))
    return sandbox.to_python(site), sandbox.to_python(rules)


def _unpacked(lua: bytes, release: Release, origin: str | None, conf: SlurmConf) -> Installed:
    site, rules = _tables(lua)
    if "settings" in site:
        settings = parse_settings(site["settings"]["text"], carried=dict(site["settings"]["files"]))
    else:
        settings = migration.recover_settings(site, rules, release, file_of(origin, conf) if origin else None)
    group_ids = {name: int(number) for name, number in dict(site.get("group_ids", {})).items()}
    site_filter = to_bytes(site["chained_source"]) if site.get("chained_source", "").strip() else None
    settings = replace(settings, origin=origin, group_ids=group_ids, node_gpus=int(site.get("node_gpus", 0)))
    return Installed(lua, release, origin, settings, site_filter)


def read_installed(conf: SlurmConf) -> Installed | None:
    """None if the filter is absent, uninstalled or not slurmkit's."""
    lua = read_if_there(filter_path(conf))
    if not lua or (stamp := read_stamp(lua)) is None or stamp.get("uninstalled"):
        return None
    origin, release = str(stamp.get("config") or "") or None, None
    try:
        release = parse_release(str(stamp.get("slurm")))
        return _unpacked(lua, release, origin, conf)
    except SlurmkitError as error:
        return Installed(lua, release, origin, damage=str(error))
    except (LookupError, TypeError, ValueError, AttributeError):  # edited by hand into another shape
        return Installed(lua, release, origin, damage="its table of settings has been edited")


def choose_settings(config: Path | None, conf: SlurmConf | None) -> Settings:
    """From `config`. Without it, nothing that is installed is lost: see "Which settings apply" in docs/policy.md."""
    if not conf:
        return load_settings(config) if config else Settings()
    installed = read_installed(conf)
    origin, carried = (installed.origin, installed.settings) if installed else (None, Settings())
    if not config and follows_usual_file(origin, conf):
        config = conf.directory / NAME
    if not config and (carried or not origin):
        return carried or Settings()
    if installed and not config and not (config := file_of(origin, conf)):
        fix = "give them with --config, or put a backup of the filter in its place"
        raise PolicyError(f"cannot read the settings in {filter_path(conf)} ({installed.damage}); {fix}")
    assert config
    carried = carried or Settings()
    return replace(load_settings(config, conf), group_ids=carried.group_ids, node_gpus=carried.node_gpus)


def carried_file(conf: SlurmConf, name: str | None) -> bytes:
    """The installed filter's copy of a file. With no name, its settings."""
    if not (installed := read_installed(conf)):
        raise PolicyError(f"slurmkit's filter is not at {filter_path(conf)}, so it has nothing to show")
    if not installed.settings:
        raise PolicyError(f"cannot read {filter_path(conf)} ({installed.damage}); look at a backup of it")
    copies = {name: to_bytes(text) for name, text in installed.settings.files.items()}
    if installed.site_filter:
        copies[SITE_NAME] = installed.site_filter
    if name and name not in copies:
        raise PolicyError(
            f"the filter has no copy of {name}; besides its settings it has {', '.join(copies) or 'no file'}"
        )
    return copies[name] if name else to_bytes(installed.settings.text)
