"""Whether the settings fit the cluster: its partitions, their time limits, its plugins, its users and groups."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase

from slurmkit.errors import SlurmCommandError
from slurmkit.escaping import quoted
from slurmkit.findings import Finding
from slurmkit.notation.releases import Release
from slurmkit.notation.times import parse_duration
from slurmkit.site import defaults
from slurmkit.site.files import read_if_there
from slurmkit.site.lua import LUA_VERSIONS
from slurmkit.site.settings import Settings
from slurmkit.site.simulate import Submission
from slurmkit.site.tables import nearest
from slurmkit.site.trial import for_everyone
from slurmkit.site.users import User, group_id, user_id
from slurmkit.slurm import scontrol
from slurmkit.slurm.conf import SlurmConf, has_slurms_plugins
from slurmkit.slurm.scontrol import Partition

# With these, jobs are rejected or never start. With any other kind, a rule merely does not apply.
HARMFUL = ("no_lua_plugin", "no_json_serializer", "sets_unknown_partition", "time_over_limit")
_LUA_PLUGIN = "cli_filter_lua.so"
_SHAPES = ("", "--gpus=1", "--nodes=2", "--mem=1T", "--exclusive")


def lua_versions_of_slurm(release: Release, conf: SlurmConf | None) -> Sequence[str]:
    """The one that its Lua plugin names, or else all that it could have."""
    plugins = (
        read_if_there(directory / _LUA_PLUGIN) for directory in (conf.plugin_directories(release) if conf else ())
    )
    found = re.search(rb"liblua[-.a-z]*5\.?([1-4])", next(filter(None, plugins), b""))
    return [f"5{found[1].decode()}"] if found else LUA_VERSIONS


def missing_plugins(release: Release, conf: SlurmConf) -> list[Finding]:
    if not any(map(has_slurms_plugins, directories := conf.plugin_directories(release))):
        return []
    needed = {"no_lua_plugin": (_LUA_PLUGIN, "Lua")}
    if release.lua_filter_needs_json_serializer:
        needed["no_json_serializer"] = ("serializer_json.so", "json-c")
    return [
        Finding(
            kind,
            f"{':'.join(map(str, directories))} has no {name}, so every submission would fail once Lua is enabled",
            f"install the package that has it, or rebuild Slurm with the development files of {library}",
        )
        for kind, (name, library) in needed.items()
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


def _partitions_named(settings: Settings) -> Iterator[tuple[str, str, bool]]:
    """The place, the name or pattern, and whether jobs are sent there."""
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


def _choices(settings: Settings, release: Release, partitions: Sequence[Partition]) -> Iterator[tuple[str, ...]]:
    """For some jobs, what the policy chose: (option, who set it, the job's partitions, its time limit).

    The jobs are the site's tests and a few shapes in each partition. A rule that sets both options counts too.
    """
    for rule in settings.rules:
        time, partition = rule.options.get("time"), rule.options.get("partition")
        if isinstance(time, str):
            anywhere = ",".join(one.name for one in partitions)
            yield "time", f"rule {rule.name}", partition if isinstance(partition, str) else anywhere, time
    user = User("user", frozenset())
    submissions = [test.submission_for(release) for test in settings.tests]
    submissions += [
        Submission([command, *where, *shape.split(), "program"], user=user)
        for command in defaults.JOBS
        for where in ([], *([f"--partition={one.name}"] for one in partitions))
        for shape in _SHAPES
    ]
    simulator, default = for_everyone(settings, release), next((one.name for one in partitions if one.is_default), "")
    for outcome in map(simulator.submit, submissions):
        for added, options in zip(outcome.added, outcome.options):
            for option in ("time", "partition"):
                if option in added and not outcome.refused:
                    who = outcome.set_by[option]
                    place = "[[defaults]]" if who == "defaults" else f"rule {who}"
                    yield option, place, options.get("partition", default), added.get("time", "")


def _unknown_partition(place: str, name: str, is_set: bool, known: list[str]) -> Finding:
    fix = f'correct it; the nearest name is "{nearest(name, known)}"'
    if is_set:
        return Finding("sets_unknown_partition", f"{place} sends jobs to {quoted(name)}, which is no partition", fix)
    return Finding("unknown_partition", f"{place} names {quoted(name)}, which matches no partition", fix)


def _over_limit(place: str, names: list[str], time: str, limits: dict[str, timedelta | None]) -> Finding | None:
    asked = parse_duration(time) or timedelta.max  # 0 is unlimited too
    allowed = [limits[name] or timedelta.max for name in names if name in limits]
    if not allowed or asked <= max(allowed):
        return None
    minutes = int(max(allowed).total_seconds() // 60)
    where = f"partition {names[0]}" if len(names) == 1 else "each of its partitions"
    message = f"{place} sets --time={time}, over the MaxTime of {where} ({minutes} minutes), so such jobs never start"
    return Finding("time_over_limit", message, "lower it there, or raise MaxTime")


def compare_with_partitions(settings: Settings, release: Release, partitions: Sequence[Partition]) -> list[Finding]:
    limits = {one.name: one.max_time for one in partitions}
    named, findings = list(_partitions_named(settings)), []
    for option, place, partition, time in dict.fromkeys(_choices(settings, release, partitions)):
        if option == "time":
            findings.append(_over_limit(place, _names(partition), time, limits))
        elif place != "[[defaults]]":  # whose names are all spelt out
            named += [(place, name, True) for name in _names(partition)]
    for place, name, is_set in named:
        if not any(fnmatchcase(known, name) for known in limits):
            findings.append(_unknown_partition(place, name, is_set, list(limits)))
    default = next((one.name for one in partitions if one.is_default), None)
    if default and settings.default_partition in limits.keys() - {default}:
        message = f"default_partition is {settings.default_partition}, but Slurm's default is {default}"
        findings.append(Finding("wrong_default_partition", message, f'write default_partition = "{default}"'))
    return list(dict.fromkeys(filter(None, findings)))


def read_partitions(conf: SlurmConf) -> list[Partition]:
    """Empty where the controller does not answer."""
    try:
        return scontrol.partitions(conf.path) if conf.controller_answers else []
    except SlurmCommandError:
        return []


def compare_with_cluster(settings: Settings, release: Release, conf: SlurmConf) -> list[Finding]:
    names_none = not (settings.rules or settings.defaults or settings.default_partition)
    if names_none or not (partitions := read_partitions(conf)):
        return []
    return compare_with_partitions(settings, release, partitions)
