"""The tasks of a job array run the same lines to different ends, so each has its own journal and logs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

TASK_VARIABLE = "SLURM_ARRAY_TASK_ID"


def array_task(environ: Mapping[str, str]) -> int | None:
    """The index of this job in its array. None outside an array."""
    text = environ.get(TASK_VARIABLE, "")
    return int(text) if text.isdecimal() else None


def array_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the array's variables for the lines, which in a worker job would see those of the workers' own array."""
    return {name: value for name, value in environ.items() if name.startswith("SLURM_ARRAY_")}


def task_suffix(path: Path | str, task: int | None) -> str:
    """What makes a name this task's own. Nothing, if the last number in `path` is the task's already."""
    numbers = re.findall(r"[0-9]+", str(path))
    return "" if task is None or (numbers and int(numbers[-1]) == task) else f".task{task}"
