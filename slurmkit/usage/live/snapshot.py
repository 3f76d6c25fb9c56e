"""One look at this machine: every process, and the job and step that it is in. Never contacts the controller."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from operator import attrgetter

from slurmkit.errors import SlurmCommandError
from slurmkit.host import Host
from slurmkit.host.cgroup_paths import step_of_slurmstepd
from slurmkit.host.nvml import GpuUse
from slurmkit.host.processes import Process
from slurmkit.host.scan import cgroup_mounts, scan_cgroups, scan_processes
from slurmkit.host.topology import cpu_ticks
from slurmkit.slurm.scontrol import list_pids
from slurmkit.usage.live.daemons import SLURMD, SLURMSTEPD, find_daemons, listening_steps, node_of_slurmd
from slurmkit.usage.live.job_on_node import JobOnNode, jobs_in_cgroups, nodes_named

Owner = tuple[JobOnNode, "str | None"]  # a job on a node, and a step


@dataclass
class Snapshot:
    clock: float
    cpu_ticks: dict[int, tuple[int, int]]
    processes: dict[int, Process]
    threads: dict[int, list[Process]]  # of the processes that have several
    jobs: list[JobOnNode]
    strange_cgroups: list[str]
    nodes: set[str] = field(default_factory=set)  # the Slurm nodes that are seen to be this machine
    sees_slurm: bool = False  # false under hidepid, in a container, and on a machine that is no node
    sees_all_jobs: bool = False  # whether a job that is not in `jobs` can be said to have no process
    gpus: list[GpuUse] = field(default_factory=list)  # only where a window is measured

    def job(self, node: str | None, job_id: int) -> JobOnNode:
        found = next((j for j in self.jobs if j.job_id == job_id and j.node in (node, None)), None)
        if not found:
            self.jobs.append(found := JobOnNode(node, job_id))
        return found

    def owner(self, pid: int) -> Owner | None:
        return next(((j, j.steps[pid]) for j in self.jobs if pid in j.steps), None)


def _children(snapshot: Snapshot, daemon: Process) -> list[Process]:
    return [process for process in snapshot.processes.values() if process.parent == daemon.pid]


def _node_of_step(host: Host, snapshot: Snapshot, daemon: Process, candidates: set[str]) -> str | None:
    if len(candidates) == 1:
        return next(iter(candidates))
    names = (host.environment(child.pid).get("SLURMD_NODENAME") for child in _children(snapshot, daemon))
    return next((name for name in names if name in candidates), None)


def _has_tasks(host: Host, snapshot: Snapshot, daemon: Process) -> bool:
    """Not while the step starts or ends: a child then has slurmstepd's name, or no command line."""
    return any(
        child.name != SLURMSTEPD and host.read(f"/proc/{child.pid}/cmdline") for child in _children(snapshot, daemon)
    )


def _place_daemons(
    host: Host, snapshot: Snapshot, daemons: list[Process], listening: dict[tuple[int, str], set[str]]
) -> dict[int, Owner]:
    """Give each slurmstepd to its job. Its title is also what tells a SLUID's job id."""
    by_cgroup = {pid: j for j in snapshot.jobs for pid in (*j.daemons, *j.steps)}
    owners: dict[int, Owner] = {}
    # Those in a job's cgroup go first, so that the others can find that job by its id.
    for daemon in sorted(daemons, key=lambda daemon: daemon.pid not in by_cgroup):
        if not (title := step_of_slurmstepd(host, daemon.pid)):
            continue
        job_id, step = int(title[0]), title[1]
        if not (job := by_cgroup.get(daemon.pid)):
            candidates = listening.get((job_id, step)) or snapshot.nodes
            node = _node_of_step(host, snapshot, daemon, candidates) if candidates else None
            if candidates and not node:  # one of several slurmds here started it, and we may not read which
                for unsure in listening.get((job_id, step), ()) if _has_tasks(host, snapshot, daemon) else ():
                    snapshot.job(unsure, job_id).has_unlisted |= step != "extern"
                continue
            job = snapshot.job(node, job_id)
        job.job_id = job.job_id or job_id
        job.steps.pop(daemon.pid, None)
        job.daemons.add(daemon.pid)
        owners[daemon.pid] = job, step
    return owners


def _follow_tree(snapshot: Snapshot, daemons: dict[int, Owner], slurmds: list[Process]) -> None:
    """What is in no job's cgroup belongs where its nearest ancestor does; an orphan, where its session began."""
    processes = snapshot.processes
    owners: dict[int, Owner] = {pid: (j, step) for j in snapshot.jobs for pid, step in j.steps.items()}
    owners.update(daemons)
    # slurmstepd starts a session of its own, but for a moment it is still in slurmd's.
    shared = {0, 1, *(process.session for process in slurmds)}
    sessions = {processes[pid].session: owner for pid, owner in daemons.items() if processes[pid].session not in shared}
    # A parent comes before its children, even after PIDs have wrapped around.
    for process in sorted(processes.values(), key=attrgetter("start_ticks")):
        pid = process.pid
        if pid not in owners and (owner := owners.get(process.parent) or sessions.get(process.session)):
            owners[pid] = owner
            owner[0].steps[pid] = owner[1]


def _ask_slurmstepds(snapshot: Snapshot, listening: dict[tuple[int, str], set[str]]) -> None:
    """With neither cgroups nor a process tree to read. slurmstepd answers only its job's owner."""
    for node in snapshot.nodes:
        try:
            listed = list_pids(node)
        except SlurmCommandError:
            listed = []
        for pid, job_id, step in listed:
            snapshot.job(node, job_id).steps[pid] = step
        answered = {(job_id, step) for _, job_id, step in listed}
        for (job_id, step), nodes in listening.items():
            if node in nodes and (job_id, step) not in answered:
                snapshot.job(node, job_id).has_unlisted = True


def take_snapshot(host: Host) -> Snapshot:
    hierarchies = [scan_cgroups(host, mount) for mount in cgroup_mounts(host)]
    jobs, strange = jobs_in_cgroups(hierarchies)
    snapshot = Snapshot(time.monotonic(), cpu_ticks(host), {}, {}, jobs, strange)
    for process in scan_processes(host):
        if process.tid:
            snapshot.threads.setdefault(process.pid, []).append(process)
        else:
            snapshot.processes[process.pid] = process

    daemons = find_daemons(snapshot.processes.values())
    listening = listening_steps(host)
    slurmds = [daemon for daemon in daemons if daemon.name == SLURMD]
    names = [node_of_slurmd(host, daemon.pid) for daemon in slurmds]
    snapshot.nodes = {name for name in (*names, *(j.node for j in jobs)) if name}.union(*listening.values())
    if not slurmds:
        snapshot.nodes |= nodes_named(hierarchies)
    snapshot.sees_slurm = bool(daemons)
    snapshot.sees_all_jobs = bool(daemons or jobs or listening) and not strange
    if not daemons and not jobs:
        _ask_slurmstepds(snapshot, listening)
    _follow_tree(snapshot, _place_daemons(host, snapshot, [d for d in daemons if d.name != SLURMD], listening), slurmds)

    for job in snapshot.jobs:
        for pid in [pid for pid in job.steps if pid not in snapshot.processes]:
            # It has ended, or /proc hides it. Asking for its affinity tells which.
            if snapshot.sees_slurm or not host.affinity(pid):
                del job.steps[pid]
    return snapshot
