"""Settings and rules joined into one cli_filter.lua. A configless cluster ships only that file to its nodes."""

from __future__ import annotations

import codecs
import json
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from slurmkit.notation.launchers import MPI_DAEMONS
from slurmkit.notation.option_table import TASK_COUNT_OPTIONS
from slurmkit.notation.options import spellings
from slurmkit.notation.releases import Release
from slurmkit.notation.srun_variables import variables_of
from slurmkit.site import SOURCES, defaults
from slurmkit.site.settings import Settings

STAMP = "-- slurmkit policy "
_WORDS_OF_LUA = "and break do else elseif end false for function goto if in local nil not or repeat return then true"
_RESERVED = frozenset(f"{_WORDS_OF_LUA} until while".split())


_RUNS_FOR = {
    **dict.fromkeys(("cpus_without_ntasks", "inherited_variables", "mem_per_gpu"), defaults.JOBS),
    **dict.fromkeys(("blocking_helper", "gres_none", "cpus_per_task"), ("step",)),
    "overlap": ("srun", "step"),
}


_HARMFUL_TO_INHERIT = """mem mem-per-gpu ntasks-per-node ntasks-per-gpu tres-per-task threads-per-core cpus-per-gpu gpus
    gpus-per-node gpus-per-task""".split()
_ALSO_SET_BY = {"tres-per-task": ("cpus-per-task", "gpus-per-task")}


class Chained(NamedTuple):
    """The site's own filter."""

    path: Path
    source: bytes


def lua_string(data: bytes) -> str:
    plain = {ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\\n"}
    return '"' + "".join(plain.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03}") for b in data) + '"'


def lua_value(value: object, indent: str = "") -> str:
    if isinstance(value, (bool, int)):
        return str(value).lower()
    if isinstance(value, (str, bytes)):
        return lua_string(value.encode(errors="surrogateescape") if isinstance(value, str) else value)
    if isinstance(value, dict):
        items = [f"{_lua_key(key)} = {lua_value(item, indent + '  ')}" for key, item in value.items()]
    else:
        assert isinstance(value, (list, tuple))
        items = [lua_value(item, indent + "  ") for item in value]
    if len(line := ", ".join(items)) < 100:
        return f"{{ {line} }}" if items else "{}"
    return "{\n" + "".join(f"{indent}  {item},\n" for item in items) + indent + "}"


def _lua_key(key: str) -> str:
    return key if re.fullmatch(r"[a-z_]+", key) and key not in _RESERVED else f"[{lua_value(key)}]"


def active_rules(settings: Settings, release: Release) -> dict[str, str]:
    """{name: level} in running order. Warnings judge what the user asked for, before a step's options change."""
    for_release = {
        "mem_per_gpu": release.mem_per_gpu_sets_no_limit,
        "blocking_helper": release.overlap_shares_only_cpus,
    }
    rules = {"defaults": "default"} if settings.defaults else {}
    rules |= {
        name: level for name, level in settings.warnings.items() if level != "off" and for_release.get(name, True)
    }
    changes = {
        "overlap": settings.overlap != "off",
        "gres_none": settings.gres_none != "off",
        "cpus_per_task": settings.cpus_per_task and release.srun_ignores_job_cpus_per_task,
    }
    return rules | {name: "default" for name, active in changes.items() if active}


def _default_partitions(settings: Settings) -> dict[str, str]:
    """Where a job that names no partition goes: the site's default for that command, or else Slurm's."""
    found = dict.fromkeys(defaults.JOBS, settings.default_partition) if settings.default_partition else {}
    for entry in reversed(settings.defaults):
        if not entry.partitions and (partition := entry.options.get("partition")):
            found |= dict.fromkeys(entry.commands, str(partition))
    return found


def _inherited() -> list[list[str]]:
    """Each variable that harms a new job, followed by the options that would give that job a value of its own."""
    return [
        [variable, *spellings(option), *_ALSO_SET_BY.get(option, ())]
        for option in _HARMFUL_TO_INHERIT
        for variable in variables_of(option)
    ]


def _site(settings: Settings, release: Release, chained: Chained | None) -> dict[str, object]:
    entries = [
        {
            "commands": dict.fromkeys(entry.commands, True),
            **({"partitions": dict.fromkeys(entry.partitions, True)} if entry.partitions else {}),
            "options": [
                {"name": name, "value": value, "yields_to": defaults.yields_to(name)}
                for name, value in entry.options.items()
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
        "default_partition": _default_partitions(settings),
        "defaults": entries,
    }
    if chained:
        # Lua skips a BOM and a #! line in a file, but not in a string.
        source = re.sub(rb"\A#.*", b"", chained.source.removeprefix(codecs.BOM_UTF8))
        site |= {"chained_path": str(chained.path), "chained_source": source}
    return site


def _source(name: str) -> str:
    return textwrap.indent((SOURCES / "lua" / f"{name}.lua").read_text(encoding="utf-8"), "  ")


def _function(name: str) -> str:
    return f"function(...)\n{_source(name)}end"


def _rule(name: str, level: str) -> str:
    runs_for = lua_value(dict.fromkeys(_RUNS_FOR.get(name, (*defaults.JOBS, "step")), True))
    heading = f'name = "{name}", level = "{level}", runs_for = {runs_for}'
    return f"rules[#rules + 1] = {{ {heading}, source = [==[\n{_source(f'rules/{name}')}]==] }}"


def render(settings: Settings, release: Release, chained: Chained | None = None) -> str:
    stamp = {"format": 1, "slurm": release, "config": settings.path and str(settings.path)}
    parts = [
        f"{STAMP}{json.dumps(stamp)}\n-- Written by `slurmkit policy`. Change the settings and install again.",
        f"local site = {lua_value(_site(settings, release, chained))}",
    ]
    if settings.overlap == "whole-job":
        parts.append(f"site.smaller_than_job = ({_function('smaller_than_job')})()")
    parts += [
        f"local load_process = {_function('process')}",
        f"local load_request = {_function('request')}",
        "local rules = {}",
        *(_rule(name, level) for name, level in active_rules(settings, release).items()),
        f"local load_hooks = {_function('hooks')}",
        "return load_hooks(site, rules, load_process, load_request)",
    ]
    return "\n\n".join(parts) + "\n"


def read_stamp(lua: bytes) -> dict[str, Any] | None:
    """What a filter says about itself, or None if slurmkit did not write it. An editor may have added lines."""
    found = re.search(rb"^(?:\xef\xbb\xbf)?" + re.escape(STAMP.encode()) + rb"(\{.*)", lua, re.M)
    if not found:
        return None
    try:
        return dict(json.loads(found[1]))
    except ValueError:
        return {}
