"""The plugin's line in plugstack.conf, which carries its settings."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from slurmkit.host.users import user_id
from slurmkit.notation import whole_number
from slurmkit.site import PolicyError, files
from slurmkit.site.config.settings import PluginSettings, Rollout, Settings
from slurmkit.site.plugin.build import NAME
from slurmkit.site.users import group_id, ids_of
from slurmkit.slurm.conf import SlurmConf, plugstack_lines

_LONGEST_LINE = 4000  # Slurm reads at most 4096 bytes of one
_OUR_LINE = re.compile(rf"[ \t]*(optional|required)[ \t]+(\S*{re.escape(NAME)})(?=\s|$).*")


@dataclass(frozen=True)
class Line:
    text: str
    is_required: bool
    plugin: str
    """An absolute path, or a bare name that each release looks for in its own PluginDir."""
    arguments: dict[str, str]

    def _items(self, key: str) -> list[str]:
        return list(filter(None, self.arguments.get(key, "").split(",")))

    def ids(self, key: str) -> dict[str, int]:
        """Return the ids in `users` or `groups`.

        The plugin goes by them, so that it need not ask LDAP for each task.
        """
        pairs = (item.partition(":") for item in self._items(key))
        return {_unquoted(name): int(number) for name, _, number in pairs if whole_number(number) is not None}

    def settings(self) -> Settings:
        least = whole_number(self.arguments.get("min_python_cpu_count", "")) or PluginSettings().min_python_cpu_count
        names = [tuple(_unquoted(item.partition(":")[0]) for item in self._items(key)) for key in Rollout._fields]
        variables, thread_variables = (tuple(self._items(key)) for key in ("variables", "thread_variables"))
        return Settings(
            spank=PluginSettings(variables, thread_variables, least, self.arguments.get("report") == "yes"),
            rollout=Rollout(*names) if any(names) else None,
            origin=_unquoted(self.arguments.get("config", "")) or None,
        )


def _quoted(text: str) -> str:
    return quote(text, safe="/@+", errors="surrogateescape")


def _unquoted(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def line_for(plugin: str, settings: Settings, before: Line | None) -> str:
    """Write the plugin's line. As `optional`, a plugin that is missing or stale on some node fails no job there."""
    least = settings.spank.min_python_cpu_count
    arguments = {
        "variables": ",".join(settings.spank.variables),
        "thread_variables": ",".join(settings.spank.thread_variables),
        "min_python_cpu_count": "" if least == PluginSettings().min_python_cpu_count else str(least),
        "report": "yes" if settings.spank.report else "",
    }
    for key, names, look_up in zip(Rollout._fields, settings.rollout or (), (user_id, group_id)):
        ids = ids_of(names, look_up, before.ids(key) if before else {})
        arguments[key] = ",".join(f"{_quoted(name)}:{ids.get(name, '')}" for name in names)
    arguments["config"] = _quoted(settings.origin or "")
    line = " ".join(["optional", plugin, *(f"{key}={value}" for key, value in arguments.items() if value)])
    if len(line) > _LONGEST_LINE:
        fix = "list fewer variables, or name a group in [rollout] in place of its users"
        raise PolicyError(
            f"the plugin's line would have over {_LONGEST_LINE} characters, which Slurm cannot read; {fix}"
        )
    return line


def path_of(conf: SlurmConf) -> Path:
    return conf.on_disk(conf.value("PlugStackConfig") or "plugstack.conf")


def registered(conf: SlurmConf) -> Line | None:
    if not (found := next(filter(None, map(_OUR_LINE.fullmatch, plugstack_lines(path_of(conf), conf.root))), None)):
        return None
    pairs = (word.partition("=") for word in found[0].split()[2:])
    return Line(found[0], found[1] == "required", found[2], {key: value for key, _, value in pairs})


def with_line(conf: SlurmConf, line: str | None) -> bytes | None:
    """Return plugstack.conf with `line` in place of ours, or without ours. None if it is so already."""
    path = path_of(conf)
    old = os.fsdecode(files.read_if_there(path) or b"")
    lines = old.splitlines(keepends=True)
    ours = [index for index, text in enumerate(lines) if _OUR_LINE.match(text)]
    if not ours and (elsewhere := registered(conf)):
        if elsewhere.text == line:
            return None
        instead = f"change that line to `{line}`, or take it out" if line else "take that line out"
        raise PolicyError(f"a file that {path} includes registers the plugin; {instead}, and run this again")
    kept = [text if text.endswith("\n") else text + "\n" for index, text in enumerate(lines) if index not in ours]
    kept.insert(ours[0] if ours else len(kept), f"{line}\n" if line else "")
    new = "".join(kept)
    return None if new.rstrip("\n") == old.rstrip("\n") else os.fsencode(new)


def rewrite(conf: SlurmConf, data: bytes) -> list[str]:
    path = path_of(conf).resolve()
    done = [f"kept the previous {path.name} as {files.back_up(path)}"] if files.read_if_there(path) else []
    files.replace(path, data)
    return done
