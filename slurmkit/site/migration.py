"""The settings of a filter that slurmkit 0.1.0 installed, which carries their meaning but not their text."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from slurmkit.errors import SlurmkitError
from slurmkit.notation.releases import Release
from slurmkit.site.cli_filter.render import default_partitions
from slurmkit.site.config.rules import built_in_rules
from slurmkit.site.config.settable import EVERY_COMMAND
from slurmkit.site.config.settings import Settings, load_settings, parse_settings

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
    """What such a filter shows of the settings."""
    entries = sorted(settings.defaults, key=lambda entry: not entry.partitions)
    return (
        replace(settings, defaults=(), warnings={}, cpus_per_task=True, default_partition=None, spank=Settings().spank),
        [(set(entry.commands), set(entry.partitions), entry.options) for entry in entries],
        {name: level for name, level in settings.warnings.items() if name in applied},
        settings.cpus_per_task or "cpus_per_task" not in applied,
        default_partitions(settings),
    )


def recover_settings(
    site: dict[str, Any], rules: list[dict[str, Any]], release: Release, file: Path | None
) -> Settings:
    """`file` is the one that they came from. If it still means the same, it is better: it has the site's comments."""
    applied = {rule.name for rule in built_in_rules() if rule.is_for(release)}
    rebuilt = _rebuilt(site, {rule["name"]: rule["level"] for rule in rules}, applied)
    with contextlib.suppress(SlurmkitError):
        if file and _meaning(written := load_settings(file), applied) == _meaning(rebuilt, applied):
            return written
    return rebuilt
