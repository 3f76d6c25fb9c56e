"""Settings and rules joined into one cli_filter.lua. A configless cluster ships only that file to its nodes."""

from __future__ import annotations

import codecs
import json
import re
from dataclasses import replace

from slurmkit.escaping import quoted
from slurmkit.notation.launchers import MPI_DAEMONS
from slurmkit.notation.options import TASK_COUNT_OPTIONS, spellings
from slurmkit.notation.releases import Release
from slurmkit.notation.srun_variables import variables_of
from slurmkit.site import PolicyError
from slurmkit.site.config import settable
from slurmkit.site.config.expressions import FACTS
from slurmkit.site.config.rules import Rule, built_in_rules
from slurmkit.site.config.settings import Settings, for_users
from slurmkit.site.sandbox import lua_code, lua_source, lua_value
from slurmkit.site.users import group_id, ids_of

STAMP = "-- slurmkit policy "
LAST_LINE = "return load_hooks("  # how it begins, in every release of slurmkit
_HARMFUL_TO_INHERIT = """mem mem-per-gpu ntasks-per-node ntasks-per-gpu tres-per-task threads-per-core cpus-per-gpu gpus
    gpus-per-node gpus-per-task""".split()
_ALSO_SET_BY = {"tres-per-task": ("cpus-per-task", "gpus-per-task")}


def active_rules(settings: Settings, release: Release) -> list[Rule]:
    """Return the rules in running order. The site's come first, so that they see only what the user asked for."""
    levels = dict(settings.warnings)
    # A built-in rule that changes options is turned off by the setting of its own name.
    levels |= {
        rule.name: "off" for rule in built_in_rules() if getattr(settings, rule.name, True) in ("off", False, ())
    }
    rules = [replace(rule, level=levels.get(rule.name, rule.level)) for rule in (*settings.rules, *built_in_rules())]
    return [rule for rule in rules if rule.level != "off" and rule.is_for(release)]


def default_partitions(settings: Settings) -> dict[str, str]:
    """Return where a job that names no partition goes: the site's default for that command, or else Slurm's."""
    found = dict.fromkeys(settable.JOBS, settings.default_partition) if settings.default_partition else {}
    for entry in reversed(settings.defaults):
        if not entry.partitions and (partition := entry.options.get("partition")):
            found |= dict.fromkeys(entry.commands, str(partition))
    return found


def _inherited() -> list[list[str]]:
    """Return each variable that harms a new job, with the options that would give that job a value of its own."""
    return [
        [variable, *spellings(option), *_ALSO_SET_BY.get(option, ())]
        for option in _HARMFUL_TO_INHERIT
        for variable in variables_of(option)
    ]


def loadable(site_filter: bytes) -> bytes:
    """Strip a BOM and a #! line, which Lua skips in a file but not in a string."""
    return re.sub(rb"\A#.*", b"", site_filter.removeprefix(codecs.BOM_UTF8))


def _site(settings: Settings, release: Release, site_filter: bytes | None) -> dict[str, object]:
    entries = [
        {
            "commands": dict.fromkeys(entry.commands, True),
            **({"partitions": dict.fromkeys(entry.partitions, True)} if entry.partitions else {}),
            "options": [
                {"name": name, "value": value, "is_from_defaults": True} for name, value in entry.options.items()
            ],
        }
        for entry in sorted(settings.defaults, key=lambda entry: not entry.partitions)
    ]
    site: dict[str, object] = {
        "quirks": {name: True for name, applies in release.quirks().items() if applies},
        "mpi_daemons": dict.fromkeys(MPI_DAEMONS, True),
        "task_count_options": spellings(*TASK_COUNT_OPTIONS),
        "inherited": _inherited(),
        "overlap": settings.overlap,
        "gres_none": settings.gres_none,
        "helpers": settings.helpers,
        "default_partition": default_partitions(settings),
        "defaults": entries,
        "facts": dict.fromkeys(FACTS, True) if _has_lua_rule(settings) else {},
        "group_ids": {
            name: str(number) for name, number in ids_of(settings.groups(), group_id, settings.group_ids).items()
        },
        "settings": {"text": settings.text, "files": settings.files},
    }
    if settings.node_gpus:
        site["node_gpus"] = settings.node_gpus
    if settings.rollout:
        site["rollout"] = {"users": dict.fromkeys(settings.rollout.users, True), "groups": settings.rollout.groups}
    if site_filter and loadable(site_filter).strip():
        site["chained_source"] = loadable(site_filter)
    return site


def _has_lua_rule(settings: Settings) -> bool:
    return any(not rule.condition for rule in settings.rules)


def _option_forms(settings: Settings, release: Release) -> str:
    named = {f"rule {quoted(rule.name)}": rule.options for rule in settings.rules}
    named |= {f"defaults[{index}]": dict(entry.options) for index, entry in enumerate(settings.defaults, start=1)}
    for place, options in named.items():
        if lacking := [name for name in options if not settable.is_in_release(name, release)]:
            raise PolicyError(f"{place}: Slurm {release} has no --{lacking[0]}; take it out")
        for name, value in options.items():
            if isinstance(value, str) and not settable.may_be_set(name, value, release):
                fix = f"write it like {settable.OPTIONS[name].example}"
                raise PolicyError(f"{place}: Slurm {release} refuses {quoted(value)} for --{name}; {fix}")
    wanted = {name for options in named.values() for name in options}
    if _has_lua_rule(settings):
        wanted = {name for name in settable.OPTIONS if settable.is_in_release(name, release)}
    return settable.option_forms(sorted(wanted), release)


def _modules(settings: Settings, release: Release) -> dict[str, str]:
    """Return the Lua modules that these settings can call on. Even as text, each costs every submission a little."""
    names = ["process", "job"]
    if settings.overlap != "off":
        names += ["nested", "shape", "ranges", "values", "lists"]
    if settings.overlap == "whole-job":
        names += ["smaller_than_job", "values"]
    if settings.defaults or settings.rules:
        names += ["facts", "shape", "ranges", "values", "lists"]
    if settings.defaults or _has_lua_rule(settings) or any(rule.options for rule in settings.rules):
        names += ["changes", "later_components"]
    if settings.rules:
        names += ["site_rules", "expressions", "arithmetic", "actions"]
    if _has_lua_rule(settings):
        names.append("lua_rules")
    if settings.rules or settings.rollout:
        names.append("user")
    modules = {name: lua_source(name) for name in names}
    forms = _option_forms(settings, release)
    return modules | {"option_forms": forms} if settings.defaults or settings.rules else modules


def _compact(source: str) -> str:
    """Strip our Lua of comment lines and indentation, which every submission would read. Lines keep their numbers."""
    return re.sub(r"^ *(--.*)?", "", source, flags=re.M)


def _rule(rule: Rule) -> str:
    commands = "JOBS" if rule.commands == settable.JOBS else lua_value(dict.fromkeys(rule.commands, True))
    fields = [f"name = {lua_value(rule.name)}", f"level = {lua_value(rule.level)}", f"commands = {commands}"]
    fields += [f"{key} = true" for key in ("skippable", "is_sites") if getattr(rule, key)]
    if rule.condition:
        fields.append(f"when = function(job, x) return {rule.condition} end")
    fields.append(f"source = {lua_code(rule.source if rule.is_sites else _compact(rule.source))}")
    return f"rules[#rules + 1] = {{ {', '.join(fields)} }}"


def render(settings: Settings, release: Release, site_filter: bytes | None = None) -> str:
    settings = for_users(settings)
    stamp = {"format": 1, "slurm": release, "config": settings.origin}
    parts = [
        f"{STAMP}{json.dumps(stamp)}\n-- Written by `slurmkit policy`. Change the settings and install again.",
        f"local site = {lua_value(_site(settings, release, site_filter))}",
        f"local rules, sources, JOBS = {{}}, {{}}, {lua_value(dict.fromkeys(settable.JOBS, True))}",
        *(f"sources.{name} = {lua_code(_compact(source))}" for name, source in _modules(settings, release).items()),
        *map(_rule, active_rules(settings, release)),
        f"local function load_hooks(...)\n{_compact(lua_source('hooks'))}end",
        f"{LAST_LINE}site, rules, sources)",
    ]
    return "\n\n".join(parts) + "\n"
