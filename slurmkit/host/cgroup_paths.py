"""The job and step that slurmstepd put a process in. Unlike variables, these cannot be inherited from another job."""

from slurmkit.host import Host
from slurmkit.notation import whole_number

_SLUID_DIGITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_TITLE = "slurmstepd: ["


class JobCgroup:
    """The parts of a path such as /slurm/uid_1000/job_7/step_0/task_0."""

    def __init__(self, above: list[str], name: str, below: list[str]) -> None:
        self.job = name.removeprefix("job_")  # an id or a SLUID
        self.sluid = name if is_sluid(name) else None
        self.job_id = whole_number(self.job)
        self.user_id = whole_number(above[-1].removeprefix("uid_"))  # only in v1
        self.node = node_of_directory(above[-1] if self.user_id is None else above[-2])
        has_step = bool(below) and below[0].startswith("step_")
        self.step = without_component(below[0].removeprefix("step_")) if has_step else None
        self.below = below[1:] if has_step else below


def is_sluid(text: str) -> bool:
    """Tell whether this is a SLUID, which is new for each run of a job, and names its cgroup from 26.05."""
    return len(text) == 14 and text[0] == "s" and not text[1:].strip(_SLUID_DIGITS)


def without_component(step: str) -> str:
    """A heterogeneous step is written 0+1."""
    return step.partition("+")[0]


def node_of_directory(name: str) -> "str | None":
    """Return the node in a cgroup's name.

    Slurm puts the node's name in its own cgroup only if it was built to run several slurmds on a machine.
    """
    if name.endswith(".scope"):
        return name.rpartition("_slurmstepd")[0] or None
    return name.removeprefix("slurm_") if name.startswith("slurm_") else None


def job_of_cgroup(path: str) -> "JobCgroup | None":
    """Find the job of a cgroup's path, in every layout that Slurm has used.

    Of one job's cgroup inside another's, the outer one counts.
    """
    names, below_slurm = path.split("/"), False
    for index, name in enumerate(names):
        if below_slurm and (is_sluid(name) or (name.startswith("job_") and whole_number(name[4:]) is not None)):
            return JobCgroup(names[:index], name, names[index + 1 :])
        below_slurm = below_slurm or "slurm" in name
    return None


def step_of_cgroup(membership: bytes) -> "tuple[str, str] | None":
    """Read (job id or SLUID, step) from /proc/PID/cgroup. The step is a number, batch, interactive, extern or empty."""
    found = None
    for line in membership.decode("ascii", "replace").split("\n"):
        if "slurm" in line and (cgroup := job_of_cgroup(line)):
            if cgroup.step:
                return cgroup.job, cgroup.step
            found = cgroup.job, ""
    return found


def step_of_slurmstepd(host: Host, pid: int) -> "tuple[str, str] | None":
    """The same from slurmstepd's title, `slurmstepd: [12.batch]`, which is there also at sites without cgroups."""
    title = host.read(f"/proc/{pid}/cmdline")
    job, _, step = title.removeprefix(_TITLE).partition("]")[0].partition(".")
    if title.startswith(_TITLE) and whole_number(job) is not None:
        return job, without_component(step.partition(" ")[0])
    return None
