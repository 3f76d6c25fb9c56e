"""Settings and rules joined into cli_filter.lua and job_submit.lua.

Each is one whole file, since a configless cluster ships only the former to its nodes.
"""

from __future__ import annotations

import codecs
import hashlib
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
from slurmkit.site.config.rules import Rule, built_in_rules
from slurmkit.site.config.settings import Settings, for_users
from slurmkit.site.config.values import for_lua
from slurmkit.site.config.vocabulary import FACTS, FROM_THE_CLUSTER
from slurmkit.site.sandbox import lua_code, lua_source, lua_value, to_bytes
from slurmkit.site.users import group_id, ids_of, members_of

STAMP = "-- slurmkit policy "
LAST_LINE = "return load_hooks("  # how it begins, in every release of slurmkit
PROBE = "slurmkit-policy-check"  # the comment of a test-only job, to which job_submit.lua answers with its digest
DEFAULTS = "defaults"  # the built-in rule that applies [[defaults]]
_SWITCHES = ("skippable", "is_sites", "accepts", "refuses_unknown", "logs", "needs_client")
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


def _site(settings: Settings, release: Release, own_file: bytes | None) -> dict[str, object]:
    """Return what both files know of the site. `own_file` is the Lua that the site had in that place."""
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
    cluster = {"partitions": {}, **settings.cluster}
    site: dict[str, object] = {
        "quirks": {name: True for name, applies in release.quirks().items() if applies},
        "mpi_daemons": dict.fromkeys(MPI_DAEMONS, True),
        "default_partition": default_partitions(replace(settings, default_partition=None)),
        "slurms_default_partition": settings.default_partition or cluster.get("default_partition", False),
        "cluster": _in_order(cluster),
        "defaults": entries,
        "values": for_lua(settings.values),
        "facts": dict.fromkeys(FACTS, True) if _has_lua_rule(settings) else {},
        "group_ids": {
            name: str(number) for name, number in ids_of(settings.groups(), group_id, settings.group_ids).items()
        },
    }
    if settings.enforce:
        site["probe"] = PROBE
    if settings.node_gpus:
        site["node_gpus"] = settings.node_gpus
    if settings.rollout:
        site["rollout"] = {"users": dict.fromkeys(settings.rollout.users, True), "groups": settings.rollout.groups}
    if own_file and loadable(own_file).strip():
        site["chained_source"] = loadable(own_file)
    return site


def _in_order(value: object) -> object:
    """Sort the keys of tables, which lose their order when they are read back from Lua."""
    return {key: _in_order(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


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
    wanted |= {"time-min"} if "time" in wanted else set()  # which a new limit may lower
    if "constraint" in wanted and settable.is_in_release("prefer", release):
        wanted.add("prefer")  # which must have the same features
    wanted |= {"partition", "qos"} if settings.rules else set()  # of which a rule may drop some
    if _has_lua_rule(settings):
        wanted = {name for name in settable.OPTIONS if settable.is_in_release(name, release)}
    return settable.option_forms(sorted(wanted), release)


def _modules_of_rules(settings: Settings) -> list[str]:
    """Return the Lua modules that the site's rules and defaults can call on."""
    names = []
    if settings.defaults or settings.rules:
        names += ["facts", "implied", "shape", "ranges", "values", "lists", "changes", "conflicts", "appending"]
    if settings.rules:
        names += ["site_rules", "choices", "expressions", "arithmetic", "actions"]
    return [*names, "lua_rules"] if _has_lua_rule(settings) else names


def _modules_of_filter(settings: Settings) -> list[str]:
    """Even as text, each module costs every submission a little, so the filter has only those that it needs."""
    names = ["process", "job", *_modules_of_rules(settings)]
    if settings.overlap != "off":
        names += ["nested", "shape", "ranges", "values", "lists"]
    if settings.overlap == "whole-job":
        names += ["smaller_than_job", "values"]
    if settings.defaults or settings.rules:
        names.append("later_components")
    if settings.rules or settings.rollout:
        names.append("user")
    return [*names, "hand_over", "note", "facts", "values", "later_components"] if settings.enforce else names


def _compact(source: str) -> str:
    """Strip our Lua of comment lines and indentation, which every submission would read. Lines keep their numbers."""
    return re.sub(r"^ *(--.*)?", "", source, flags=re.M)


def _rule(rule: Rule, hooks: str) -> str:
    commands = "JOBS" if rule.commands == settable.JOBS else lua_value(dict.fromkeys(rule.commands, True))
    fields = [f"name = {lua_value(rule.name)}", f"level = {lua_value(rule.level)}", f"commands = {commands}"]
    fields += [f"{key} = true" for key in _SWITCHES if getattr(rule, key)]
    if rule.options:
        fields.append("sets_options = true")
    if "partition" in rule.options and "partition" not in rule.insists_on:
        fields.append("routes = true")
    if rule.is_sites and (not rule.condition or rule.mentions.facts & {*FROM_THE_CLUSTER, "qos"}):
        fields.append("reads_choice = true")
    if rule.insists_on:
        fields.append(f"insists_on = {lua_value(dict.fromkeys(rule.insists_on, True))}")
    if rule.condition:
        fields.append(f"when = function(job, x) return {rule.condition} end")
    if rule.first_part and hooks == "controller":  # the filter runs once, and would take longer to compile it
        fields.append(f"needs = function(job, x) return {rule.first_part} end")
    fields.append(f"source = {lua_code(rule.source if rule.is_sites else _compact(rule.source))}")
    return f"rules[#rules + 1] = {{ {', '.join(fields)} }}"


def _body(settings: Settings, release: Release, site: object, modules: list[str], rules: list[Rule], hooks: str) -> str:
    sources = {name: lua_source(name) for name in modules} | {"option_forms": _option_forms(settings, release)}
    parts = [
        f"local site = {lua_value(site)}",
        f"local rules, sources, JOBS = {{}}, {{}}, {lua_value(dict.fromkeys(settable.JOBS, True))}",
        *(f"sources.{name} = {lua_code(_compact(source))}" for name, source in sources.items()),
        *(_rule(rule, hooks) for rule in rules),
        f"local function load_engine(...)\n{_compact(lua_source('engine'))}end",
        f"local function load_hooks(...)\n{_compact(lua_source(hooks))}end",
    ]
    return "\n\n".join(parts) + "\n"


def _file(stamp: dict[str, object], body: str) -> str:
    first_lines = f"{STAMP}{json.dumps(stamp)}\n-- Written by `slurmkit policy`. Change the settings and install again."
    return f"{first_lines}\n\n{body}\n{LAST_LINE}site, load_engine(site, rules, sources))\n"


def _digest(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()[:12]


def digest_of_settings(settings: Settings, release: Release) -> str:
    """Return how the digest of a job_submit.lua with these settings begins."""
    public = for_users(settings)
    return _digest(repr((public.text, sorted(public.files.items()), release)))


def render(settings: Settings, release: Release, site_filter: bytes | None = None) -> str:
    """Return cli_filter.lua."""
    settings = for_users(settings)
    site = _site(settings, release, site_filter) | {
        "task_count_options": spellings(*TASK_COUNT_OPTIONS),
        "inherited": _inherited(),
        "overlap": settings.overlap,
        "gres_none": settings.gres_none,
        "helpers": settings.helpers,
        "settings": {"text": settings.text, "files": settings.files},
    }
    if settings.enforce:
        asked = sorted({name for rule in settings.rules for name in rule.mentions.option_values})
        site["enforce"] = {"asked": dict.fromkeys(asked, True), "runs_sites_script": settings.has_sites_job_submit}
    body = _body(settings, release, site, _modules_of_filter(settings), active_rules(settings, release), "hooks")
    return _file({"format": 1, "slurm": release, "config": settings.origin}, body)


def rules_of_controller(settings: Settings, release: Release) -> list[Rule]:
    return [
        rule
        for rule in active_rules(settings, release)
        if (rule.is_sites or rule.name == DEFAULTS) and rule.commands != (settable.STEP,) and not rule.needs_client
    ]


def render_job_submit(settings: Settings, release: Release, sites_own: bytes | None = None) -> str:
    """Return job_submit.lua."""
    public = for_users(settings)
    members = {name: dict.fromkeys(users, True) for name, users in members_of(public.groups()).items()}
    site = _site(public, release, sites_own) | {"members": members}
    if not _has_lua_rule(public):  # which may ask for any
        named = {name for rule in public.rules for name in rule.mentions.options}
        site["named_options"] = dict.fromkeys(sorted(named), True)
    modules = ["process", "job", "note", "fields", "request", "update", "write_back", "stale_counts", "isolation"]
    modules += ["facts", "values", "ranges", *_modules_of_rules(public)]
    body = _body(public, release, site, modules, rules_of_controller(public, release), "controller")
    digest = f"{digest_of_settings(settings, release)}-{_digest(body)}"
    return _file({"format": 1, "slurm": release, "digest": digest}, f"{body}\nsite.digest = {lua_value(digest)}\n")


def render_rules(settings: Settings, release: Release) -> tuple[bytes, bytes | None]:
    """Return the filter, and job_submit.lua if the settings have one, both without the site's own Lua."""
    alone = replace(settings, has_sites_job_submit=False)
    return render(alone, release).encode(), render_job_submit(alone, release).encode() if alone.enforce else None
