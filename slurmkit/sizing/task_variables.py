"""The variables that the SPANK plugin gives a task, for `slurmkit exec`. c_ext/spank/plugin.c has the same rule."""

import os

from slurmkit.context.thread_variables import (
    COUNT_OPTIONS,
    CPU_COUNTS,
    ON_REQUEST,
    TASK_CPUS,
    TASK_MARKER,
    set_by_slurmkit,
    set_for_task,
    users_options,
)
from slurmkit.notation import whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

# Programs write Pool(os.cpu_count() - 1), which raises if the count is 1.
MIN_PYTHON_CPU_COUNT = 2
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


def _is_users(name: str, environ: "Mapping[str, str]") -> bool:
    if name not in COUNT_OPTIONS:
        return name in environ
    # make takes a first word without a dash for flags, so nothing can go before one.
    value = environ.get(name, "").strip()
    return f" {COUNT_OPTIONS[name]}" in f" {value}" or value[:1] not in ("", "-")


def _marked(counts: dict[str, int], share: int, environ: "Mapping[str, str]") -> dict[str, str]:
    """Write the counts as variables, with the marks that tell them from the user's."""
    values = {name: str(count) for name, count in counts.items()}
    users = {**environ, **users_options(environ)}
    for name in counts.keys() & COUNT_OPTIONS:
        values[name] = f"{COUNT_OPTIONS[name]}{counts[name]} {users.get(name, '')}".rstrip()
    marks = ",".join(name if count == share else f"{name}={count}" for name, count in counts.items())
    return values | {TASK_CPUS: str(share), TASK_MARKER: marks}


def task_variables(
    share: int,
    environ: "Mapping[str, str]",
    runtimes: "Collection[str]" = (),
    threads: "int | None" = None,
    defaults: "Collection[str]" = ("PYTHON_CPU_COUNT", "LOKY_MAX_CPU_COUNT", *CPU_COUNTS),
) -> dict[str, str]:
    """Return the variables to set. A value of the user's stays, and one that slurmkit set for a parent is replaced.

    `runtimes` are keys of ON_REQUEST, which get `threads` if that is given.
    """
    inherited = set_for_task(environ)
    too_high = [name for name in set_by_slurmkit(environ) if (whole_number(environ[name]) or 0) > share]
    counts = dict.fromkeys((*defaults, *inherited, *too_high), share)
    if "PYTHON_CPU_COUNT" in counts:
        counts["PYTHON_CPU_COUNT"] = max(share, MIN_PYTHON_CPU_COUNT)
    counts |= {name: threads or share for runtime in runtimes for name in ON_REQUEST[runtime]}
    ours = {n: count for n, count in counts.items() if n in inherited or n in too_high or not _is_users(n, environ)}
    return _marked(ours, share, environ)


def python_path(environ: dict[str, str]) -> str:
    """Return PYTHONPATH, with the folder first that makes older Pythons read PYTHON_CPU_COUNT."""
    entries = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])
