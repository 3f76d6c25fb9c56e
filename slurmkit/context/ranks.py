"""Ranks of mpirun or torchrun and workers of `Executor`: they start inside one task, and so split its share."""

from slurmkit.context import BATCH, MPI_VARIABLES, TORCH_VARIABLE, WORKER_VARIABLE, Place
from slurmkit.notation import whole_number


class Ranks:
    def __init__(self) -> None:
        self.count = 1
        self.variables: list[str] = []
        self.launcher: int | None = None  # the PID of the outermost one, where it can be seen


def _trace(place: Place, name: str) -> "tuple[int | None, int | None]":
    """The oldest ancestor that started with the variable, and the launcher above it if that is ours to see."""
    carrier = None
    for pid in place.host.ancestors("self"):
        if not (environment := place.host.environment(pid)):
            break
        if name not in environment:
            return carrier, pid
        carrier = pid
    return carrier, None


def local_ranks(place: Place) -> Ranks:
    ranks, own = Ranks(), place.own
    outer_counts: list[int] = []
    for names in (MPI_VARIABLES, (TORCH_VARIABLE,)):
        name = next((name for name in names if own.number(name)), "")
        count = own.number(name) if name else None
        if not count or count == 1:
            continue
        carrier, launcher = _trace(place, name)
        if place.context == BATCH and carrier and carrier == own.number("SLURM_TASK_PID"):
            own.ignore(name, "the batch script inherited it from whatever submitted the job")
            continue
        # Scripts copy srun's or mpirun's count into these variables; then they describe the same ranks again.
        is_torchrun = name == TORCH_VARIABLE and "TORCHELASTIC_RUN_ID" in own.environ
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
