"""The variables that limit numerical libraries' threads, and which of them slurmkit set."""

from collections.abc import Mapping

OPENMP = "OMP_NUM_THREADS"
NUMBA = "NUMBA_NUM_THREADS"
# By threadpoolctl's name for each library.
OF_BLAS = {"openblas": "OPENBLAS_NUM_THREADS", "mkl": "MKL_NUM_THREADS", "blis": "BLIS_NUM_THREADS"}
THREAD_VARIABLES = (
    OPENMP,
    *OF_BLAS.values(),
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMEXPR_MAX_THREADS",
    NUMBA,
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
)
# The count that slurmkit last set. It tells our values, which must not bind another job or step, from the user's.
MARKER = "SLURMKIT_THREADS_SET"


def set_by_slurmkit(environ: Mapping[str, str]) -> list[str]:
    """The variables that `limit_threads` or the SPANK plugin set, and that the user has not changed since."""
    ours = dict.fromkeys(THREAD_VARIABLES, environ[MARKER]) if MARKER in environ else {}
    names = [name for name, value in ours.items() if environ.get(name) == value]
    if share := environ.get("SLURMKIT_TASK_CPUS"):
        # The plugin lists NAME for a variable that it set to the share, and otherwise NAME=VALUE.
        items = (item.partition("=") for item in environ.get("SLURMKIT_TASK_VARIABLES", "").split(","))
        names += [name for name, _, value in items if environ.get(name) == (value or share)]
    return names
