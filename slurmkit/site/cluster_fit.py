"""Whether the settings fit the cluster: its partitions, their time limits, its plugins, its users and groups."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.escaping import quoted
from slurmkit.findings import Finding
from slurmkit.host.users import user_id
from slurmkit.model.resources import Partition
from slurmkit.notation.releases import Release
from slurmkit.notation.times import parse_duration
from slurmkit.site.config import settable
from slurmkit.site.config.settings import Settings
from slurmkit.site.config.tables import nearest
from slurmkit.site.files import read_if_there
from slurmkit.site.filters.kinds import CLI_FILTER, JOB_SUBMIT
from slurmkit.site.filters.render import DEFAULTS
from slurmkit.site.filters.validate import simulator_of_rules
from slurmkit.site.sandbox import LUA_VERSIONS
from slurmkit.site.simulator import Submission
from slurmkit.site.users import User, group_id
from slurmkit.slurm.conf import SlurmConf, has_slurms_plugins

# With these, jobs are rejected or never start. With any other kind, a rule merely does not apply.
HARMFUL = ("no_lua_plugin", "no_json_serializer", "sets_unknown_partition", "time_over_limit")
_LUA_PLUGIN = "cli_filter_lua.so"
_SHAPES = ("", "--gpus=1", "--nodes=2", "--mem=1T", "--exclusive")


def lua_versions_of_slurm(release: Release, conf: SlurmConf | None) -> Sequence[str]:
    """Return the Lua version that Slurm's plugin names, or else all that it could have."""
    plugins = (
        read_if_there(directory / _LUA_PLUGIN) for directory in (conf.plugin_directories(release) if conf else ())
    )
    found = re.search(rb"liblua[-.a-z]*5\.?([1-4])", next(filter(None, plugins), b""))
    return [f"5{found[1].decode()}"] if found else LUA_VERSIONS


def missing_plugins(release: Release, conf: SlurmConf, *, enforce: bool = False) -> list[Finding]:
    if not any(map(has_slurms_plugins, directories := conf.plugin_directories(release))):
        return []
    needed = [("no_lua_plugin", _LUA_PLUGIN, "Lua", CLI_FILTER)]
    if release.lua_filter_needs_json_serializer:
        needed.append(("no_json_serializer", "serializer_json.so", "json-c", CLI_FILTER))
    if enforce:
        needed.append(("no_lua_plugin", "job_submit_lua.so", "Lua", JOB_SUBMIT))
    return [
        Finding(
            kind,
            f"{':'.join(map(str, directories))} has no {name}, so {file.without_it} once Lua is enabled",
            f"install the package that has it, or rebuild Slurm with the development files of {library}",
        )
        for kind, name, library, file in needed
        if not any((directory / name).exists() for directory in directories)
    ]


def unknown_people(settings: Settings) -> list[Finding]:
    missing = [("group", name) for name in settings.groups() if group_id(name) is None]
    missing += [
        ("user", name) for name in (settings.rollout.users if settings.rollout else ()) if user_id(name) is None
    ]
    return [
        Finding(
            f"unknown_{what}",
            f"this machine knows no {what} {quoted(name)}",
            "correct it, or install where it is known",
        )
        for what, name in missing
    ]


def needs_enforce(settings: Settings) -> list[Finding]:
    """Find what the rules say that only the controller can do."""
    return [
        Finding("needs_enforce", f"rule {rule.name} {what} without the controller", "write enforce = true at the top")
        for rule in (() if settings.enforce else settings.rules)
        for what, applies in (("logs nothing", rule.logs), ("sees no update", settable.UPDATE in rule.commands))
        if applies
    ]


def _partitions_named(settings: Settings) -> Iterator[tuple[str, str, bool]]:
    """Yield each partition that the settings name: the place, the name or pattern, and whether jobs are sent there."""
    if settings.default_partition:
        yield "default_partition", settings.default_partition, False
    for index, entry in enumerate(settings.defaults, start=1):
        yield from ((f"defaults[{index}]", name, False) for name in entry.partitions)
        yield from ((f"defaults[{index}]", name, True) for name in _names(entry.options.get("partition")))
    for rule in settings.rules:
        yield from ((f"rule {rule.name}", name, False) for name in sorted(rule.mentions.partitions))
        yield from ((f"rule {rule.name}", name, True) for name in _names(rule.options.get("partition")))


def _names(value: object) -> list[str]:
    return list(filter(None, value.split(","))) if isinstance(value, str) else []


class _Choice(NamedTuple):
    """A time or a partition that the policy chose for a job."""

    option: str
    rule: str
    partitions: str
    time: str

    @property
    def place(self) -> str:
        return "[[defaults]]" if self.rule == DEFAULTS else f"rule {self.rule}"


def _choices(settings: Settings, release: Release, partitions: Sequence[Partition]) -> dict[_Choice, str]:
    """Return the policy's choices, each with a job that shows it: a test of the site's, or one of a few shapes."""
    submissions = [test.submission_for(release) for test in settings.tests]
    submissions += [
        Submission([command, *where, *shape.split(), "program"], user=User("user", frozenset()))
        for command in settable.JOBS
        for where in ([], *([f"--partition={one.name}"] for one in partitions))
        for shape in _SHAPES
    ]
    simulator, default = (
        simulator_of_rules(settings, release),
        next((one.name for one in partitions if one.is_default), ""),
    )
    choices: dict[_Choice, str] = {}
    for submission in submissions:
        outcome = simulator.submit(submission)
        for added, options in zip(() if outcome.refused else outcome.added, outcome.options):
            for option in sorted(added.keys() & {"time", "partition"}):
                set_by = outcome.set_by[option]
                choice = _Choice(option, set_by, options.get("partition", default), added.get("time", ""))
                choices.setdefault(choice, f"`{shlex.join(submission.words)}`")
    # A rule may apply to none of those jobs, and still set a time that its partition cannot have, or none can.
    for rule in settings.rules:
        if isinstance(time := rule.options.get("time"), str):
            names = _names(rule.options.get("partition")) or [one.name for one in partitions]
            choices.setdefault(_Choice("time", rule.name, ",".join(names), time), "such a job")
    return choices


def _unknown_partition(place: str, name: str, is_set: bool, known: list[str]) -> Finding:
    fix = f'correct it; the nearest name is "{nearest(name, known)}"'
    if is_set:
        return Finding("sets_unknown_partition", f"{place} sends jobs to {quoted(name)}, which is no partition", fix)
    if "[*]" in name:
        name, fix = name.replace("[*]", "*"), "use matches() for a pattern"
    return Finding("unknown_partition", f"{place} names {quoted(name)}, which matches no partition", fix)


def _over_limit(choice: _Choice, job: str, limits: dict[str, timedelta | None]) -> Finding | None:
    names, asked = _names(choice.partitions), parse_duration(choice.time) or timedelta.max  # 0 is unlimited too
    allowed = [limits[name] or timedelta.max for name in names if name in limits]
    if not allowed or asked <= max(allowed):
        return None
    where = f"partition {names[0]}" if len(names) == 1 else "each of its partitions"
    limit = f"the MaxTime of {where} ({max(allowed).total_seconds() // 60:.0f} minutes)"
    if len(names) > 1:
        fix = "lower it, or raise MaxTime"
    elif choice.rule == DEFAULTS:
        fix = f'lower it, or add a [[defaults]] entry with partition = "{names[0]}" and a time that fits'
    else:
        fix = f'lower it, or add `and partition != "{names[0]}"` to the rule\'s condition'
    return Finding(
        "time_over_limit", f"{choice.place} sets --time={choice.time}, over {limit}, so {job} never starts", fix
    )


def _wrong_default(settings: Settings, partitions: Sequence[Partition]) -> Finding | None:
    if not (default := next((one.name for one in partitions if one.is_default), None)):
        return None
    fix = f'write default_partition = "{default}" at the top of the settings'
    if settings.default_partition in {one.name for one in partitions} - {default}:
        message = f"default_partition is {settings.default_partition}, but Slurm's default is {default}"
        return Finding("wrong_default_partition", message, fix)
    return None


def compare_with_partitions(settings: Settings, release: Release, partitions: Sequence[Partition]) -> list[Finding]:
    limits = {one.name: one.max_time for one in partitions}
    named, findings = list(_partitions_named(settings)), []
    for choice, job in _choices(settings, release, partitions).items():
        if choice.option == "time":
            findings.append(_over_limit(choice, job, limits))
        elif choice.rule != DEFAULTS:  # whose names are all spelt out
            named += [(choice.place, name, True) for name in _names(choice.partitions)]
    for place, name, is_set in named:
        if not any(fnmatchcase(known, name) for known in limits):
            findings.append(_unknown_partition(place, name, is_set, list(limits)))
    return list(dict.fromkeys(filter(None, [*findings, _wrong_default(settings, partitions)])))


def read_partitions(conf: SlurmConf) -> list[Partition]:
    """Ask the controller for its partitions. Empty where it does not answer."""
    try:
        return conf.controller.partitions() if conf.controller_answers else []
    except SlurmCommandError:
        return []


def compare_with_cluster(settings: Settings, release: Release, conf: SlurmConf) -> list[Finding]:
    names_none = not (settings.rules or settings.defaults or settings.default_partition)
    if names_none or not (partitions := read_partitions(conf)):
        return []
    return compare_with_partitions(settings, release, partitions)
