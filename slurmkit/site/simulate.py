"""Running a rendered filter with no cluster, in a Lua that stands in for Slurm's."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable, quoted
from slurmkit.findings import Finding
from slurmkit.notation.option_table import ALIASES
from slurmkit.notation.options import COMMANDS, CommandLine, all_option_names, parse_command_line
from slurmkit.notation.releases import Release
from slurmkit.notation.srun_variables import inherited_options
from slurmkit.site import SOURCES, PolicyError

LUA_VERSIONS = ("51", "52", "53", "54")
# How Slurm shows unset options to a site's own filter. The rest read as nil.
_UNSET = dict.fromkeys(("exact", "exclusive", "jobid", "overlap", "resv-ports", "hold", "interactive"), "unset")
_UNSET |= {"cpus-per-task": "0", "cpus-per-gpu": "0", "ntasks": "1", "nodes": "1-0", "ntasks-per-node": "-2"}


class Failure(NamedTuple):
    """A part of the filter that threw, and was skipped."""

    part: str  # rule, policy, site_filter or site_filter_load
    message: str


@dataclass
class Outcome:
    added: list[dict[str, str]] = field(default_factory=list)
    """The options that the filter set, for each component."""
    messages: list[str] = field(default_factory=list)
    """What the user would see."""
    refused: bool = False
    findings: list[Finding] = field(default_factory=list)
    """Its warnings and refusals. `kind` is the rule's name."""
    failures: list[Failure] = field(default_factory=list)


def _from_variables(line: CommandLine, environ: Mapping[str, str], release: Release) -> dict[str, str]:
    if line.command == "srun":
        return inherited_options(line.options, environ, release)
    variables = {option: f"{line.command}_{option}".upper() for option in ("partition", "account")}
    return {option: environ[name] for option, name in variables.items() if name in environ}


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # not by the locale, which may be ASCII while a script is not


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class _Options:
    """The C side of Slurm's options table. Unlike Slurm's, it refuses a name that does not exist."""

    def __init__(self, line: CommandLine) -> None:
        self.line = line
        self.values: dict[str, str] = {}
        self.written: dict[str, str] = {}

    def _name(self, name: bytes) -> str:
        if (text := _text(name)) not in all_option_names():
            raise ValueError(f"Slurm has no option {quoted(text)}")
        return ALIASES.get(text, text)

    def _value(self, name: str) -> str | None:
        return self.values.get(name, _UNSET.get(name))

    def get(self, name: bytes) -> bytes | None:
        value = self.line.command if name == b"type" else self._value(self._name(name))
        return None if value is None else _bytes(value)

    def set(self, name: bytes, value: bytes) -> None:
        self.values[self._name(name)] = self.written[self._name(name)] = _text(value)

    def as_json(self) -> bytes:
        return json.dumps({**self.values, "argv": self.line.argv}).encode()


def simulate(
    lua: bytes,
    words: Sequence[str],
    environ: Mapping[str, str],
    release: Release,
    *,
    files: Mapping[str, str] | None = None,
    lua_version: str = LUA_VERSIONS[0],
) -> Outcome:
    """What the filter does to the command `words`. `files` stands in for those of /proc."""
    if not words or (command := os.path.basename(words[0])) not in COMMANDS:
        raise BadValueError(f"give a command that starts with {', '.join(COMMANDS)}, such as: -- srun --pty bash")
    lupa: Any = importlib.import_module(f"lupa.lua{lua_version}")
    runtime = lupa.LuaRuntime(encoding=None, register_eval=False, register_builtins=False, max_memory=256 << 20)

    def table(mapping: Mapping[str, str]) -> Any:
        return runtime.table_from({_bytes(key): _bytes(value) for key, value in mapping.items()})

    outcome = Outcome()

    def on_finding(*texts: bytes) -> None:
        rule, message, fix = (printable(_text(text)) for text in texts)
        outcome.findings.append(Finding(rule, message, fix))

    def on_failure(part: bytes, message: bytes) -> None:
        outcome.failures.append(Failure(_text(part), printable(_text(message))))

    printed: list[bytes] = []
    proc = {"/proc/self/cmdline": "".join(f"{word}\0" for word in words), **(files or {})}
    stand_in = (SOURCES / "lua/stand_in.lua").read_bytes()
    try:
        call = runtime.execute(stand_in, lua, table(environ), table(proc), printed.append, on_finding, on_failure)
        for offset, line in enumerate(parse_command_line(command, words[1:], release)):
            state = _Options(line)
            arguments = (state.get, state.set, state.as_json, runtime.table_from(map(_bytes, line.argv)), offset)
            if command != "srun" or not environ.get("SLURM_JOB_ID"):
                outcome.refused |= bool(call(b"slurm_cli_setup_defaults", *arguments))
            given = _from_variables(line, environ, release) | line.options
            state.values |= given
            state.written = {name: value for name, value in state.written.items() if name not in given}
            outcome.refused |= bool(call(b"slurm_cli_pre_submit", *arguments))
            outcome.added.append(state.written)
    except lupa.LuaError as error:
        raise PolicyError(f"the filter fails in Lua {'.'.join(lua_version)}: {printable(str(error))}") from None
    outcome.messages = [printable(line) for line in _text(b"".join(printed)).splitlines()]
    return outcome
