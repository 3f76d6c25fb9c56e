"""The job and step that slurmstepd put a process in. Unlike variables, these cannot be inherited from another job."""

from slurmkit.host import Host
from slurmkit.notation import whole_number

_SLUID_DIGITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"


def is_sluid(text: str) -> bool:
    """From 26.05, a job's cgroup is named by this id, which is new for each run of the job."""
    return len(text) == 14 and text[0] == "s" and not text[1:].strip(_SLUID_DIGITS)


def step_of_cgroup(membership: bytes) -> "tuple[str, str] | None":
    """(job id or SLUID, step) from /proc/PID/cgroup. The step is a number, batch, interactive, extern or empty."""
    if b"slurm" not in membership:
        return None
    found = None
    for line in membership.decode("ascii", "replace").split("\n"):
        names = line.partition("slurm")[2].split("/")
        for name, below in zip(names, [*names[1:], ""]):
            if is_sluid(name) or (name.startswith("job_") and whole_number(name[4:]) is not None):
                if below.startswith("step_"):
                    return name.removeprefix("job_"), below[5:].partition("+")[0]
                found = name.removeprefix("job_"), ""
    return found


def step_of_task(host: Host, task_pid: int) -> "tuple[str, str] | None":
    """The same from the title of a task's parent, `slurmstepd: [12.batch]`, for sites that use no cgroups."""
    parent = host.parent(task_pid)
    title = host.read(f"/proc/{parent}/cmdline") if parent else ""
    job, _, step = title.removeprefix("slurmstepd: [").partition("]")[0].partition(".")
    if title.startswith("slurmstepd: [") and whole_number(job) is not None:
        return job, step.partition("+")[0]
    return None
