"""A linter for this machine: its Slurm, if it has one, and its site's policy."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from slurmkit.errors import BadValueError, SlurmCommandError
from slurmkit.escaping import quoted
from slurmkit.lint.catalog import LEVELS
from slurmkit.lint.controller import Controller
from slurmkit.lint.disabling import rule_hint
from slurmkit.lint.linter import Linter
from slurmkit.lint.plugins import PluginOptions
from slurmkit.lint.rules.site_policy import Policy
from slurmkit.notation.releases import NEWEST, Release, parse_release
from slurmkit.site.installed import choose_settings, read_installed
from slurmkit.site.preview import choose_filter
from slurmkit.site.rules import built_in_rules
from slurmkit.site.settings import Settings
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.conf import SlurmConf


def _release_here() -> Release | None:
    try:
        return parse_release(installed_release())
    except SlurmCommandError:
        return None


def _settings(config: Path | None, conf: SlurmConf | None, is_in_force: bool) -> Settings:
    if conf and is_in_force and not config:
        installed = read_installed(conf)
        return (installed and installed.settings) or Settings()
    return choose_settings(config, conf)


def make_linter(
    release: Release | None,
    config: Path | None,
    conf: SlurmConf | None,
    *,
    plugin_options: Collection[str],
    disabled: Collection[str],
    asks_controller: bool,
) -> Linter:
    # With no slurm.conf, Slurm's commands take long to say anything, so a given release spares asking them.
    here = _release_here() if conf or not release else None
    chosen = release or here or NEWEST
    lua, is_in_force = choose_filter(config, conf, chosen)
    settings = _settings(config, conf, is_in_force)
    rule_names = {*LEVELS, *(rule.name for rule in (*built_in_rules(), *settings.rules))}
    for name in disabled:
        if name not in rule_names:
            raise BadValueError(f"--disable: there is no rule {quoted(name)}; {rule_hint(name, rule_names)}")
    return Linter(
        chosen,
        Policy(lua, chosen, installed=is_in_force),
        knows_release=bool(release or here),
        is_on_cluster=chosen == here,
        plugin_options=PluginOptions({*plugin_options, *settings.plugin_options}, asks_sbatch=chosen == here),
        rule_names=rule_names,
        disabled=disabled,
        controller=Controller() if asks_controller else None,
    )
