"""Which job this process is in, and which part of it. `here()` tells, from the variables and the kernel.

All that cpus() needs of this package is in this one file, since each further module would add 5% to its cost.
"""

import os

from slurmkit.host import Host
from slurmkit.notation import whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from slurmkit.notation.releases import Release

OVERRIDE = "SLURMKIT_CPUS"
# Each launcher's count of its ranks on this node.
MPI_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # Hydra: MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "PALS_LOCAL_SIZE",  # HPE Cray
)
TORCH_VARIABLE = "LOCAL_WORLD_SIZE"
WORKER_VARIABLE = "SLURMKIT_WORKER_SHARE"
INDEX_VARIABLE = "SLURMKIT_WORKER_INDEX"
RANK_AND_WORKER_VARIABLES = (*MPI_VARIABLES, TORCH_VARIABLE, WORKER_VARIABLE)

# The values of `context` in `slurmkit explain --json`.
BATCH = "batch"
STEP = "step"
INTERACTIVE = "interactive"  # salloc's shell, when slurmd starts it
EXTERN = "extern"  # where pam_slurm_adopt puts an ssh session
SALLOC = "salloc"  # salloc's shell on the machine where it was typed
JOB = "job"  # in a job, with too little known to say more
NONE = "none"

# SLURM_STEP_ID for steps that have names. Older releases print it unsigned.
NAMED_STEPS = {"-4": EXTERN, "4294967292": EXTERN, "-5": BATCH, "4294967291": BATCH}
NAMED_STEPS |= {"-6": INTERACTIVE, "4294967290": INTERACTIVE}
_COUNTS = ("SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK", "SLURM_JOB_CPUS_PER_NODE", "SLURM_MEM_PER_NODE")


class Variables:
    """An environment whose values may be malformed or another job's, and a record of those that were of no use."""

    def __init__(self, environ: "Mapping[str, str]") -> None:
        self.environ = environ
        self.ignored: dict[str, str] = {}  # name: why

    def text(self, name: str) -> str:
        return self.environ.get(name, "").strip()

    def ignore(self, name: str, why: str) -> None:
        if name in self.environ:
            from slurmkit.escaping import quoted

            self.ignored.setdefault(name, f"{name}={quoted(self.environ[name])} was ignored: {why}.")

    def number(self, name: str, least: int = 1) -> "int | None":
        text = self.environ.get(name)
        if text is None:
            return None
        number = whole_number(text.strip())
        if number is None or number < least:
            self.ignore(name, f"it is not a whole number of {least} or more")
            return None
        return number

    def runs(self, name: str) -> list[tuple[int, int]]:
        """A count per node such as `72(x2),36`, as (count, nodes in a row). Empty if unset or unusable."""
        if name not in self.environ:
            return []
        if count := whole_number(self.environ[name]):  # one node: spare the import
            return [(count, 1)]
        from slurmkit.notation.counts import parse_runs

        try:
            runs = parse_runs(self.environ[name])
            if all(count for count, _ in runs):
                return runs
        except ValueError:
            pass
        self.ignore(name, "it is not a usable count per node, such as 72(x2),36")
        return []

    def count_on_node(self, counts: str, nodes: str, node: str) -> "int | None":
        """The entry for `node` in the variable `counts`, which follows the order of the variable `nodes`."""
        runs = self.runs(counts)
        if len(runs) < 2:
            return runs[0][0] if runs else None
        from slurmkit.notation.hostlist import find_in_hostlist

        try:
            position, size = find_in_hostlist(self.text(nodes), node)
        except ValueError:
            self.ignore(nodes, "it is not a usable hostlist, such as n[09-10],a1")
            return None
        if position is not None and size == sum(repeats for _, repeats in runs):
            for count, repeats in runs:
                if position < repeats:
                    return count
                position -= repeats
        self.ignore(counts, f"{nodes} does not tell which entry is for this node, {node[:64]!a}")
        return None


class Place:
    def __init__(self, host: Host, own: Variables, context: str, job: "Variables | None" = None) -> None:
        self.host = host
        self.own = own  # this process's environment
        self.context = context
        self.job = job or Variables({})  # the variables that can be believed about the job that holds this process

    def node(self) -> str:
        return self.job.text("SLURMD_NODENAME") or self.host.short_hostname()

    def job_cpus_here(self) -> "int | None":
        return self.job.count_on_node("SLURM_JOB_CPUS_PER_NODE", "SLURM_JOB_NODELIST", self.node())

    def local_tasks(self) -> int:
        """The tasks of this step on this node."""
        if self.context != STEP:
            return 1
        # First, because a heterogeneous step sorts its node list but not its counts.
        tasks = self.job.text("SLURM_GTIDS")
        if whole_number(tasks.partition(",")[0]) is not None:
            return tasks.count(",") + 1
        self.job.ignore("SLURM_GTIDS", "it is not a list of task ids")
        counted = self.job.count_on_node("SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NODELIST", self.node())
        if counted:
            return counted
        nodes = self.job.number("SLURM_STEP_NUM_NODES") or 1
        all_tasks = self.job.number("SLURM_STEP_NUM_TASKS") or 1
        return (all_tasks + nodes - 1) // nodes

    def release(self) -> "Release | None":
        """Tell Slurm's release from the protocol version, which only releases up to 23.02 export."""
        fields = self.job.text("SLURM_WORKING_CLUSTER").split(":")
        if len(fields) < 5 or not (protocol := whole_number(fields[-2])):
            return None
        from slurmkit.notation.releases import release_of_protocol

        return release_of_protocol(protocol)

    def sruns_here(self) -> list[int]:
        """The PIDs of this job's sruns on this machine."""
        host, job_id = self.host, self.job.text("SLURM_JOB_ID")
        sruns = [int(pid) for pid in host.numbered("/proc") if host.read(f"/proc/{pid}/comm") == "srun\n"]
        return [pid for pid in sruns if host.environment(pid).get("SLURM_JOB_ID") == job_id]


def launch_environment(host: Host, variables: Variables) -> dict[str, str]:
    """What the batch script or task started with, in its order. Empty if that cannot be read."""
    task = variables.number("SLURM_TASK_PID")
    return host.environment(task) if task else {}


def job_id_in(variables: Variables) -> "int | None":
    return variables.number("SLURM_JOB_ID") or variables.number("SLURM_JOBID")


def het_suffixes(variables: Variables) -> list[str]:
    """Return `_HET_GROUP_0` and so on, if the job is heterogeneous. A job submitted from one inherits them, too."""
    suffixes: list[str] = []
    while f"SLURM_JOB_ID_HET_GROUP_{len(suffixes)}" in variables.environ:
        suffixes.append(f"_HET_GROUP_{len(suffixes)}")
    job_id = job_id_in(variables)
    return suffixes if any(variables.number(f"SLURM_JOB_ID{s}") == job_id for s in suffixes) else []


def _describe(variables: Variables, job_id: "int | None", holder: str) -> bool:
    """Whether the variables are about the job whose id or SLUID is `holder`."""
    if job_id is None:
        return False
    if not holder.isdigit():
        return variables.text("SLURM_JOB_SLUID") in (holder, "")
    # Every component of a heterogeneous job is given the first one's SLURM_JOB_ID.
    return holder == str(job_id) or any(holder == variables.text(f"SLURM_JOB_ID{s}") for s in het_suffixes(variables))


def context_of_step(step: str) -> str:
    if step in (BATCH, INTERACTIVE, EXTERN):
        return step
    return NAMED_STEPS.get(step) or (JOB if whole_number(step) is None else STEP)


def _context_of_variables(variables: Variables) -> str:
    if not variables.text("SLURMD_NODENAME") and not variables.text("SLURM_CPUS_ON_NODE"):
        return SALLOC if variables.text("SLURM_JOB_CPUS_PER_NODE") or variables.text("SLURM_JOB_NODELIST") else JOB
    context = context_of_step(variables.text("SLURM_STEP_ID") or variables.text("SLURM_STEPID") or BATCH)
    if context == STEP and variables.text("SLURM_GTIDS") == "0":
        # Before 26.05, a batch script keeps the SLURM_STEP_ variables of a step that submitted it.
        tasks = variables.runs("SLURM_STEP_TASKS_PER_NODE")
        if tasks and tasks[0][0] != 1:
            return BATCH
    return BATCH if context == JOB else context


def find_place(own: Variables, host: Host) -> Place:
    job_id = job_id_in(own)
    held = None
    if job_id or b"slurm" in host.membership:
        from slurmkit.host.cgroup_paths import step_of_cgroup, step_of_slurmstepd

        held = step_of_cgroup(host.membership)
        if not held and job_id and (task := own.number("SLURM_TASK_PID")) and (parent := host.parent(task)):
            held = step_of_slurmstepd(host, parent)
    if not held and job_id:
        return Place(host, own, _context_of_variables(own), own)
    if not held:
        for name in _COUNTS:
            own.ignore(name, "there is no job, as SLURM_JOB_ID does not name one")
        return Place(host, own, NONE)

    holder, context = held[0], context_of_step(held[1])
    if _describe(own, job_id, holder):
        return Place(host, own, context, own)
    for name in ("SLURM_JOB_ID", *_COUNTS):
        own.ignore(name, f"this process is in job {holder}, which SLURM_JOB_ID does not name")
    # salloc run inside a job overwrites that job's variables, but the task still has what it started with.
    if job_id:
        original = Variables(launch_environment(host, own))
        if _describe(original, job_id_in(original), holder):
            return Place(host, own, context, original)
    return Place(host, own, context)


def here() -> Place:
    return find_place(Variables(os.environ), Host())
