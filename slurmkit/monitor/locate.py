"""The job of one process. This record is `slurmkit pid --json`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from slurmkit.errors import BadValueError, SlurmkitError
from slurmkit.host import Host
from slurmkit.host.topology import in_slurm_order, read_sockets
from slurmkit.monitor.census import Census, take_census
from slurmkit.monitor.cgroups import Footprint
from slurmkit.monitor.report import linux_cpus, user_name
from slurmkit.monitor.usage import JobUsage
from slurmkit.monitor.window import read_affinity
from slurmkit.slurm.jobs import ask
from slurmkit.slurm.records import Job


@dataclass
class Whereabouts:
    pid: int
    name: str | None
    user: str | None
    affinity: list[int]
    last_cpu: int | None
    in_job: bool = False
    job_id: int | None = None
    sluid: str | None = None
    step: str | None = None
    node: str | None = None
    cpus: list[int] = field(default_factory=list)  # the job's
    slurm_cpu_ids: list[int] = field(default_factory=list)


def _job_of(footprint: Footprint) -> Job | None:
    """The kernel has answered the question already, so a silent controller costs only Slurm's CPU ids."""
    with contextlib.suppress(SlurmkitError):
        jobs = ask(lambda controller: controller.jobs(str(footprint.job_id) if footprint.job_id else None))
        return next((j for j in jobs if j.job_id == footprint.job_id or (j.sluid or "") == footprint.sluid), None)
    return None


def _refuse_to_guess(host: Host, census: Census, pid: int) -> None:
    """Raises unless the process can be said to be in no job."""
    if pid not in census.processes:
        if not host.affinity(pid):
            raise BadValueError(f"there is no process {pid} on this machine; run this on the node that has it")
        if not census.sees_all_jobs or any(footprint.has_unlisted for footprint in census.footprints):
            raise SlurmkitError(f"process {pid} is hidden from you, as by hidepid; ask as its owner or as root")
    if strange := [path for path in census.strange_cgroups if f":{path}\n" in host.read(f"/proc/{pid}/cgroup")]:
        raise SlurmkitError(f"process {pid} is in a cgroup of Slurm's whose layout is unknown: {strange[0]!r}")


def locate(number: int, host: Host) -> Whereabouts:
    """`number` may also be a thread's id."""
    census = take_census(host)
    threads = (thread for threads in census.threads.values() for thread in threads if thread.tid == number)
    task = census.processes.get(number) or next(threads, None)
    pid = task.pid if task else number
    found = Whereabouts(pid, None, None, read_affinity(host, pid, task.tid if task else 0), None)
    if task:
        found.name, found.user, found.last_cpu = (
            task.name.decode(errors="surrogateescape"),
            user_name(task.uid),
            task.cpu,
        )
    owner = census.owner(pid) or next(((f, None) for f in census.footprints if pid in f.daemons), None)
    if not owner:
        _refuse_to_guess(host, census, pid)
        return found
    footprint, found.step = owner
    job = _job_of(footprint)
    found.in_job, found.job_id, found.sluid = True, job.job_id if job else footprint.job_id, footprint.sluid
    found.node = footprint.node or next(iter(census.nodes), host.hostname().partition(".")[0])
    if job:
        found.user = job.user
        found.slurm_cpu_ids = list(job.layout[found.node].slurm_cpu_ids) if found.node in job.layout else []
    used = JobUsage(found.node, found.job_id, cpuset=footprint.cpuset, task_affinities=[found.affinity])
    found.cpus, _ = linux_cpus(used, found.slurm_cpu_ids, in_slurm_order(read_sockets(host)))
    return found
