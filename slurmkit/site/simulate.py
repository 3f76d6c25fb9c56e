"""Running a rendered filter with no cluster, in a Lua that stands in for Slurm's."""

from __future__ import annotations

import importlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurmkit.errors import BadValueError, printable, quoted
from slurmkit.site import SOURCES, PolicyError, Version, options

LUA_VERSIONS = ("51", "52", "53", "54")
COMMANDS = ("sbatch", "salloc", "srun")
_WARNING = re.compile(r"slurmkit: (?:warning|refused): (.*)\. Fix: (.*)\. \[(\w+)\]")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# How Slurm shows unset options to a site's own filter. The rest read as nil.
_UNSET = dict.fromkeys(("exact", "exclusive", "jobid", "overlap", "resv-ports", "hold", "interactive"), "unset")
_UNSET |= {"cpus-per-task": "0", "cpus-per-gpu": "0", "ntasks": "1", "nodes": "1-0", "ntasks-per-node": "-2"}


@dataclass
class Outcome:
    added: list[dict[str, str]] = field(default_factory=list)
    """The options that the filter set, for each component."""
    messages: list[str] = field(default_factory=list)
    refused: bool = False

    def warnings(self) -> list[tuple[str, str, str]]:
        """(rule, message, fix)"""
        return [(match[3], match[1], match[2]) for line in self.messages if (match := _WARNING.fullmatch(line))]


def job_variables(job: Mapping[str, str]) -> dict[str, str]:
    """About what the batch script of a job with these options would see."""

    def number(name: str) -> int:
        return max(int(match[0]), 1) if (match := re.match(r"\d{1,9}", job.get(name, ""))) else 1

    nodes = number("nodes")
    per_node = -(-number("ntasks") // nodes) if "ntasks" in job else number("ntasks-per-node")
    variables = {name: job[option] for option, name in options.STEP_VARIABLES.items() if option in job}
    for not_exported in ("SLURM_GRES", "SLURM_EXCLUSIVE"):
        variables.pop(not_exported, None)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        if size := re.fullmatch(r"(\d{1,9})([GT])B?", variables.get(name, "").upper()):
            variables[name] = str(int(size[1]) << (10 if size[2] == "G" else 20))
    if gpus := requested_gpus(job):
        variables["SLURM_GPUS_ON_NODE"] = str(gpus)
    return variables | {
        "SLURM_JOB_ID": "1",
        "SLURMD_NODENAME": "node",
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_JOB_CPUS_PER_NODE": f"{per_node * number('cpus-per-task')}(x{nodes})",
        "SLURM_JOB_PARTITION": job.get("partition", ""),
    }


def requested_gpus(given: Mapping[str, str]) -> int | None:
    """The count in the first option that asks for GPUs: 0 for --gres=none, and None if no option does."""
    if given.get("gres") == "none":
        return 0
    gres = next((item for item in given.get("gres", "").split(",") if re.match(r"(gres[:/])?gpu\b", item)), None)
    asked = next(filter(None, (gres, *map(given.get, ("gpus-per-node", "gpus", "gpus-per-task")))), None)
    count = re.search(r"(?:^|:)(\d{1,9})$", asked or "")
    return int(count[1]) if count else 1 if asked else None


def _inherited(line: options.CommandLine, environ: Mapping[str, str], version: Version) -> dict[str, str]:
    if line.command != "srun":
        prefix = line.command.upper()
        return {
            name: environ[key] for name in ("partition", "account") if (key := f"{prefix}_{name.upper()}") in environ
        }
    variables = dict(options.STEP_VARIABLES)
    if (22, 5) <= version < (23, 11):
        variables["cpus-per-task"] = "SRUN_CPUS_PER_TASK"
    replaced = _MEMORY if set(_MEMORY) & set(line.options) else ()
    return {option: environ[name] for option, name in variables.items() if environ.get(name) and option not in replaced}


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # not by the locale, which may be ASCII while a script is not


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class _Options:
    """The C side of Slurm's options table. Unlike Slurm's, it refuses a name that does not exist."""

    def __init__(self, line: options.CommandLine) -> None:
        self.line = line
        self.values: dict[str, str] = {}
        self.written: dict[str, str] = {}

    def _name(self, name: bytes) -> str:
        if (text := _text(name)) not in options.NAMES:
            raise ValueError(f"Slurm has no option {quoted(text)}")
        return text

    def get(self, name: bytes) -> bytes | None:
        value = self.line.command if name == b"type" else self.values.get(self._name(name), _UNSET.get(name.decode()))
        return None if value is None else _bytes(value)

    def set(self, name: bytes, value: bytes) -> None:
        self.values[self._name(name)] = self.written[self._name(name)] = _text(value)

    def as_json(self) -> bytes:
        return json.dumps({**self.values, "argv": self.line.argv}).encode()


def simulate(
    lua: bytes,
    words: Sequence[str],
    environ: Mapping[str, str],
    version: Version,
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
    printed: list[bytes] = []
    proc = {"/proc/self/cmdline": "".join(f"{word}\0" for word in words), **(files or {})}
    stand_in = (SOURCES / "lua/stand_in.lua").read_bytes()
    try:
        call = runtime.execute(stand_in, lua, table(environ), table(proc), printed.append)
        for offset, line in enumerate(options.parse(command, words[1:])):
            state = _Options(line)
            arguments = (state.get, state.set, state.as_json, runtime.table_from(map(_bytes, line.argv)), offset)
            if command != "srun" or not environ.get("SLURM_JOB_ID"):
                outcome.refused |= bool(call(b"slurm_cli_setup_defaults", *arguments))
            given = _inherited(line, environ, version) | line.options
            state.values |= given
            state.written = {name: value for name, value in state.written.items() if name not in given}
            outcome.refused |= bool(call(b"slurm_cli_pre_submit", *arguments))
            outcome.added.append(state.written)
    except lupa.LuaError as error:
        raise PolicyError(f"the filter fails in Lua {'.'.join(lua_version)}: {printable(str(error))}") from None
    outcome.messages = [printable(line) for line in _text(b"".join(printed)).splitlines()]
    return outcome
