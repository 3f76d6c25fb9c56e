"""The options that a site may give a default. Slurm exits on a value that it cannot parse, so each is checked."""

from __future__ import annotations

from typing import NamedTuple

JOBS = ("sbatch", "salloc", "srun")
STEP = "step"


class Option(NamedTuple):
    pattern: str | None  # None for a flag
    example: str
    commands: tuple[str, ...] = JOBS


_COUNT = Option(r"[1-9]\d{0,3}", "4")
_SIZE = Option(r"\d{1,9}[KMGT]?", '"2G"')
_TIME = Option(r"(\d{1,4}-)?\d{1,6}(:\d\d?){0,2}|(?i:unlimited|infinite)", '"1-12:00:00"')
_NAME = Option(r"[\w.,-]+", '"name"')
_TEXT = Option(r"[^\x00-\x1f]+", '"text"')
_FLAG = Option(None, "true")
_GPUS = Option(r"([\w.-]+:)?[1-9]\d{0,3}", "1")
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
    "cpu-bind": Option("none|threads|cores|sockets|ldoms", '"cores"', _SRUN),
    "distribution": Option("(block|cyclic)(:(block|cyclic|fcyclic)){0,2}", '"block:block"', (*JOBS, STEP)),
    "exclusive": _FLAG,
    "gres": Option(r"[a-z]\w*(:[\w.-]+){0,2}(,[a-z]\w*(:[\w.-]+){0,2})*", '"gpu:1"'),
    "hint": Option("compute_bound|memory_bound|multithread|nomultithread", '"nomultithread"'),
    "kill-on-bad-exit": Option("[01]", "1", _SRUN),
    "mail-type": Option(f"{_MAIL}(,{_MAIL})*", '"FAIL"'),
    "mpi": _NAME._replace(commands=_SRUN),
    "open-mode": Option("append|truncate", '"append"', ("sbatch", *_SRUN)),
}

# Options that answer the same question, or that Slurm refuses together.
_GROUPS = [
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu", "tres-per-task"},
    {"hint", "threads-per-core", "ntasks-per-core", "extra-node-info", "cpu-bind", "cpu_bind"},
    {"gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task"},
    {"ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu", "ntasks-per-socket", "ntasks-per-core"},
    {"exclusive", "oversubscribe", "overlap"},
    {"requeue", "no-requeue"},
]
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
    return sorted(rivals(name) | _ONE_WAY.get(name, set()))
