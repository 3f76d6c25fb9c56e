"""How many CPUs this process may keep busy without taking any from another task or job."""

from slurmkit.context import NONE, OVERRIDE, RANK_AND_WORKER_VARIABLES, SALLOC, STEP, Place, here, het_suffixes
from slurmkit.host.files import CPUSET, QUOTA

Bound = tuple[str, int, str]  # the source's name, its value, and where that value comes from


def _job_share(place: Place) -> "Bound | None":
    on_node = place.job.number("SLURM_CPUS_ON_NODE")
    runs = place.job.runs("SLURM_JOB_CPUS_PER_NODE")
    # In a batch script SLURM_CPUS_ON_NODE repeats the first node's count, even if --batch chose another node.
    if runs and on_node in (None, runs[0][0]) and (listed := place.job_cpus_here()):
        return "slurm", listed, "the job's CPUs on this node, from SLURM_JOB_CPUS_PER_NODE"
    if on_node:
        return "slurm", on_node, "the job's CPUs on this node, from SLURM_CPUS_ON_NODE"
    return None


def _shares_its_cores(place: Place, held: int) -> bool:
    if not place.job.text("SLURM_WORKING_CLUSTER") or held >= (place.job_cpus_here() or 0):
        return False
    if het_suffixes(place.job) or place.job.text("SLURM_CPUS_PER_GPU"):
        return False
    return bool((release := place.release()) and release.exact_step_shares_cores)


def _task_share(place: Place, affinity: list[int]) -> "Bound | None":
    job, tasks = place.job, place.local_tasks()
    held = job.number("SLURM_CPUS_ON_NODE")
    if not held:
        return None
    if threads := job.number("SLURM_THREADS_PER_CORE"):
        # A step counts every thread of its cores, even those that --hint=nomultithread leaves out.
        from slurmkit.host.hardware import threads_per_core

        asked = tasks * (job.number("SLURM_CPUS_PER_TASK") or 1)
        usable = held * threads // threads_per_core(place.host, affinity[0]) if affinity else held
        held = min(held, max(usable, asked), place.job_cpus_here() or held)
    elif _shares_its_cores(place, held):
        held = min(held, tasks * (job.number("SLURM_CPUS_PER_TASK") or 1))
    among = "1 task" if tasks == 1 else f"{tasks} tasks"
    return "slurm", held // tasks, f"the step's {held} CPUs on this node, for {among}"


def slurm_share(place: Place, affinity: list[int]) -> "Bound | None":
    """What Slurm granted to the batch script or task that this process is part of."""
    if place.context == NONE:
        return None
    if place.context == SALLOC:
        return "slurm", 1, "this salloc shell is not inside the job, whose CPUs only srun reaches"
    share = _task_share(place, affinity) if place.context == STEP else _job_share(place)
    if not share and (asked := place.job.number("SLURM_CPUS_PER_TASK")):
        return "slurm", asked, "SLURM_CPUS_PER_TASK, for lack of a variable that says what was granted"
    return share


def _in_cores(place: Place, bounds: list[Bound], affinity: list[int]) -> list[Bound]:
    from slurmkit.host.hardware import count_cores

    cores = count_cores(place.host, affinity)
    cpuset = next((value for name, value, _ in bounds if name == "cpuset"), 0)
    counted = threads = max(len(affinity) // cores, 1)
    # Slurm's CPU is a whole core under --hint=nomultithread, and at sites that define it so.
    if asked := place.job.number("SLURM_THREADS_PER_CORE"):
        counted = min(asked, threads)
    elif threads * (place.job.number("SLURM_CPUS_ON_NODE") or 0) == cpuset < place.host.machine_cpus():
        counted = 1
    per_core = {"slurm": counted, "launcher": threads}
    return [(name, value // per_core.get(name, 1), why) for name, value, why in bounds]


def _with_ranks_and_workers(place: Place, bounds: list[Bound], affinity: list[int], physical: bool) -> list[Bound]:
    from slurmkit.context.ranks import local_ranks, worker_share

    ranks, shares = local_ranks(place), []
    if ranks.count > 1:
        # Ranks split what their launcher may use. Their own affinity may be one part of that already.
        wider = place.host.affinity(ranks.launcher) if ranks.launcher else []
        shared = len(wider) if wider and set(wider) >= set(affinity) else place.host.machine_cpus()
        bounds = [*bounds, ("launcher", shared, "the CPUs that the launcher may run on")]
    if physical:
        bounds = _in_cores(place, bounds, affinity)
    if worker := worker_share(place):
        shares.append(("worker", worker[0] // worker[2], "this worker's share of an Executor"))
    if ranks.count > 1:
        pool = min(value for _, value, _ in bounds)
        counted_by = " and ".join(ranks.variables)
        shares.append(("ranks", pool // ranks.count, f"{pool} CPUs for {ranks.count} ranks, by {counted_by}"))
    return shares + bounds


def cpu_bounds(place: Place, physical: bool = False) -> list[Bound]:
    """List every bound on the count. `decide` picks from them."""
    host = place.host
    affinity = host.affinity()
    share = slurm_share(place, affinity)
    cpuset, quota = host.cgroup_limits(CPUSET, QUOTA)
    bounds = [share] if share else []
    if quota:
        bounds.append(("quota", *quota))
    if cpuset:
        bounds.append(("cpuset", *cpuset))

    if any(map(place.own.environ.get, RANK_AND_WORKER_VARIABLES)):
        bounds = _with_ranks_and_workers(place, bounds, affinity, physical)
    elif physical:
        bounds = _in_cores(place, bounds, affinity)

    if affinity:
        bounds.append(("affinity", len(affinity), "the CPUs that this thread may run on"))
    else:
        bounds.append(("machine", host.machine_cpus(), "the CPUs that are online"))
    if physical:
        from slurmkit.host.hardware import count_cores

        bounds.append(("cores", count_cores(host, affinity), ""))
    if override := place.own.number(OVERRIDE):
        bounds.insert(0, ("override", override, OVERRIDE))
    return bounds


def decide(bounds: list[Bound]) -> Bound:
    """The user's override, or else the first of the tightest bounds."""
    return bounds[0] if bounds[0][0] == "override" else min(bounds, key=lambda bound: bound[1])


def count_cpus(place: Place, physical: bool = False) -> int:
    return max(decide(cpu_bounds(place, physical))[1], 1)


def cpus(*, physical: bool = False) -> int:
    """How many CPUs this process may keep busy on this machine without taking any from another task or job.

    At least 1, read afresh at each call; never raises. With `physical`, cores are counted instead of threads.
    """
    try:
        return count_cpus(here(), physical)
    except Exception:  # this runs in other people's jobs, where too few workers is better than none
        return 1
