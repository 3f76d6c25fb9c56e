"""A rule of the filter: built in, or the site's in Lua, or the site's as a [[rules]] table. All end as one form."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from slurmkit.escaping import quoted
from slurmkit.notation.options import all_option_names
from slurmkit.notation.releases import NEWEST, Release
from slurmkit.site import SOURCES, PolicyError
from slurmkit.site.config import settable
from slurmkit.site.config.expressions import compile_condition, compile_first_part, compile_template, split_template
from slurmkit.site.config.tables import TOP_KEYS, Table, nearest
from slurmkit.site.config.vocabulary import FACTS, Mentions, Scope, no_such_option
from slurmkit.site.sandbox import LUA_VERSIONS, LuaError, Sandbox, lua_value

WARN, REFUSE, CHANGE = "warn", "refuse", "change"
_NAME = (r"(?!(all|spank)$)[A-Za-z][A-Za-z0-9_-]{0,63}", 'a word, such as "gpu_jobs", other than "all" and "spank"')
_CHANGES = ("set", "append", "default")
_KEYS = ("name", "command", "when", *_CHANGES, "warn", "refuse", "fix", "accept", "unknown", "log", "skippable", "lua")
_KEYS_IN_LUA = ("name", "level", "commands", "releases", "unknown", "log", "skippable", "run")
APPENDABLE = ("constraint", "exclude", "gres", "licenses")
# What a rule in Lua does not have in the controller. See lua/isolation.lua.
_OF_THE_CLIENT = re.compile(
    r"(?<![\w.:])(?:(?:io|slurm|debug|package|coroutine|utf8|_G)\s*[.[]|os\s*\.(?!date|time)"
    r"""|(?:require|dofile|load(?:file|string)?|print|raw(?:get|set|equal)|getmetatable|xpcall)\s*[("'])"""
)
# One of these, in place of each {expression}, must give a value that the option can have.
_SAMPLES = ("1", "name")


@dataclass(frozen=True)
class Rule:
    name: str
    level: str
    commands: tuple[str, ...]
    source: str
    """Lua that returns a table with the function `run`."""
    skippable: bool = True
    is_sites: bool = False
    condition: str | None = None
    """Of a [[rules]] table, as a Lua expression. `run` is called only if it holds."""
    first_part: str | None = None
    """A part of the condition that must hold, and is quicker to try."""
    quirk: str | None = None
    since: str = "00.00"
    before: str = "99.99"
    options: dict[str, str | bool | None] = field(default_factory=dict)
    """What a [[rules]] table sets. None is a computed value."""
    mentions: Mentions = field(default_factory=Mentions)
    insists_on: tuple[str, ...] = ()
    """The options of its `set` and `append`."""
    accepts: bool = False
    refuses_unknown: bool = False
    logs: bool = False
    needs_client: bool = False
    """It is in Lua and reads files or variables, so it stays in the cli_filter."""

    @property
    def is_a_limit(self) -> bool:
        """Whether it keeps a job from having what the user asked for."""
        return self.level == REFUSE or bool(self.insists_on)

    def is_for(self, release: Release) -> bool:
        return release.quirks()[self.quirk] if self.quirk else release.is_within(self.since, self.before)


def _name(table: Table) -> str:
    if not isinstance(table.values.get("name"), str):
        raise PolicyError(f"{table.prefix}name is missing; it must be {_NAME[1]}")
    return table.names("name", *_NAME)[0]


def _releases(table: Table) -> dict[str, Any]:
    """Read the releases that a rule is for.

    A built-in rule names a quirk, and a site's gives the first release, or the first that it is not for.
    """
    if isinstance(table.values.get("releases"), str):
        return {"quirk": table.choice("releases", *NEWEST.quirks())}
    bounds = Table(table.values.get("releases") or {}, f"{table.prefix}releases.", ("since", "before"))
    return {key: bounds.names(key, r"\d\d\.\d\d", 'like "24.11"')[0] for key in bounds.values}


def _code_of(source: str) -> str:
    return re.sub(r"^[ \t]*--.*", "", source, flags=re.M)


def _calls(method: str, code: str) -> set[str]:
    """Return the texts that a rule in Lua gives one of the job's methods."""
    return set(re.findall(rf"""\b(?:{method})\s*\(?\s*["']([^"'\n\0]+)["']""", code))


def _mentions_in_lua(code: str) -> Mentions:
    texts = re.findall(r"""\.(\w+)\s*[=~]=\s*["']([^"'\n\0]+)["']""", code)
    return Mentions(
        groups=_calls("in_group", code),
        facts={*re.findall(r"\.(\w+)", code), *_calls("range", code)} & FACTS.keys(),
        options=_calls("given|option", code),
        option_values=_calls("option", code),
        texts={(fact, text) for fact, text in texts if fact in FACTS},
        numbers={float(number) for number in re.findall(r"\b\d{1,9}\b", code)},
    )


def _common(table: Table) -> dict[str, Any]:
    """Read the keys that a rule has both in the settings and in Lua."""
    return {
        "skippable": table.switch("skippable", False),
        "refuses_unknown": table.choice("unknown", "accept", REFUSE) == REFUSE,
        "logs": table.switch("log", False),
    }


def read_lua_rule(source: str, file_name: str, sandbox: Sandbox) -> Rule:
    try:
        returned = sandbox.to_python(sandbox.call(sandbox.compile(source, file_name)))
    except LuaError as error:
        raise PolicyError(
            f"{error} (in Lua {sandbox.version}; a rule must suit 5.1 to 5.4, as Slurm may have any)"
        ) from None
    if not isinstance(returned, dict) or not callable(returned.get("run")) or "level" not in returned:
        raise PolicyError(
            f'{file_name} must end with: return {{ name = "...", level = "warn", run = function(job) ... end }}'
        )
    table = Table(returned, f"{file_name}: ", _KEYS_IN_LUA)
    code = _code_of(source)
    return Rule(
        name=_name(table),
        level=table.choice("level", WARN, REFUSE, CHANGE),
        commands=table.commands("commands", also=[settable.UPDATE]),
        source=source,
        mentions=_mentions_in_lua(code),
        insists_on=tuple(sorted(_calls("set|append", code))),
        needs_client=bool(_OF_THE_CLIENT.search(code)),
        **_common(table),
        **_releases(table),
    )


@functools.cache
def built_in_rules() -> tuple[Rule, ...]:
    """Load the built-in rules, in their files' order: warnings judge the user's request before any rule changes it."""
    sandbox, paths = Sandbox(), sorted((SOURCES / "lua/rules").glob("*.lua"))
    rules = [read_lua_rule(path.read_text(encoding="utf-8"), path.name, sandbox) for path in paths]
    return tuple(replace(rule, skippable=True) for rule in rules)


def _value(table: Table, name: str, scope: Scope) -> tuple[str | bool | None, str]:
    """Return the value if it is fixed, and Lua that gives it."""
    text, place = table.values[name], f"{table.prefix}{name}"
    pieces = split_template(text, place) if isinstance(text, str) else []
    if all(isinstance(piece, str) for piece in pieces):
        fixed = {name: "".join(map(str, pieces))} if pieces else {name: text}
        value = Table(fixed, table.prefix, fixed).option(name)
        return value, lua_value(value)
    lua = f"actions.value({compile_template(text, place, scope)})"
    trials = ("".join(piece if isinstance(piece, str) else sample for piece in pieces) for sample in _SAMPLES)
    if len(pieces) > 1 and not any(settable.may_be_computed(name, trial) for trial in trials):
        raise table.wrong(name, text, f"like {settable.OPTIONS[name].example} once it is filled in")
    return None, lua


def _commands(table: Table, mentions: Mentions) -> tuple[str, ...]:
    named = [command for command in (settable.STEP, settable.UPDATE) if command in mentions.commands]
    commands = table.commands("command", (*settable.JOBS, *named), also=[settable.UPDATE])
    if not commands:
        raise table.wrong("command", [], "at least one command")
    return commands


def _level(table: Table) -> str:
    actions = [key for key in (REFUSE, WARN, *_CHANGES) if table.values.get(key, {}) != {}]
    actions += ["accept"] if table.switch("accept", False) else []
    if not actions and not table.switch("log", False):
        raise PolicyError(f"{table.prefix}it does nothing; give it default, set, append, warn, refuse, accept or log")
    if REFUSE in actions and len(actions) > 1:
        raise PolicyError(f"{table.prefix}refuse cannot go with {actions[1]}; make two rules")
    level = next((key for key in (REFUSE, WARN) if key in actions), CHANGE)
    if "fix" in table.values and level == CHANGE:
        raise PolicyError(f"{table.prefix}fix needs a message beside it; add warn or refuse")
    return level


def _rule_from_table(table: Table, constants: Mapping[str, Any]) -> Rule:
    name, scope = _name(table), Scope(constants, Mentions())
    when = str(table.values["when"]) if isinstance(table.values.get("when"), bool) else table.text("when")
    condition = compile_condition(when or "true", f"{table.prefix}when", scope)
    level, commands = _level(table), _commands(table, scope.mentions)
    messages, values = [], []
    for key in (REFUSE if level == REFUSE else WARN, "fix"):
        text = " ".join((table.text(key) or "").split())  # a message is one line
        messages.append(f"actions.message({compile_template(text, table.prefix + key, scope)})" if text else "nil")

    options: dict[str, str | bool | None] = {}
    changes = []
    if commands == (settable.UPDATE,) and "default" in table.values:
        raise PolicyError(f"{table.prefix}an update gets no defaults; write set in place of default")
    takers = {"sbatch" if command == settable.UPDATE else command for command in commands}
    for key in _CHANGES:
        wanted = table.table(key, APPENDABLE if key == "append" else settable.OPTIONS)
        for option in wanted.values:
            if option in options:
                raise PolicyError(f"{table.prefix}{option} is in two of set, append and default; keep one of them")
            if not takers & set(settable.OPTIONS[option].commands):
                raise wanted.not_for(option, commands[0])
            wanted.refuse_rivals(option, options)
            options[option], lua = _value(wanted, option, scope)
            change = {"name": option, "overrides": key != "default", "is_computed": options[option] is None}
            changes.append(change | ({"appends": True} if key == "append" else {}))
            values.append(lua)
    source = f"""local use = ...
local x, actions = use("expressions"), use("actions")
local function run(job)
  local message, fix = {", ".join(messages)}
  job.unknown = {{}}
  actions.change(job, {lua_value(changes)}, {{ {", ".join(values)} }})
  return message, fix
end
return {{ run = run }}
"""
    return Rule(
        name,
        level,
        commands,
        source,
        condition=condition,
        first_part=compile_first_part(when or "true", f"{table.prefix}when", scope),
        options=options,
        mentions=scope.mentions,
        insists_on=tuple(str(change["name"]) for change in changes if change["overrides"]),
        accepts=table.switch("accept", False),
        **_common(table),
    )


def _check_option_names(source: str, file_name: str) -> None:
    """Raise if a rule misspells an option, since `not job:given("tiem")` would hold for every job."""
    code = _code_of(source)
    for found in re.finditer(r"""\bjob:(given|option|default|set|append)\s*\(\s*["']([^"'\n]*)["']\s*[,)]""", code):
        place, name = f"{file_name}:{code.count(chr(10), 0, found.start()) + 1}", found[2]
        if name not in all_option_names():
            raise PolicyError(f"{place}: {no_such_option(name)}")
        if found[1] == "append" and name not in APPENDABLE:
            raise PolicyError(f"{place}: a rule cannot append to --{name}, but only to {', '.join(APPENDABLE)}")
        if found[1] in ("default", "set") and name not in settable.OPTIONS:
            raise PolicyError(f'{place}: a rule cannot set --{name}; did you mean "{nearest(name, settable.OPTIONS)}"?')


def read_site_rule(value: object, position: str, read_file: Callable[[str], str], constants: Mapping[str, Any]) -> Rule:
    """Read one [[rules]] table. `read_file` gives a file that it names, and `constants` is [values]."""
    name = value.get("name") if isinstance(value, dict) else None
    table = Table(value, f"rule {quoted(name)}: " if isinstance(name, str) else f"{position}: ", _KEYS, TOP_KEYS)
    if not (file_name := table.text("lua")):
        return replace(_rule_from_table(table, constants), is_sites=True)
    if others := sorted(set(table.values) - {"lua"}):
        raise PolicyError(f"{table.prefix}{others[0]} cannot go with lua; the file itself says all about its rule")
    source = read_file(file_name)
    _check_option_names(source, file_name)
    rules = [read_lua_rule(source, file_name, Sandbox(version)) for version in LUA_VERSIONS]
    return replace(rules[0], is_sites=True)
