"""Ranks of mpirun or torchrun and workers of `Executor`: they start inside one task, and so split its share."""

from slurmkit.context import (
    BATCH,
    MPI_VARIABLES,
    STEP,
    TORCH_VARIABLE,
    WORKER_VARIABLE,
    Place,
    Variables,
    find_place,
    job_id_in,
    launch_environment,
)
from slurmkit.notation import whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"
# The launch for which `--distributed` set torchrun's variables, and then NAME=VALUE for each.
RANKS_MARKER = "SLURMKIT_TASK_RANKS"
# Each launcher's variables for the number of ranks and for this one's, in all and on this node.
OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", MPI_VARIABLES[0], "OMPI_COMM_WORLD_LOCAL_RANK")
_HYDRA = ("PMI_SIZE", "PMI_RANK", MPI_VARIABLES[1], "MPI_LOCALRANKID")
_MVAPICH = ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", MPI_VARIABLES[2], "MV2_COMM_WORLD_LOCAL_RANK")


class LocalRanks:
    def __init__(self) -> None:
        self.count = 1
        self.variables: list[str] = []
        self.launcher: int | None = None  # the PID of the outermost one, where it can be seen


def marked_ranks(environ: "Mapping[str, str]") -> tuple[str, list[str]]:
    """Return the launch for which slurmkit set torchrun's variables, and those that nobody has changed since."""
    launch, *items = environ.get(RANKS_MARKER, "").split(",")
    return launch, [name for name, _, value in (item.partition("=") for item in items) if environ.get(name) == value]


def mpi_variables(place: Place) -> "tuple[str, str, str, str] | None":
    """Return the variables of the mpirun that started this process. None if none did."""
    own = place.own
    for names in (OPEN_MPI, _MVAPICH, _HYDRA):
        if not own.number(names[0]):
            continue
        # srun --mpi=pmi2 sets two of Hydra's.
        if place.context == STEP and names == _HYDRA and not own.text(names[2]):
            continue
        # A job or a step inherits the variables of a rank that started it.
        at_start = launch_environment(place.host, own) if place.context in (BATCH, STEP) else {}
        if any(at_start.get(name) != own.environ.get(name) for name in (*names, "PMIX_NAMESPACE")):
            return names
    return None


def trace_variable(place: Place, name: str) -> "tuple[int | None, int | None]":
    """The oldest ancestor that started with the variable, and the launcher above it if that is ours to see."""
    carrier = None
    for pid in place.host.ancestors("self"):
        if not (environment := place.host.environment(pid)):
            break
        if name not in environment:
            return carrier, pid
        carrier = pid
    return carrier, None


def on_this_node(place: Place) -> Place:
    """Return the place with Slurm's variables for this node. Hydra's daemon has them, and its ranks get mpirun's."""
    if _HYDRA[2] not in place.own.environ or not (daemon := trace_variable(place, _HYDRA[2])[1]):
        return place
    its = find_place(Variables(place.host.environment(daemon)), place.host)
    is_of_this_job = its.context == STEP and job_id_in(its.job) == job_id_in(place.own)
    return Place(place.host, place.own, STEP, its.job) if is_of_this_job else place


def local_ranks(place: Place) -> LocalRanks:
    ranks, own = LocalRanks(), place.own
    outer_counts: list[int] = []
    for names in (MPI_VARIABLES, (TORCH_VARIABLE,)):
        name = next((name for name in names if own.number(name)), "")
        count = own.number(name) if name else None
        if not count or count == 1:
            continue
        is_torchrun = name == TORCH_VARIABLE and TORCHRUN_VARIABLE in own.environ
        if not is_torchrun and name in marked_ranks(own.environ)[1]:
            continue
        carrier, launcher = trace_variable(place, name)
        if place.context == BATCH and carrier and carrier == own.number("SLURM_TASK_PID"):
            own.ignore(name, "the batch script inherited it from whatever submitted the job")
            continue
        # Scripts copy srun's or mpirun's count into these variables; then they describe the same ranks again.
        if is_torchrun or count not in (place.local_tasks(), *outer_counts):
            ranks.launcher = ranks.launcher if ranks.variables else launcher
            ranks.count *= count
            ranks.variables.append(name)
        outer_counts.append(count)
    return ranks


def _scope(place: Place) -> str:
    """Name this job and step, so that one which a worker starts can tell that the variables are not its own."""
    return ".".join(place.own.text(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURMD_NODENAME"))


def describe_worker(place: Place, cpus: int, memory_bytes: int) -> str:
    """The value of WORKER_VARIABLE for a worker that this process starts."""
    return f"{cpus},{max(memory_bytes, 1)},{local_ranks(place).count},{_scope(place)}"


def worker_share(place: Place) -> "tuple[int, int, int] | None":
    """Return a pool worker's CPUs, its bytes of memory, and the ranks that were started inside it."""
    *fields, scope = place.own.text(WORKER_VARIABLE).split(",", 3)
    if len(fields) != 3 or scope != _scope(place):
        return None
    cpus, memory_bytes, outer_ranks = map(whole_number, fields)
    if not (cpus and memory_bytes and outer_ranks):
        place.own.ignore(WORKER_VARIABLE, "slurmkit did not write it")
        return None
    return cpus, memory_bytes, max(local_ranks(place).count // outer_ranks, 1)
