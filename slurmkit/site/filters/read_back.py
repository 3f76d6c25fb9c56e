"""Reading an installed filter back: its stamp, and the settings and the site's own filter that it carries.

A filter from slurmkit 0.1.0 carries the meaning of its settings but not their text, so those are written anew.
"""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from slurmkit.errors import SlurmkitError
from slurmkit.notation.releases import Release, parse_release
from slurmkit.site import PolicyError
from slurmkit.site.config.rules import built_in_rules
from slurmkit.site.config.settable import EVERY_COMMAND
from slurmkit.site.config.settings import (
    NAME,
    ONLY_THE_RULES,
    Settings,
    are_private,
    file_of,
    follows_usual_file,
    for_users,
    load_settings,
    parse_settings,
)
from slurmkit.site.files import read_if_there
from slurmkit.site.filters.kinds import CLI_FILTER, JOB_SUBMIT
from slurmkit.site.filters.render import LAST_LINE, STAMP, default_partitions, loadable
from slurmkit.site.sandbox import Sandbox, to_bytes
from slurmkit.slurm.conf import SlurmConf


@dataclass(frozen=True)
class Installed:
    lua: bytes
    release: Release | None
    origin: str | None
    settings: Settings | None = None
    site_filter: bytes | None = None
    damage: str | None = None
    """Why there are no settings."""


def read_stamp(lua: bytes) -> dict[str, Any] | None:
    """Return what a filter says about itself, or None if slurmkit did not write it. An editor may have added lines."""
    found = re.search(rb"^(?:\xef\xbb\xbf)?" + re.escape(STAMP.encode()) + rb"(\{.*)", lua, re.M)
    if not found:
        return None
    try:
        return dict(json.loads(found[1]))
    except ValueError:
        return {}


def _tables(lua: bytes) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the filter's `site` and `rules`.

    With its last line replaced, it defines no hook and runs no site's code.
    """
    before, last_line, _ = loadable(lua).rpartition(b"\n" + LAST_LINE.encode())
    if not last_line:
        raise PolicyError("its last line is missing")
    sandbox = Sandbox()
    site, rules = sandbox.call(sandbox.compile(before + b"\nreturn site, rules", "cli_filter.lua"))
    return sandbox.to_python(site), sandbox.to_python(rules)


def _with_private_parts(carried: Settings, file: Path | None) -> Settings:
    """Return private settings whole, if the file that they came from still has the same rules."""
    if not carried.text.startswith(ONLY_THE_RULES):  # the file may have been made private since
        return replace(carried, is_private=bool(file and are_private(file, carried.files)))
    with contextlib.suppress(SlurmkitError):
        public = for_users(whole := replace(load_settings(file), is_private=True)) if file else None
        if public and (public.text, public.files) == (carried.text, carried.files):
            return whole
    return replace(carried, is_private=True)


def _chained(site: dict[str, Any]) -> bytes | None:
    return to_bytes(site["chained_source"]) if site.get("chained_source", "").strip() else None


def carried_copy(lua: bytes) -> bytes | None:
    """Return the site's own Lua that one of slurmkit's files runs first. Raises if the file is damaged."""
    try:
        return _chained(_tables(lua)[0])
    except (TypeError, ValueError, AttributeError):
        raise PolicyError("its table of settings has been edited") from None


def _cluster_facts(site: dict[str, Any]) -> dict[str, Any]:
    """Lua's empty table reads as a list."""
    cluster = dict(site.get("cluster", {}))
    partitions = {name: dict(facts) for name, facts in dict(cluster.get("partitions", {})).items()}
    return cluster | {"partitions": partitions} if partitions else {}


def _unpacked(lua: bytes, release: Release, origin: str | None, conf: SlurmConf) -> Installed:
    site, rules = _tables(lua)
    if "settings" in site:
        settings = parse_settings(site["settings"]["text"], carried=dict(site["settings"]["files"]))
        settings = _with_private_parts(settings, file_of(origin, conf) if origin else None)
    else:
        settings = _recover_settings(site, rules, release, file_of(origin, conf) if origin else None)
    group_ids = {name: int(number) for name, number in dict(site.get("group_ids", {})).items()}
    settings = replace(
        settings,
        origin=origin,
        group_ids=group_ids,
        node_gpus=int(site.get("node_gpus", 0)),
        cluster=_cluster_facts(site),
        has_sites_job_submit=site.get("enforce", {}).get("runs_sites_script", False),
    )
    return Installed(lua, release, origin, settings, _chained(site))


def read_ours(path: Path) -> bytes | None:
    """Read one of slurmkit's files. None if it is absent, uninstalled or the site's own."""
    lua = read_if_there(path)
    return None if not lua or (stamp := read_stamp(lua)) is None or stamp.get("uninstalled") else lua


def read_installed(conf: SlurmConf) -> Installed | None:
    if not (lua := read_ours(conf.filter_path)):
        return None
    stamp = read_stamp(lua) or {}
    origin, release = str(stamp.get("config") or "") or None, None
    try:
        release = parse_release(str(stamp.get("slurm")))
        return _unpacked(lua, release, origin, conf)
    except SlurmkitError as error:
        return Installed(lua, release, origin, damage=str(error))
    except (LookupError, TypeError, ValueError, AttributeError):  # edited by hand into another shape
        return Installed(lua, release, origin, damage="its table of settings has been edited")


def choose_settings(config: Path | None, conf: SlurmConf | None) -> Settings:
    """Load `config`, or else keep what is installed: see "Which settings apply" in docs/policy.md."""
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
        raise PolicyError(f"cannot read the settings in {conf.filter_path} ({installed.damage}); {fix}")
    assert config
    carried = carried or Settings()
    found = {key: getattr(carried, key) for key in ("group_ids", "node_gpus", "cluster", "has_sites_job_submit")}
    return replace(load_settings(config, conf), **found)


def carried_file(conf: SlurmConf, name: str | None) -> bytes:
    """Return the installed filter's copy of a file. With no name, its settings."""
    if not (installed := read_installed(conf)):
        raise PolicyError(f"slurmkit's filter is not at {conf.filter_path}, so it has nothing to show")
    if not installed.settings:
        raise PolicyError(f"cannot read {conf.filter_path} ({installed.damage}); look at a backup of it")
    copies = {name: to_bytes(text) for name, text in installed.settings.files.items()}
    if installed.site_filter:
        copies[CLI_FILTER.site_name] = installed.site_filter
    if name == JOB_SUBMIT.site_name and (lua := read_ours(JOB_SUBMIT.path(conf))) and (own := carried_copy(lua)):
        copies[name] = own
    if name and name not in copies:
        raise PolicyError(
            f"the filter has no copy of {name}; besides its settings it has {', '.join(copies) or 'no file'}"
        )
    return copies[name] if name else to_bytes(installed.settings.text)


_WARNINGS = ("cpus_without_ntasks", "inherited_variables", "gres_none_with_gpus", "mem_per_gpu", "blocking_helper")


def _entry(table: dict[str, Any]) -> dict[str, object]:
    entry: dict[str, object] = {"command": [command for command in EVERY_COMMAND if command in table["commands"]]}
    if "partitions" in table:
        entry["partition"] = sorted(table["partitions"])
    return entry | {"options": {option["name"]: option["value"] for option in table["options"]}}


def _rebuilt(site: dict[str, Any], levels: dict[str, str], applied: set[str]) -> Settings:
    values = {key: site[key] for key in ("overlap", "gres_none", "helpers")}
    if "cpus_per_task" in applied:
        values["cpus_per_task"] = "cpus_per_task" in levels
    values["warnings"] = {name: levels.get(name, "off") for name in _WARNINGS if name in applied}
    values["defaults"] = [_entry(table) for table in site["defaults"]]
    # `default_partition` shows for each command whose partition no entry of [[defaults]] sets.
    from_entries = default_partitions(parse_settings(tomli_w.dumps(values)))
    for command, name in dict(site["default_partition"]).items():
        if command not in from_entries:
            values["default_partition"] = name
    return parse_settings(f"# Recovered from the filter that slurmkit 0.1.0 installed.\n{tomli_w.dumps(values)}")


def _meaning(settings: Settings, applied: set[str]) -> object:
    """Return what such a filter shows of the settings."""
    entries = sorted(settings.defaults, key=lambda entry: not entry.partitions)
    return (
        replace(settings, defaults=(), warnings={}, cpus_per_task=True, default_partition=None, spank=Settings().spank),
        [(set(entry.commands), set(entry.partitions), entry.options) for entry in entries],
        {name: level for name, level in settings.warnings.items() if name in applied},
        settings.cpus_per_task or "cpus_per_task" not in applied,
        default_partitions(settings),
    )


def _recover_settings(
    site: dict[str, Any], rules: list[dict[str, Any]], release: Release, file: Path | None
) -> Settings:
    """Return the settings of a filter from slurmkit 0.1.0. `file` is the one that they came from.

    If it still means the same, it is better: it has the site's comments.
    """
    applied = {rule.name for rule in built_in_rules() if rule.is_for(release)}
    rebuilt = _rebuilt(site, {rule["name"]: rule["level"] for rule in rules}, applied)
    with contextlib.suppress(SlurmkitError):
        if file and _meaning(written := load_settings(file), applied) == _meaning(rebuilt, applied):
            return written
    return rebuilt
