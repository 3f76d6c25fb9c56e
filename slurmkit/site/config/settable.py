"""The options that a site may set. Slurm exits on a value that it cannot parse, so each value is checked first.

A value that the settings spell out is judged by notation/values.py, as lint judges it. A computed one is judged in the
filter, by lua/changes.lua, so the usual forms are repeated here as Lua patterns. A test holds that they take nothing
which notation/values.py refuses.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from slurmkit.notation.options import (
    COMMANDS,
    CONFLICTS,
    GPU_OPTIONS,
    MEMORY_OPTIONS,
    RESET_FOR_EACH_COMPONENT,
    TASK_COUNT_OPTIONS,
    options_of,
    spellings,
)
from slurmkit.notation.releases import RELEASES, Release
from slurmkit.notation.srun_variables import variables_of
from slurmkit.notation.values import is_valid
from slurmkit.site.sandbox import Sandbox, lua_source, lua_value, to_bytes

JOBS = COMMANDS
STEP, UPDATE = "step", "update"
EVERY_COMMAND = (*JOBS, STEP)


class SettableOption(NamedTuple):
    """What an option's computed value must look like, and the commands that take the option."""

    patterns: list[str]  # the value, or each item of a list, must fit one of them
    example: str
    commands: tuple[str, ...] = JOBS
    is_list: bool = False
    flag: str | bool = False  # what `true` writes
    needs_gpus: bool = False


def _digits(most: int, first: str = "%d") -> str:
    return first + "%d?" * (most - 1)


def _words(text: str) -> list[str]:
    return text.replace("-", "%-").split()


def _any_case(word: str) -> str:
    return "".join(f"[{letter}{letter.upper()}]" for letter in word)


_NUMBER, _HOST = _digits(4, "[1-9]"), "[%w_.-]+"
_CLOCKS = [_digits(6) + f":{_digits(4)}" * parts for parts in range(3)]
_SRUN, _BATCH = ("srun", STEP), ("sbatch",)
_COUNT = SettableOption([_NUMBER], "4")
_SIZE = SettableOption([_digits(9), f"{_digits(9)}[KMGTkmgt][Bb]?"], '"2G"')
_TIME = SettableOption(
    [*_CLOCKS, *(f"{_digits(5)}%-{clock}" for clock in _CLOCKS), _any_case("unlimited"), _any_case("infinite")],
    '"1-12:00:00"',
)
_NAME = SettableOption(["[%w_.,-]+"], '"name"')
_TEXT = SettableOption(["[ -\udcff]+"], '"text"')  # any bytes from the space up
_FLAG = SettableOption([], "true", flag=True)
_GRES, _GRES_TYPES = "%l[%w_]*", ["%d+", "[%w_.-]*%a[%w_.-]*"]
_TYPED_GRES = [f"{_GRES}:{kind}{count}" for kind in _GRES_TYPES for count in ("", f":{_digits(9)}[KMGT]?")]
_GPUS = SettableOption([_NUMBER, *(f"{kind}:{_NUMBER}" for kind in _GRES_TYPES)], "1")
_SPREADS = ["", *(f":{one}" for one in ("block", "cyclic", "fcyclic"))]
_MAIL = "NONE BEGIN END FAIL REQUEUE ALL ARRAY_TASKS TIME_LIMIT TIME_LIMIT_[589]0"
_SIGNALS = [to + name for to in ("", "B:") for name in "HUP INT QUIT TERM USR[12] URG XCPU".split()]
_LIMITS = "ALL NONE AS CORE CPU DATA FSIZE MEMLOCK NOFILE NPROC RSS STACK"

OPTIONS = {
    **dict.fromkeys(("cpus-per-task", "mincpus", "ntasks-per-node", "threads-per-core"), _COUNT),
    **dict.fromkeys(("nodes", "ntasks"), SettableOption([_digits(6, "[1-9]")], "4")),
    **dict.fromkeys(("mem", "mem-per-cpu", "tmp"), _SIZE),
    **dict.fromkeys(("time", "time-min"), _TIME),
    **dict.fromkeys(("account", "partition", "qos", "reservation", "wckey"), _NAME),
    **dict.fromkeys(("comment", "constraint", "job-name", "mail-user", "prefer"), _TEXT),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), _GPUS),
    **dict.fromkeys(("output", "error"), _TEXT._replace(commands=_BATCH)),
    **dict.fromkeys(("contiguous", "oversubscribe"), _FLAG),
    **dict.fromkeys(("hold", "no-requeue", "requeue"), _FLAG._replace(commands=_BATCH)),
    **dict.fromkeys(("label", "unbuffered"), _FLAG._replace(commands=_SRUN)),
    "cpu-bind": SettableOption(_words("none threads cores sockets ldoms"), '"cores"', _SRUN),
    "cpu-freq": SettableOption(
        [_digits(7, "[1-9]"), *map(_any_case, ("low", "medium", "high", "performance"))], '"high"', EVERY_COMMAND
    ),
    "cpus-per-gpu": _COUNT._replace(needs_gpus=True),
    "distribution": SettableOption(
        sorted({first + second + third for first in ("block", "cyclic") for second in _SPREADS for third in _SPREADS}),
        '"block:block"',
        EVERY_COMMAND,
    ),
    "exclude": SettableOption([_HOST, f"{_HOST}%[%d+%]", f"{_HOST}%[%d+%-%d+%]"], '"n[01-04],n09"', is_list=True),
    "exclusive": SettableOption(_words("user mcs"), "true", flag="exclusive"),
    "export": SettableOption(["[%a_][%w_]*", "[%a_][%w_]*=[%w_./:+-]*"], '"NONE"', ("sbatch", *_SRUN), is_list=True),
    "gpu-bind": SettableOption(["closest", "none", f"single:{_NUMBER}"], '"closest"', needs_gpus=True),
    "gres": SettableOption([_GRES, *_TYPED_GRES], '"gpu:1"', is_list=True),
    "gres-flags": SettableOption(_words("enforce-binding disable-binding"), '"enforce-binding"'),
    "hint": SettableOption(_words("compute_bound memory_bound multithread nomultithread"), '"nomultithread"'),
    "kill-on-bad-exit": SettableOption(["[01]"], "1", _SRUN),
    "kill-on-invalid-dep": SettableOption(_words("yes no"), '"yes"', _BATCH),
    "licenses": SettableOption(["[%w_.@-]+", f"[%w_.@-]+:{_digits(6, '[1-9]')}"], '"matlab:1"', is_list=True),
    "mail-type": SettableOption(_MAIL.split(), '"FAIL"', is_list=True),
    "mem-bind": SettableOption(_words("none local rank"), '"local"', EVERY_COMMAND),
    "mem-per-gpu": _SIZE._replace(needs_gpus=True),
    "mpi": _NAME._replace(commands=_SRUN),
    "nice": SettableOption([_digits(9)], "100"),
    "open-mode": SettableOption(_words("append truncate"), '"append"', ("sbatch", *_SRUN)),
    "propagate": SettableOption(_LIMITS.split(), '"NONE"', ("sbatch", *_SRUN), is_list=True),
    "signal": SettableOption(
        [signal + lead for signal in _SIGNALS for lead in ("", f"@{_digits(4)}")], '"B:USR1@120"', _BATCH
    ),
    "switches": SettableOption([_NUMBER, *(f"{_NUMBER}@{clock}" for clock in _CLOCKS)], '"1@60"'),
}

# sbatch can read these, but then it or srun exits, for want of a file, a privilege, another option or a type of GPU.
_NEEDS_MORE = {
    **dict.fromkeys(GPU_OPTIONS, r"(^|[,:=])\d*[-.][-.\d]*($|[,:=])"),  # -1 or 1.5 is read as the name of a type
    "distribution": "arbitrary|hostfile",
    "exclude": "[/{]",
    "gres-flags": "sharing",
    "nice": r"^\s*-",
}

# Options that answer the same question, or that Slurm refuses together.
_GROUPS = [*CONFLICTS, (*GPU_OPTIONS, "tres-per-task"), TASK_COUNT_OPTIONS]
# A default also yields to these.
_ONE_WAY = {
    "exclude": {"nodelist", "nodefile"},
    "gpus-per-task": {"ntasks-per-gpu"},
    "label": {"pty"},
    "nodes": {"nodelist", "nodefile", "gpus"},
    "ntasks": {"nodes", "nodelist", "nodefile"},
    "ntasks-per-node": {"gpus-per-task"},
    "time": {"time-min", "deadline"},
    "time-min": {"time"},
}
# Slurm takes these beside a value that a rule insists on. lua/conflicts.lua has the values for which it does not.
_COMPATIBLE = {
    "exclude": {"nodelist", "nodefile"},
    "nodes": {"nodelist", "gpus"},
    "ntasks": {"nodes", "nodelist", "ntasks-per-node", "ntasks-per-core", "ntasks-per-socket"},
    "ntasks-per-node": {"ntasks", "gpus-per-task", "ntasks-per-core", "ntasks-per-socket"},
    "threads-per-core": {"ntasks-per-core", "cpu-bind"},
    "cpu-bind": {"threads-per-core", "ntasks-per-core", "extra-node-info"},
    "time": {"time-min", "deadline"},
    "time-min": {"time"},
}
# sbatch gives the script's sruns these in variables, before the controller sees the job.
_IN_VARIABLES = "cpus-per-gpu cpus-per-task gpus gpus-per-node gpus-per-task mem-per-gpu ntasks ntasks-per-node".split()


def rivals(name: str) -> set[str]:
    """Return the options that cannot be defaults beside this one."""
    return {other for group in _GROUPS if name in group for other in group} - {name}


@functools.cache
def _fields() -> frozenset[str]:
    sandbox = Sandbox()
    fields = sandbox.run(lua_source("fields"), sandbox.compile("return {}"), sandbox.run("return { quirks = {} }"))
    return frozenset(name.decode() for name in fields[b"OPTIONS"])


def _is_set_by_controller(name: str, release: Release) -> bool:
    """Tell whether the controller's Lua can write this option, as a field of the request."""
    return name in _fields() and not (name.startswith("mail-") and release.job_submit_cannot_set_mail)


def _for_lua(name: str, release: Release) -> dict[str, object]:
    form, yields_to = OPTIONS[name], rivals(name) | _ONE_WAY.get(name, set())
    switches = {
        "flag": form.flag,
        "is_list": form.is_list,
        "is_size": form.patterns == _SIZE.patterns,
        "is_carried_over": name not in RESET_FOR_EACH_COMPONENT,
        "letter": name not in RESET_FOR_EACH_COMPONENT and options_of(form.commands[0], RELEASES[-1])[name].letter,
        "needs_gpus": form.needs_gpus,
        "is_field": _is_set_by_controller(name, release),
        "variables": [one for one in variables_of(name) if name in _IN_VARIABLES and one.startswith("SLURM_")],
        "rival_variables": [one for rival in sorted(rivals(name) & set(MEMORY_OPTIONS)) for one in variables_of(rival)],
    }
    return {
        "patterns": [one for one in form.patterns if not one.isalpha() or is_valid(name, one, release)],
        "commands": dict.fromkeys(form.commands, True),
        "yields_to": sorted(spellings(*yields_to)),
        "conflicts": sorted(spellings(*yields_to - _COMPATIBLE.get(name, set()))),
        **{key: value for key, value in switches.items() if value},
    }


def is_in_release(name: str, release: Release) -> bool:
    return name in options_of(OPTIONS[name].commands[0], release)


def option_forms(names: list[str], release: Release) -> str:
    """Return the Lua module that tells lua/changes.lua about these options."""
    return f"return {lua_value({name: _for_lua(name, release) for name in names})}\n"


@functools.cache
def _checker(release: Release) -> tuple[Any, Any]:
    sandbox = Sandbox()
    return sandbox.run(lua_source("changes"))[b"fits"], sandbox.run(option_forms(list(OPTIONS), release))


def may_be_computed(name: str, value: str, release: Release = RELEASES[-1]) -> bool:
    """Tell whether the filter would set this value if a rule computed it."""
    check, forms = _checker(release)
    return bool(check(forms[name.encode()], to_bytes(value)))


def may_be_set(name: str, value: str, release: Release | None = None) -> bool:
    """Tell whether the settings may spell this value out, for this release or else for any."""
    if not release:
        return any(may_be_set(name, value, one) for one in reversed(RELEASES))
    if name not in options_of("sbatch", release) or not OPTIONS[name].patterns:  # lint has no word on these
        return may_be_computed(name, value, release)
    needs_more = name in _NEEDS_MORE and re.search(_NEEDS_MORE[name], value, re.I)
    return bool(re.fullmatch(r"[^\x00-\x1f]+", value)) and is_valid(name, value, release) and not needs_more
