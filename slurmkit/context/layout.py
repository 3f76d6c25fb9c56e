"""Where this process stands among those that srun or mpirun started together, and which node has the first."""

from slurmkit.context import JOB, NONE, STEP, WORKER_VARIABLE, Place, Variables, context_of_step, het_suffixes
from slurmkit.context.ranks import OPEN_MPI, mpi_variables, trace_variable, worker_share
from slurmkit.host.files import read_file
from slurmkit.notation import whole_number
from slurmkit.notation.hostlist import expand_hostlist, find_in_hostlist, first_in_hostlist

SRUN, MPIRUN = "srun", "mpirun"


class Layout:
    """One rank's place. As it starts out, it is that of a process which no launcher started."""

    def __init__(self, node: str, launcher: str = "") -> None:
        self.launcher = launcher
        self.rank = self.local_rank = self.node_rank = 0
        self.world_size = self.local_world_size = self.nodes = 1
        self.node = self.master = self.hostlist = node  # `master` is the node of rank 0
        self.serial = 0  # the same in every rank, and different in another launch of this job
        self.doubts: dict[str, str] = {}  # why a field of `Ranks` may be wrong, by its name


def with_step_above(place: Place) -> Place:
    """Return the place with the step of a slurmstepd among its ancestors, where no variable or cgroup names one."""
    if place.context not in (NONE, JOB):
        return place
    from slurmkit.host.cgroup_paths import step_of_slurmstepd

    for pid in place.host.ancestors("self"):
        if held := step_of_slurmstepd(place.host, pid):
            return Place(place.host, place.own, context_of_step(held[1]), place.job)
    return place


def _first_of_components(job: Variables, hostlist: str) -> "str | None":
    """Find the node of task 0 in a heterogeneous job. Tasks follow the components, but the step's list is sorted."""
    if not (suffixes := het_suffixes(job)):
        return None
    for suffix in suffixes:
        component = job.text(f"SLURM_JOB_NODELIST{suffix}")
        for first in first_in_hostlist(component, 1):  # the usual case, without spelling out long lists
            if find_in_hostlist(hostlist, first)[0] is not None:
                return first
        of_step = set(expand_hostlist(hostlist))
        if found := next((node for node in expand_hostlist(component) if node in of_step), None):
            return found
    return None


def _first_in_hostfile(job: Variables, layout: Layout) -> "str | None":
    """Find the node of task 0 in SLURM_HOSTFILE. None unless that file puts this task on this node."""
    lines = read_file(job.text("SLURM_HOSTFILE")).decode(errors="replace").splitlines()
    nodes: list[str] = []
    for line in lines:
        hosts, _, times = line.partition("#")[0].strip().partition("*")
        nodes += expand_hostlist(hosts) * min(whole_number(times) or 1, layout.world_size)
        if len(nodes) > layout.rank:
            return nodes[0] if nodes[layout.rank] == layout.node else None
    return None


def _place_arbitrary_tasks(job: Variables, layout: Layout) -> None:
    """Find rank 0 under --distribution=arbitrary, where it need not be on the first node."""
    if job.text("SLURM_HOSTFILE"):
        if not (first := _first_in_hostfile(job, layout)):
            layout.doubts["master_addr"] = "SLURM_HOSTFILE cannot be read here, or has changed since srun read it"
        layout.master = first or layout.master
        return
    # No variable has the order of --nodelist, so number the ranks node by node.
    counts = [count for count, repeats in job.runs("SLURM_STEP_TASKS_PER_NODE") for _ in range(repeats)]
    layout.rank = sum(counts[: layout.node_rank]) + layout.local_rank


def _of_step(place: Place, master: str) -> Layout:
    job, layout = place.job, Layout(place.node(), SRUN)
    rank = job.number("SLURM_PROCID", least=0)
    size = job.number("SLURM_STEP_NUM_TASKS") or job.number("SLURM_NTASKS")
    if rank is None or not size or rank >= size:
        layout.doubts["rank"] = "this is a task of srun, but SLURM_PROCID and SLURM_STEP_NUM_TASKS do not tell which"
        return layout
    layout.rank, layout.world_size, layout.local_world_size = rank, size, place.local_tasks()
    layout.local_rank = job.number("SLURM_LOCALID", least=0) or 0
    layout.node_rank = job.number("SLURM_NODEID", least=0) or 0
    layout.serial = job.number("SLURM_STEP_ID", least=0) or job.number("SLURM_STEPID", least=0) or 0
    if layout.local_world_size == size:
        return layout

    layout.hostlist = job.text("SLURM_STEP_NODELIST")
    layout.nodes = job.number("SLURM_STEP_NUM_NODES") or find_in_hostlist(layout.hostlist, layout.node)[1]
    if not (firsts := first_in_hostlist(layout.hostlist, 2)):
        layout.doubts["master_addr"] = "SLURM_STEP_NODELIST is not set"
        return layout
    layout.master = _first_of_components(job, layout.hostlist) or firsts[0]
    is_arbitrary = job.text("SLURM_DISTRIBUTION").startswith("arbitrary")
    if layout.nodes == 2 and layout.node in firsts and (tasks := job.text("SLURM_GTIDS")):
        layout.master = layout.node if "0" in tasks.split(",") else firsts[firsts[0] == layout.node]
    elif is_arbitrary and (not master or job.text("SLURM_HOSTFILE")):
        _place_arbitrary_tasks(job, layout)
    elif is_arbitrary and find_in_hostlist(layout.hostlist, master)[0] is not None:
        layout.master = master
    if is_arbitrary:  # launchers expect the master to be node 0
        masters = find_in_hostlist(layout.hostlist, layout.master)[0] or 0
        layout.node_rank = {masters: 0, 0: masters}.get(layout.node_rank, layout.node_rank)
    return layout


def _place_mpi_nodes(place: Place, layout: Layout, is_open_mpi: bool) -> None:
    job = place.job
    # Hydra starts its daemons with one srun. Open MPI's step leaves out mpirun's node, and SLURM_JOB_NODELIST may too.
    of_step = job.text("SLURM_STEP_NODELIST") if place.context == STEP and not is_open_mpi else ""
    layout.hostlist = of_step or job.text("SLURM_NODELIST") or job.text("SLURM_JOB_NODELIST")
    # Hydra may give every rank the SLURMD_NODENAME and SLURM_NODEID of mpirun, so they only tell of another node.
    if find_in_hostlist(layout.hostlist, hostname := place.host.short_hostname())[0] is not None:
        layout.node = hostname
    elif of_step and (position := job.number("SLURM_NODEID", least=0)):
        layout.node = first_in_hostlist(of_step, position + 1)[-1]
    found, listed = find_in_hostlist(layout.hostlist, layout.node)
    if found is None:
        layout.doubts["master_addr"] = "mpirun spans several nodes, and no variable of Slurm's lists them"
        return
    counted = place.own.number("OMPI_MCA_orte_num_nodes")
    layout.node_rank, layout.nodes = found, counted or listed
    layout.master = first_in_hostlist(layout.hostlist, 1)[0]
    if found == 0 and layout.local_rank == 0 and layout.rank > 0:
        layout.doubts["node_rank"] = f"by mpirun's variables, rank {layout.rank} is the first on the first node"
    if is_open_mpi and not counted and listed > 2 and layout.local_world_size * listed != layout.world_size:
        layout.doubts["nodes"] = f"Open MPI 5 does not say whether it uses all {listed} nodes of the job"


def _of_mpirun(place: Place, names: "tuple[str, str, str, str]") -> Layout:
    own, layout = place.own, Layout(place.node(), MPIRUN)
    size, rank, local_size, local_rank = (own.number(name, least=0) for name in names)
    if not size or rank is None or not local_size or local_rank is None:
        layout.doubts["rank"] = f"mpirun did not set all of {', '.join(names)}"
        return layout
    layout.rank, layout.world_size, layout.local_rank, layout.local_world_size = rank, size, local_rank, local_size
    if local_size < size:
        _place_mpi_nodes(place, layout, names == OPEN_MPI)
    if namespace := own.text("PMIX_NAMESPACE") if names == OPEN_MPI else "":
        layout.serial = int.from_bytes(namespace.encode(errors="replace"), "big")
    elif local_size == size:
        layout.serial = trace_variable(place, names[0])[1] or 0
    else:
        layout.serial = place.job.number("SLURM_STEP_ID", least=0) or 0
    return layout


def _was_given_to_the_worker(place: Place, names: "tuple[str, ...]") -> bool:
    """Whether mpirun's variables are those of a pool's driver, and not of an mpirun that a task has started."""
    worker = trace_variable(place, WORKER_VARIABLE)[0]
    at_start = place.host.environment(worker) if worker else place.own.environ
    return all(at_start.get(name) == place.own.environ.get(name) for name in (*names, "PMIX_NAMESPACE"))


def find_layout(place: Place, master: str = "") -> Layout:
    """Work out this process's layout. If the user names the `master`, a task's rank is always its SLURM_PROCID."""
    worker, names = worker_share(place), mpi_variables(place)
    if names and not (worker and _was_given_to_the_worker(place, names)):
        return _of_mpirun(place, names)
    # A pool's workers do not meet, though a step may hold them.
    return _of_step(place, master) if place.context == STEP and not worker else Layout(place.node())
