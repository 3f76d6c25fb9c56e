"""The options that a site may give a default. Slurm exits on a value that it cannot parse, so each is checked."""

from __future__ import annotations

from typing import NamedTuple

from slurmkit.notation.option_table import CONFLICTS, GPU_OPTIONS, TASK_COUNT_OPTIONS
from slurmkit.notation.options import COMMANDS, spellings
from slurmkit.notation.times import TIME_LIMIT_PATTERN

JOBS = COMMANDS
STEP = "step"


class Form(NamedTuple):
    """What an option's value must look like, and the commands that take it."""

    pattern: str | None  # None for a flag
    example: str
    commands: tuple[str, ...] = JOBS


_COUNT = Form(r"[1-9]\d{0,3}", "4")
_SIZE = Form(r"\d{1,9}[KMGT]?", '"2G"')
_TIME = Form(TIME_LIMIT_PATTERN, '"1-12:00:00"')
_NAME = Form(r"[\w.,-]+", '"name"')
_TEXT = Form(r"[^\x00-\x1f]+", '"text"')
_FLAG = Form(None, "true")
_GPUS = Form(r"([\w.-]+:)?[1-9]\d{0,3}", "1")
_SRUN = ("srun", STEP)
_MAIL = "(NONE|BEGIN|END|FAIL|REQUEUE|ALL|ARRAY_TASKS|TIME_LIMIT(_[589]0)?)"

OPTIONS = {
    **dict.fromkeys(
        ("cpus-per-task", "cpus-per-gpu", "nodes", "ntasks", "ntasks-per-node", "threads-per-core"), _COUNT
    ),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu", "tmp"), _SIZE),
    **dict.fromkeys(("time", "time-min"), _TIME),
    **dict.fromkeys(("account", "partition", "qos", "reservation", "wckey"), _NAME),
    **dict.fromkeys(("comment", "constraint", "job-name", "mail-user"), _TEXT),
    **dict.fromkeys(("gpus", "gpus-per-node"), _GPUS),
    **dict.fromkeys(("output", "error"), _TEXT._replace(commands=("sbatch",))),
    **dict.fromkeys(("requeue", "no-requeue"), _FLAG._replace(commands=("sbatch",))),
    **dict.fromkeys(("label", "unbuffered"), _FLAG._replace(commands=_SRUN)),
    "cpu-bind": Form("none|threads|cores|sockets|ldoms", '"cores"', _SRUN),
    "distribution": Form("(block|cyclic)(:(block|cyclic|fcyclic)){0,2}", '"block:block"', (*JOBS, STEP)),
    "exclusive": _FLAG,
    "gres": Form(r"[a-z]\w*(:[\w.-]+){0,2}(,[a-z]\w*(:[\w.-]+){0,2})*", '"gpu:1"'),
    "hint": Form("compute_bound|memory_bound|multithread|nomultithread", '"nomultithread"'),
    "kill-on-bad-exit": Form("[01]", "1", _SRUN),
    "mail-type": Form(f"{_MAIL}(,{_MAIL})*", '"FAIL"'),
    "mpi": _NAME._replace(commands=_SRUN),
    "open-mode": Form("append|truncate", '"append"', ("sbatch", *_SRUN)),
}

# Options that answer the same question, or that Slurm refuses together.
_GROUPS = [*CONFLICTS, (*GPU_OPTIONS, "tres-per-task"), TASK_COUNT_OPTIONS]
_ONE_WAY = {
    "nodes": {"ntasks", "nodelist", "nodefile", "gpus"},
    "ntasks": {"nodes", "nodelist", "nodefile"},
    "ntasks-per-node": {"gpus-per-task"},
    "time-min": {"time"},
    "time": {"time-min", "deadline"},
    "label": {"pty"},
}


def rivals(name: str) -> set[str]:
    """The options that cannot be defaults beside this one."""
    return {other for group in _GROUPS if name in group for other in group} - {name}


def yields_to(name: str) -> list[str]:
    """The options whose presence keeps this default from being applied."""
    return sorted(spellings(*rivals(name), *_ONE_WAY.get(name, ())))
