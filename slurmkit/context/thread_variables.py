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
    marked = {MARKER: THREAD_VARIABLES, "SLURMKIT_TASK_CPUS": environ.get("SLURMKIT_TASK_VARIABLES", "").split(",")}
    return [
        name for key, names in marked.items() if key in environ for name in names if environ.get(name) == environ[key]
    ]
