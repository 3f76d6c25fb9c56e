"""The variables that the SPANK plugin gives a task, for `slurmkit exec`. c_ext/spank/plugin.c has the same rule."""

import os

from slurmkit.context.thread_variables import TASK_CPUS, TASK_MARKER, set_for_task

# Programs write Pool(os.cpu_count() - 1), which raises if the count is 1.
MIN_PYTHON_CPU_COUNT = 2
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


def task_variables(share: int, environ: dict[str, str]) -> dict[str, str]:
    """Return the variables to set. A value of the user's stays, and one that slurmkit set for a parent is replaced."""
    inherited = set_for_task(environ)
    counts = dict.fromkeys(("PYTHON_CPU_COUNT", "LOKY_MAX_CPU_COUNT", *inherited), share)
    counts["PYTHON_CPU_COUNT"] = max(share, MIN_PYTHON_CPU_COUNT)
    ours = {name: count for name, count in counts.items() if name in inherited or name not in environ}
    marks = ",".join(name if count == share else f"{name}={count}" for name, count in ours.items())
    return {name: str(count) for name, count in ours.items()} | {TASK_CPUS: str(share), TASK_MARKER: marks}


def python_path(environ: dict[str, str]) -> str:
    """Return PYTHONPATH, with the folder first that makes older Pythons read PYTHON_CPU_COUNT."""
    entries = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])
