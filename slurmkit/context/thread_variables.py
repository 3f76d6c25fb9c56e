"""The variables that limit or pin numerical libraries' threads, and which of them slurmkit set."""

TYPE_CHECKING = False
if TYPE_CHECKING:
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
THREAD_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# The count that slurmkit last set. It tells our values, which must not bind another job or step, from the user's.
MARKER = "SLURMKIT_THREADS_SET"
TASK_CPUS = "SLURMKIT_TASK_CPUS"
# Lists NAME for a variable that was set to the task's share, and otherwise NAME=VALUE.
TASK_MARKER = "SLURMKIT_TASK_VARIABLES"


def set_for_task(environ: "Mapping[str, str]") -> list[str]:
    """The variables that the SPANK plugin or `slurmkit exec` set, and that the user has not changed since."""
    if not (share := environ.get(TASK_CPUS)):
        return []
    items = (item.partition("=") for item in environ.get(TASK_MARKER, "").split(","))
    return [name for name, _, value in items if environ.get(name) == (value or share)]


def set_by_slurmkit(environ: "Mapping[str, str]") -> list[str]:
    """The same, with those that `limit_threads` set."""
    ours = dict.fromkeys(THREAD_VARIABLES, environ[MARKER]) if MARKER in environ else {}
    return [name for name, value in ours.items() if environ.get(name) == value] + set_for_task(environ)
