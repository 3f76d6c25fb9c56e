"""The variables that limit or pin the threads of libraries and runtimes, and which of them slurmkit set."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

OPENMP = "OMP_NUM_THREADS"
NUMBA = "NUMBA_NUM_THREADS"
RAYON = "RAYON_NUM_THREADS"
# By threadpoolctl's name for each library.
OF_BLAS = {"openblas": "OPENBLAS_NUM_THREADS", "mkl": "MKL_NUM_THREADS", "blis": "BLIS_NUM_THREADS"}
NUMERICAL = (
    OPENMP,
    *OF_BLAS.values(),
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMEXPR_MAX_THREADS",
    NUMBA,
    "POLARS_MAX_THREADS",
    RAYON,
)
# These stand in for a runtime's own count of the CPUs, so a task's share can only lower its threads.
CPU_COUNTS = ("GOMAXPROCS", "JULIA_CPU_THREADS", "R_PARALLELLY_AVAILABLECORES_MAX", RAYON)
THREAD_VARIABLES = tuple(dict.fromkeys((*NUMERICAL, *CPU_COUNTS)))
# By runtime. These can raise its threads, or change its output; docs/runtimes.md says how.
ON_REQUEST = {
    "cargo": ("CARGO_BUILD_JOBS",),
    "cmake": ("CMAKE_BUILD_PARALLEL_LEVEL",),
    "java": ("JAVA_TOOL_OPTIONS",),
    "julia": ("JULIA_NUM_THREADS",),
    "make": ("GNUMAKEFLAGS",),
    "node": ("UV_THREADPOOL_SIZE",),
    "r": ("MC_CORES", "R_DATATABLE_NUM_THREADS"),
}
# Variables that hold options, of which slurmkit's is the first, so that one of the user's overrides it.
COUNT_OPTIONS = {"JAVA_TOOL_OPTIONS": "-XX:ActiveProcessorCount=", "GNUMAKEFLAGS": "-j"}
THREAD_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# The count that slurmkit last set. It tells our values, which must not bind another job or step, from the user's.
MARKER = "SLURMKIT_THREADS_SET"
TASK_CPUS = "SLURMKIT_TASK_CPUS"
# Lists NAME for a variable that was set to the task's share, and otherwise NAME=VALUE.
TASK_MARKER = "SLURMKIT_TASK_VARIABLES"


def _marks(environ: "Mapping[str, str]") -> dict[str, str]:
    """Return what was written to each variable, if it is still there: a count, or an option with one."""
    if not (share := environ.get(TASK_CPUS)):
        return {}
    items = (item.partition("=") for item in environ.get(TASK_MARKER, "").split(","))
    written = {name: COUNT_OPTIONS.get(name, "") + (count or share) for name, _, count in items}
    return {name: word for name, word in written.items() if word in _words(name, environ)}


def _words(name: str, environ: "Mapping[str, str]") -> list[str]:
    return environ.get(name, "").split(" ") if name in COUNT_OPTIONS else [environ.get(name, "")]


def set_for_task(environ: "Mapping[str, str]") -> list[str]:
    """The variables that the SPANK plugin or `slurmkit exec` set, and whose count the user has not changed since."""
    return list(_marks(environ))


def runtimes_in(words: "Iterable[str]") -> tuple[str, ...]:
    """Split the values of --runtime, and spell out `all`. A name need not be a key of ON_REQUEST."""
    names = [name.strip().lower() for word in words for name in word.split(",")]
    return tuple(one for name in names for one in (ON_REQUEST if name == "all" else [name]))


def requested_runtimes(environ: "Mapping[str, str]") -> tuple[str, ...]:
    """The keys of ON_REQUEST for which slurmkit has set a variable."""
    ours = set(set_for_task(environ))
    return tuple(runtime for runtime, names in ON_REQUEST.items() if ours.intersection(names))


def users_options(environ: "Mapping[str, str]") -> dict[str, str]:
    """Return what is left of each variable of options without the one that slurmkit added."""
    ours = {name: word for name, word in _marks(environ).items() if name in COUNT_OPTIONS}
    return {name: f" {environ[name]} ".replace(f" {word} ", " ", 1).strip() for name, word in ours.items()}


def set_by_slurmkit(environ: "Mapping[str, str]") -> list[str]:
    """The same, with those that `limit_threads` set."""
    ours = dict.fromkeys(THREAD_VARIABLES, environ[MARKER]) if MARKER in environ else {}
    return [name for name, value in ours.items() if environ.get(name) == value] + set_for_task(environ)
