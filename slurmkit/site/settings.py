"""The site's slurmkit.toml, checked whole before anything is rendered from it."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slurmkit.escaping import quoted
from slurmkit.site import PolicyError, defaults
from slurmkit.textfile import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
HELPERS = ("tensorboard", "visdom", "optuna-dashboard", "snakeviz", "http.server", "dask-scheduler", "htop", "top")
WARNINGS = ("cpus_without_ntasks", "inherited_variables", "gres_none_with_gpus", "mem_per_gpu", "blocking_helper")
_VARIABLE = (r"(?!SLURM)[A-Za-z_][A-Za-z0-9_]{0,63}", 'a variable\'s name, such as "JULIA_CPU_THREADS"')
_PARTITION = (r"[^\s,]+", 'a partition\'s name, such as "gpu"')


@dataclass(frozen=True)
class Defaults:
    commands: tuple[str, ...]
    partitions: tuple[str, ...]
    options: dict[str, str | bool]


@dataclass(frozen=True)
class Settings:
    overlap: str = "helpers"
    gres_none: str = "helpers"
    cpus_per_task: bool = True
    helpers: tuple[str, ...] = HELPERS
    default_partition: str | None = None
    defaults: tuple[Defaults, ...] = ()
    warnings: dict[str, str] = field(default_factory=lambda: dict.fromkeys(WARNINGS, "warn"))
    spank_variables: tuple[str, ...] = ()
    spank_thread_variables: tuple[str, ...] = ()
    path: Path | None = None


def _nearest(word: str, choices: Collection[str]) -> str:
    return difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0)[0]


class _Table:
    """A TOML table whose errors name the key in full."""

    def __init__(self, value: object, name: str, keys: Collection[str], elsewhere: Collection[str] = ()) -> None:
        if not isinstance(value, dict):
            raise PolicyError(f"{name} must be a table, not {quoted(value)}")
        self.values: Mapping[str, Any] = value
        self.prefix = f"{name}." if name else ""
        for key in sorted(set(value) - set(keys)):
            hint = f"did you mean {self.prefix}{_nearest(key, keys)}?"
            if key in elsewhere:
                hint = f"it belongs {'above the first [table]' if name else 'under [warnings]'}"
            raise PolicyError(f"unknown key {quoted(self.prefix + key)}; {hint}")

    def wrong(self, key: str, value: object, expected: str) -> PolicyError:
        return PolicyError(f"{self.prefix}{key} cannot be {quoted(value)}; it must be {expected}")

    def choice(self, key: str, *choices: str) -> str:
        value = self.values.get(key, choices[0])
        if value not in choices:
            hint = f'; did you mean "{_nearest(value, choices)}"?' if isinstance(value, str) else ""
            raise self.wrong(key, value, " or ".join(f'"{choice}"' for choice in choices) + hint)
        return str(value)

    def switch(self, key: str) -> bool:
        if not isinstance(value := self.values.get(key, True), bool):
            raise self.wrong(key, value, "true or false")
        return value

    def names(self, key: str, pattern: str, expected: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        """A list of names. One name by itself will do."""
        value = self.values.get(key, default)
        names = value if isinstance(value, (list, tuple)) else [value]
        for name in names:
            if not isinstance(name, str) or not re.fullmatch(pattern, name):
                raise self.wrong(key, name, expected)
        return tuple(dict.fromkeys(names))


def _option(table: _Table, name: str, commands: tuple[str, ...]) -> str | bool:
    value, option = table.values[name], defaults.OPTIONS[name]
    if wrong := [command for command in commands if command not in option.commands]:
        raise PolicyError(f"{table.prefix}{name} is not for {wrong[0]}; set command to {' or '.join(option.commands)}")
    if rival := sorted(defaults.rivals(name) & set(table.values)):
        raise PolicyError(f"{table.prefix}{name} cannot go with {rival[0]}; keep one of them")
    if option.pattern is None and value is True:
        return True
    if option.pattern and type(value) in (str, int) and re.fullmatch(option.pattern, str(value), re.A):
        return str(value)
    raise table.wrong(name, value, f"like {option.example}")


def _defaults(value: object, name: str) -> Defaults:
    entry = _Table(value, name, ("command", "partition", "options"))
    commands = entry.names("command", "sbatch|salloc|srun|step", '"sbatch", "salloc", "srun" or "step"', defaults.JOBS)
    partitions = entry.names("partition", *_PARTITION)
    options = _Table(entry.values.get("options", {}), f"{name}.options", defaults.OPTIONS)
    return Defaults(commands, partitions, {key: _option(options, key, commands) for key in options.values})


def parse_settings(text: str, path: Path | None = None) -> Settings:
    try:
        values = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PolicyError(f"this is not TOML: {error}") from None
    version = values.get("format", FORMAT)
    if type(version) is not int or version != FORMAT:
        raise PolicyError(f"format cannot be {quoted(version)}; this slurmkit reads format {FORMAT}")
    simple = ("format", "overlap", "gres_none", "cpus_per_task", "helpers", "default_partition")
    top = _Table(values, "", (*simple, "defaults", "warnings", "spank"), elsewhere=WARNINGS)
    warnings = _Table(values.get("warnings", {}), "warnings", WARNINGS, elsewhere=simple)
    spank = _Table(values.get("spank", {}), "spank", ("variables", "thread_variables"), elsewhere=simple)
    if not isinstance(entries := values.get("defaults", []), list):
        raise PolicyError("defaults must be a list of tables; write [[defaults]] with two pairs of brackets")
    if len(partition := top.names("default_partition", *_PARTITION)) > 1:
        raise top.wrong("default_partition", list(partition), "one name")
    return Settings(
        overlap=top.choice("overlap", "helpers", "whole-job", "all", "off"),
        gres_none=top.choice("gres_none", "helpers", "unrequested", "off"),
        cpus_per_task=top.switch("cpus_per_task"),
        helpers=top.names("helpers", r"[^/\x00*]*(\*[^/\x00*]*){0,2}(?<=.)", "a program's name with no path", HELPERS),
        default_partition=partition[0] if partition else None,
        defaults=tuple(_defaults(entry, f"defaults[{index}]") for index, entry in enumerate(entries, start=1)),
        warnings={name: warnings.choice(name, "warn", "refuse", "off") for name in WARNINGS},
        spank_variables=spank.names("variables", *_VARIABLE),
        spank_thread_variables=spank.names("thread_variables", *_VARIABLE),
        path=path,
    )


def load_settings(path: Path | None, conf_dir: Path | None = None) -> Settings:
    """From `path`, or else from slurmkit.toml beside slurm.conf, or else the built-in ones."""
    if not path and conf_dir and (conf_dir / "slurmkit.toml").exists():
        path = conf_dir / "slurmkit.toml"
    if not path:
        return Settings()
    text = read_text(path)
    try:
        return parse_settings(text, path.absolute())
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from None
