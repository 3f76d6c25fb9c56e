"""Limits on the thread pools of numerical libraries."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from slurmkit.context.thread_variables import (
    MARKER,
    NUMBA,
    NUMERICAL,
    OF_BLAS,
    OPENMP,
    THREAD_VARIABLES,
    set_by_slurmkit,
)
from slurmkit.host import Host
from slurmkit.host.environment import assign
from slurmkit.notation import whole_number
from slurmkit.notation.arguments import checked_count
from slurmkit.sizing.cpus import cpus

TYPE_CHECKING = False  # `slurmkit exec` loads this module
if TYPE_CHECKING:
    from typing import Any


def thread_variables(n: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to set: all to `n`, or with no `n`, to `cpus()` unless the user chose fewer."""
    if n is not None:
        return dict.fromkeys((*THREAD_VARIABLES, MARKER), str(checked_count(n, "n", 1)))
    most, ours = cpus(), set_by_slurmkit(environ)
    chosen = {name: whole_number(environ.get(name, "").strip()) for name in THREAD_VARIABLES if name not in ours}
    lower = {name: count for name, count in chosen.items() if count and count < most}
    # Libraries fall back on OMP_NUM_THREADS, so raising their own variables would undo half of the user's choice.
    counts = dict.fromkeys(THREAD_VARIABLES, most) | dict.fromkeys(NUMERICAL, lower.get(OPENMP, most)) | lower
    return {name: str(count) for name, count in counts.items()} | {MARKER: str(most)}


def _assign(values: Mapping[str, str | None]) -> None:
    # numba refuses to compile once its variable has changed under it.
    assign({name: value for name, value in values.items() if name != NUMBA or "numba" not in sys.modules})


def _loaded_libraries() -> list[Any]:
    try:
        from threadpoolctl import ThreadpoolController
    except ModuleNotFoundError:
        import re
        import warnings

        if loaded := re.search(r"/(lib(\w*blas|mkl|blis|[gi]?omp)[^/\n]*)$", Host().read("/proc/self/maps"), re.M):
            fix = "Call limit_threads() before you import it, or install threadpoolctl"
            warnings.warn(f"{loaded[1]} is already loaded, and keeps its threads. {fix}", RuntimeWarning, stacklevel=3)
        return []
    return list(ThreadpoolController().lib_controllers)


def limit_threads(n: int | None = None) -> ExitStack:
    """Limit BLAS, OpenMP, polars and their kin to `n` threads, in this process and in those that it starts.

    With no `n` the limit is `cpus()`, and lower limits that the user set are kept. Used in a `with` statement,
    the limits end with it. Polars, rayon and numba read theirs once, so call this before importing them.
    """
    values = thread_variables(n, os.environ)
    undo = ExitStack()
    undo.callback(_assign, {name: os.environ.get(name) for name in values})
    _assign(values)
    for library in _loaded_libraries():
        undo.callback(library.set_num_threads, library.num_threads)
        library.set_num_threads(int(values[OF_BLAS.get(library.internal_api, OPENMP)]))
    return undo
