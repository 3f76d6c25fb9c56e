"""The site's slurmkit.toml, checked whole before anything is rendered from it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from slurmkit.errors import SlurmkitError
from slurmkit.escaping import quoted
from slurmkit.site import PolicyError
from slurmkit.site.config import settable
from slurmkit.site.config.policy_tests import PolicyTest, read_test
from slurmkit.site.config.rules import CHANGE, Rule, built_in_rules, read_site_rule
from slurmkit.site.config.tables import ACCOUNT_NAME, TOP_KEYS, Table
from slurmkit.site.config.values import read_values
from slurmkit.site.config.vocabulary import RESERVED_NAMES
from slurmkit.site.files import users_can_read
from slurmkit.sizing.task_variables import MIN_PYTHON_CPU_COUNT
from slurmkit.slurm.conf import SlurmConf
from slurmkit.textfile import decode, read_bytes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
NAME = "slurmkit.toml"
NO_FILE = os.devnull
LARGEST_FILE = 1 << 20
HELPERS = ("tensorboard", "visdom", "optuna-dashboard", "snakeviz", "http.server", "dask-scheduler", "htop", "top")
_TABLES = ("values", "defaults", "warnings", "rules", "tests", "rollout", "spank", "lint")
_VARIABLE = (
    r"(?!SLURM)[A-Za-z_][A-Za-z0-9_]{0,63}",
    'a variable\'s name that does not start with SLURM, such as "CARGO_BUILD_JOBS"',
)
_PARTITION = (r"[^\s,]+", 'a partition\'s name, such as "gpu"')
_OPTION = (r"\w[\w.-]{0,63}", 'an option\'s name without its dashes, such as "container-image"')
ONLY_THE_RULES = "# The site's settings are private, so this copy has none of their comments and tests.\n"
_LUA_TEXT_OR_COMMENT = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[(=*)\[.*?\]\2\])|--\[(=*)\[.*?\]\3\]|--[^\n]*""", re.S
)
# The TOML parser takes quadratic time and memory over a.b.c...
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.){0,255}"|'[^'\n]{0,255}')[ \t]*){32}""")


@dataclass(frozen=True)
class Defaults:
    commands: tuple[str, ...]
    partitions: tuple[str, ...]
    options: dict[str, str | bool]


class Rollout(NamedTuple):
    users: tuple[str, ...]
    groups: tuple[str, ...]


class PluginSettings(NamedTuple):
    variables: tuple[str, ...] = ()
    thread_variables: tuple[str, ...] = ()
    min_python_cpu_count: int = MIN_PYTHON_CPU_COUNT
    report: bool = False


@dataclass(frozen=True)
class Settings:
    enforce: bool = False
    values: dict[str, Any] = field(default_factory=dict)
    overlap: str = "helpers"
    gres_none: str = "helpers"
    cpus_per_task: bool = True
    helpers: tuple[str, ...] = HELPERS
    default_partition: str | None = None
    defaults: tuple[Defaults, ...] = ()
    warnings: dict[str, str] = field(default_factory=dict)  # the levels that differ from the rules' own
    rules: tuple[Rule, ...] = ()
    tests: tuple[PolicyTest, ...] = ()
    rollout: Rollout | None = None
    spank: PluginSettings = field(default_factory=PluginSettings)
    plugin_options: tuple[str, ...] = ()  # those that the site's SPANK plugins add to sbatch, for lint
    # Where all that came from. The installed filter carries these.
    origin: str | None = field(default=None, compare=False)  # a path; a relative one starts at slurm.conf
    group_ids: dict[str, int] = field(default_factory=dict, compare=False)
    node_gpus: int = field(default=0, compare=False)  # the most on one of the cluster's nodes; 0 if unknown
    cluster: dict[str, Any] = field(default_factory=dict, compare=False)  # see cluster_facts.py; empty if unknown
    has_sites_job_submit: bool = field(default=False, compare=False)
    text: str = field(default="", compare=False)
    files: dict[str, str] = field(default_factory=dict, compare=False)
    is_private: bool = field(default=False, compare=False)  # whether users cannot read the settings or those files

    def groups(self) -> list[str]:
        """Return every group that the settings name."""
        named = {group for rule in self.rules for group in rule.mentions.groups}
        return sorted(named.union(self.rollout.groups if self.rollout else ()))

    def facts(self) -> set[str]:
        """Return every fact that a rule reads."""
        return {fact for rule in self.rules for fact in rule.mentions.facts}


def _defaults(value: object, name: str) -> Defaults:
    entry = Table(value, f"{name}.", ("command", "partition", "options"), TOP_KEYS)
    commands, options = entry.commands("command"), entry.table("options", settable.OPTIONS)
    for option in options.values:
        if wrong := [command for command in commands if command not in settable.OPTIONS[option].commands]:
            raise options.not_for(option, wrong[0])
        options.refuse_rivals(option, options.values)
    return Defaults(
        commands, entry.names("partition", *_PARTITION), {key: options.option(key) for key in options.values}
    )


def _rules(top: Table, read_file: Callable[[str], str], constants: Mapping[str, Any]) -> tuple[Rule, ...]:
    rules = tuple(read_site_rule(entry, position, read_file, constants) for position, entry in top.entries("rules"))
    taken = {rule.name for rule in built_in_rules()}
    for rule in rules:
        if rule.name in taken:
            raise PolicyError(f"rule {quoted(rule.name)}: another rule, or a built-in one, has this name; rename it")
        taken.add(rule.name)
    return rules


def _rollout(top: Table) -> Rollout | None:
    if "rollout" not in top.values:
        return None
    table = top.table("rollout", Rollout._fields, elsewhere=TOP_KEYS)
    rollout = Rollout(*(table.names(key, ACCOUNT_NAME, "a name with no comma or colon") for key in Rollout._fields))
    if not rollout.users and not rollout.groups:
        raise PolicyError("rollout names nobody; give it users or groups, or delete it to include everyone")
    return rollout


def _plugin_settings(top: Table) -> PluginSettings:
    table = top.table("spank", PluginSettings._fields, elsewhere=TOP_KEYS)
    least = table.values.get("min_python_cpu_count", PluginSettings().min_python_cpu_count)
    if type(least) is not int or not 1 <= least <= 1024:
        raise table.wrong("min_python_cpu_count", least, "a whole number from 1 to 1024")
    variables, thread_variables = (table.names(key, *_VARIABLE) for key in ("variables", "thread_variables"))
    return PluginSettings(variables, thread_variables, least, table.switch("report", False))


def _parse_toml(text: str) -> dict[str, Any]:
    if found := _LONG_DOTTED_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise PolicyError(f"line {line} has a key of over 32 parts, and no setting has more than 3")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"this is not TOML: {error}") from None
    except ValueError:
        raise PolicyError("it has a number with thousands of digits; no setting needs more than 9") from None


def _read_limited(path: Path) -> str:
    data = read_bytes(path, LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise PolicyError(f"{path} is over the limit of 1 MiB for settings and the files that they name")
    return decode(data)


def _settings_from(text: str, path: Path | None, carried: Mapping[str, str] | None) -> Settings:
    files: dict[str, str] = {}

    def read_file(name: str) -> str:
        if carried is not None and name not in carried:
            raise PolicyError(f"the installed filter does not carry {name}")
        files[name] = _read_limited((path.parent if path else Path()) / name) if carried is None else carried[name]
        return files[name]

    def read_script(name: str) -> str:
        is_there = name in carried if carried is not None else bool(path and (path.parent / name).is_file())
        return read_file(name) if is_there else ""

    values = _parse_toml(text)
    version = values.get("format", FORMAT)
    if type(version) is not int or version != FORMAT:
        raise PolicyError(f"format cannot be {quoted(version)}; this slurmkit reads format {FORMAT}")
    levels = {rule.name: rule.level for rule in built_in_rules() if rule.level != CHANGE}
    top = Table(values, "", (*TOP_KEYS, *_TABLES), levels)
    warnings = top.table("warnings", levels, elsewhere=TOP_KEYS)
    chosen = {name: warnings.choice(name, "warn", "refuse", "off") for name in warnings.values}
    if len(partition := top.names("default_partition", *_PARTITION)) > 1:
        raise top.wrong("default_partition", list(partition), "one name")
    for key in sorted(set(TOP_KEYS).intersection(table if isinstance(table := values.get("values"), dict) else ())):
        raise PolicyError(f"values.{key} is a setting; it belongs above the first [table]")
    constants = read_values(values.get("values", {}), RESERVED_NAMES)
    rules = _rules(top, read_file, constants)
    names = {rule.name for rule in (*rules, *built_in_rules())}
    return Settings(
        enforce=top.switch("enforce", False),
        values=constants,
        overlap=top.choice("overlap", "helpers", "whole-job", "all", "off"),
        gres_none=top.choice("gres_none", "helpers", "unrequested", "off"),
        cpus_per_task=top.switch("cpus_per_task", True),
        helpers=top.names("helpers", r"[^/\x00*]*(\*[^/\x00*]*){0,2}(?<=.)", "a program's name with no path", HELPERS),
        default_partition=partition[0] if partition else None,
        defaults=tuple(_defaults(entry, position) for position, entry in top.entries("defaults")),
        warnings={name: level for name, level in chosen.items() if level != levels[name]},
        rules=rules,
        tests=tuple(read_test(entry, position, names, read_script) for position, entry in top.entries("tests")),
        rollout=_rollout(top),
        spank=_plugin_settings(top),
        plugin_options=top.table("lint", ["plugin_options"], elsewhere=TOP_KEYS).names("plugin_options", *_OPTION),
        text=text,
        files=files,
    )


def parse_settings(text: str, path: Path | None = None, carried: Mapping[str, str] | None = None) -> Settings:
    """Read and check settings.

    The files that they name come from `carried` if it is given, and else from beside `path`.
    """
    try:
        return _settings_from(text, path, carried)
    except RecursionError:
        raise PolicyError(
            "its tables or lists are nested hundreds deep, and no setting has more than 3 levels"
        ) from None


def are_private(path: Path, files: Iterable[str]) -> bool:
    """Tell whether users cannot read the settings at `path`, or one of the files that they name."""
    return any(each.is_file() and not users_can_read(each) for each in (path, *(path.parent / name for name in files)))


def _without_comments(lua: str) -> str:
    """Strip Lua of its comments. Lines keep their numbers."""
    return _LUA_TEXT_OR_COMMENT.sub(lambda found: found["text"] or " " + "\n" * found[0].count("\n"), lua)


def for_users(settings: Settings) -> Settings:
    """Return what may go into the filter, which every user reads. Of private settings, that is only what it needs."""
    if not settings.is_private:
        return settings
    import tomli_w  # slow to import, and most settings are not private

    values = {key: value for key, value in _parse_toml(settings.text).items() if key != "tests"}
    rules = {name: _without_comments(text) for name, text in settings.files.items()}
    public = parse_settings(ONLY_THE_RULES + tomli_w.dumps(values), carried=rules)
    return replace(settings, rules=public.rules, tests=(), text=public.text, files=public.files)


def load_settings(path: Path, conf: SlurmConf | None = None) -> Settings:
    text = _read_limited(path)
    try:
        settings = parse_settings(text, path)
    except SlurmkitError as error:
        raise PolicyError(f"{path}: {error}") from None
    settings = replace(settings, is_private=are_private(path, settings.files))
    if conf and path.resolve() == (conf.directory / NAME).resolve():
        return replace(settings, origin=NAME)
    if not path.is_file():  # a pipe cannot be read again
        return replace(settings, origin=NO_FILE)
    return replace(settings, origin=str(conf.once_deployed(path) if conf else path.absolute()))


def file_of(origin: str | None, conf: SlurmConf) -> Path | None:
    """Return the file that installed settings came from, if it is on this machine and this user can read it."""
    path = conf.on_disk(origin or NAME)
    return path if os.path.isfile(path) and os.access(path, os.R_OK) else None


def follows_usual_file(origin: str | None, conf: SlurmConf) -> bool:
    """Tell whether what was installed from `origin` takes its settings from slurmkit.toml when no --config is given."""
    usual = conf.directory / NAME
    return usual.exists() and conf.on_disk(origin or NAME).resolve() == usual.resolve()
