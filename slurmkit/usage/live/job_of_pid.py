"""The job of one process. This record is `slurmkit pid --json`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from slurmkit.errors import BadValueError, SlurmkitError
from slurmkit.host import Host
from slurmkit.host.topology import in_slurm_order, read_sockets
from slurmkit.model.job import Job
from slurmkit.slurm.controller import connect
from slurmkit.usage.live.measurements import JobUsage
from slurmkit.usage.live.report import linux_cpus, user_name
from slurmkit.usage.live.snapshot import JobOnNode, NodeSnapshot, take_snapshot
from slurmkit.usage.live.window import read_affinity


@dataclass
class ProcessReport:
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


def _job_of(seen: JobOnNode) -> Job | None:
    """The kernel has answered the question already, so a silent controller costs only Slurm's CPU ids."""
    with contextlib.suppress(SlurmkitError):
        jobs = connect().jobs(str(seen.job_id) if seen.job_id else None)
        return next((j for j in jobs if j.job_id == seen.job_id or (j.sluid or "") == seen.sluid), None)
    return None


def _refuse_to_guess(host: Host, snapshot: NodeSnapshot, pid: int) -> None:
    """Raises unless the process can be said to be in no job."""
    if pid not in snapshot.processes:
        if not host.affinity(pid):
            raise BadValueError(f"there is no process {pid} on this machine; run this on the node that has it")
        if not snapshot.sees_all_jobs or any(seen.has_unlisted for seen in snapshot.jobs):
            raise SlurmkitError(f"process {pid} is hidden from you, as by hidepid; ask as its owner or as root")
    if strange := [path for path in snapshot.strange_cgroups if f":{path}\n" in host.read(f"/proc/{pid}/cgroup")]:
        raise SlurmkitError(f"process {pid} is in a cgroup of Slurm's whose layout is unknown: {strange[0]!r}")


def job_of_pid(number: int, host: Host) -> ProcessReport:
    """Report the job and step of a process. `number` may also be a thread's id."""
    snapshot = take_snapshot(host)
    threads = (thread for threads in snapshot.threads.values() for thread in threads if thread.tid == number)
    process = snapshot.processes.get(number) or next(threads, None)
    pid = process.pid if process else number
    found = ProcessReport(pid, None, None, read_affinity(host, pid, process.tid if process else 0), None)
    if process:
        found.name = process.name.decode(errors="surrogateescape")
        found.user, found.last_cpu = user_name(process.uid), process.cpu
    owner = snapshot.owner(pid) or next(((j, None) for j in snapshot.jobs if pid in j.daemons), None)
    if not owner:
        _refuse_to_guess(host, snapshot, pid)
        return found
    seen, found.step = owner
    job = _job_of(seen)
    found.in_job, found.job_id, found.sluid = True, job.job_id if job else seen.job_id, seen.sluid
    found.node = seen.node or next(iter(snapshot.nodes), host.short_hostname())
    if job:
        found.user = job.user
        found.slurm_cpu_ids = list(job.layout[found.node].slurm_cpu_ids) if found.node in job.layout else []
    used = JobUsage(found.node, found.job_id, cpuset=seen.cpuset, task_affinities=[found.affinity])
    found.cpus, _ = linux_cpus(used, found.slurm_cpu_ids, in_slurm_order(read_sockets(host)))
    return found
