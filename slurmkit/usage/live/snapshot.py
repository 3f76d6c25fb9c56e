"""One look at this machine: every process, and the job and step that it is in. Never contacts the controller."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from slurmkit.context import NAMED_STEPS
from slurmkit.errors import SlurmCommandError
from slurmkit.host import Host
from slurmkit.host.cgroup_paths import JobCgroup, job_of_cgroup, node_of_directory, step_of_slurmstepd
from slurmkit.host.nvml import GpuUse
from slurmkit.host.processes import Cgroup, Process
from slurmkit.host.scan import cgroup_mounts, scan_cgroups, scan_processes
from slurmkit.host.topology import cpu_ticks
from slurmkit.notation.cpulist import parse_cpu_list
from slurmkit.slurm.scontrol import list_pids

SLURMD, SLURMSTEPD = b"slurmd", b"slurmstepd"
# Below slurmstepd's own directories there are only jobs, and `system`, where it waits for them.
_AMONG_JOBS = re.compile(r"(?:slurmstepd[^/]*\.scope|/slurm(?:_[^/]+)?)/(?!(?:system|slurmd)(?:/|$))")


def find_daemons(processes: Iterable[Process]) -> list[Process]:
    """Pick out slurmd and slurmstepd.

    Anyone can give a process these names, so they must be root's, unless Slurm itself runs without root.
    """
    named = [process for process in processes if process.name in (SLURMD, SLURMSTEPD)]
    owners = {0} if any(p.uid == 0 for p in named) else {p.uid for p in named if p.name == SLURMD}
    return [process for process in named if process.uid in owners]


def node_of_slurmd(host: Host, pid: int) -> str | None:
    """The name in `slurmd -N NAME`."""
    given = re.search(r"\0-[A-Za-z]*?N\0?([^\0]+)", host.read(f"/proc/{pid}/cmdline"))
    return given[1] if given else None


def _is_roots(path: str) -> bool:
    try:
        return os.lstat(path).st_uid == 0
    except (OSError, ValueError):
        return False


def listening_steps(host: Host) -> dict[tuple[int, str], set[str]]:
    """The nodes on this machine of each (job id, step), from the names of slurmstepd's sockets."""
    steps: dict[tuple[int, str], set[str]] = {}
    sockets = re.findall(r" (/\S*/([^/\s]+)_(\d{1,10})\.(\d+)(?:\.\d+)?)$", host.read("/proc/net/unix"), re.M | re.A)
    for path, node, job_id, step in set(sockets):
        if _is_roots(host.root + path):  # anyone can make a socket with such a name
            steps.setdefault((int(job_id), NAMED_STEPS.get(step, step)), set()).add(node)
    return steps


@dataclass
class JobOnNode:
    """What the kernel shows of one job on one node, at one moment."""

    node: str | None
    job_id: int | None
    sluid: str | None = None
    user_id: int | None = None
    steps: dict[int, str | None] = field(default_factory=dict)  # each of the job's PIDs, with its step
    daemons: set[int] = field(default_factory=set)  # its slurmstepds
    has_unlisted: bool = False  # it has processes whose PIDs we cannot learn
    cpuset: tuple[int, ...] = ()
    step_cpusets: dict[str, tuple[int, ...]] = field(default_factory=dict)
    cpu_microseconds: int | None = None
    memory: Cgroup | None = None
    oom_kills: int = 0

    @property
    def key(self) -> tuple[str | None, int | str | None]:
        return self.node, self.sluid or self.job_id


def nodes_named(hierarchies: Iterable[list[Cgroup]]) -> set[str]:
    """Where a machine runs several slurmds, each has a cgroup that bears its node's name, even with no job."""
    paths = (os.fsdecode(group.path) for groups in hierarchies for group in groups)
    own = (path for path in paths if path.endswith(".scope") or path.count("/") == 1)  # in v2, and in v1
    return {node for path in own if (node := node_of_directory(path.rpartition("/")[2]))}


def _add_limits(job: JobOnNode, place: JobCgroup, group: Cgroup) -> None:
    cpuset = parse_cpu_list(group.cpuset.decode("ascii", "replace")) if group.cpuset else ()
    job.oom_kills = max(job.oom_kills, group.oom_kills)
    if place.step:
        if cpuset and place.below in ([], ["user"]):  # v1, and v2
            job.step_cpusets[place.step] = cpuset
    elif not place.below:
        job.cpuset = job.cpuset or cpuset
        if group.cpu_microseconds >= 0:
            job.cpu_microseconds = group.cpu_microseconds
        if group.anonymous_bytes >= 0:
            job.memory = group


def _add_pids(job: JobOnNode, place: JobCgroup, group: Cgroup) -> None:
    if place.below == ["slurm"] or not (place.step or place.below):  # where v2, and v1, keep slurmstepd
        job.daemons.update(group.pids or ())
    else:
        job.steps.update((pid, place.step) for pid in group.pids or () if pid)
    job.has_unlisted |= group.pids is None or 0 in group.pids


def jobs_in_cgroups(hierarchies: Iterable[list[Cgroup]]) -> tuple[list[JobOnNode], list[str]]:
    """The jobs, and the paths that look like jobs' but fit no layout. A job's PIDs are from its first hierarchy."""
    jobs: dict[tuple[object, ...], JobOnNode] = {}
    strange = []
    for groups in hierarchies:
        listed_already = set(jobs)
        for group in groups:
            path = os.fsdecode(group.path)
            if not (place := job_of_cgroup(path)):
                if group.pids != () and _AMONG_JOBS.search(path):
                    strange.append(path)
                continue
            key = place.node, place.job
            if key not in jobs:
                jobs[key] = JobOnNode(place.node, place.job_id, place.sluid, place.user_id)
            _add_limits(jobs[key], place, group)
            if key not in listed_already:
                _add_pids(jobs[key], place, group)
    return list(jobs.values()), strange


Owner = tuple[JobOnNode, "str | None"]  # a job on a node, and a step


@dataclass
class NodeSnapshot:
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
    gpu_readings: list[dict[int, float]] = field(default_factory=list)  # of their use, since the snapshot before

    def job(self, node: str | None, job_id: int) -> JobOnNode:
        found = next((j for j in self.jobs if j.job_id == job_id and j.node in (node, None)), None)
        if not found:
            self.jobs.append(found := JobOnNode(node, job_id))
        return found

    def owner(self, pid: int) -> Owner | None:
        return next(((j, j.steps[pid]) for j in self.jobs if pid in j.steps), None)


def _children(snapshot: NodeSnapshot, daemon: Process) -> list[Process]:
    return [process for process in snapshot.processes.values() if process.parent == daemon.pid]


def _node_of_step(host: Host, snapshot: NodeSnapshot, daemon: Process, candidates: set[str]) -> str | None:
    if len(candidates) == 1:
        return next(iter(candidates))
    names = (host.environment(child.pid).get("SLURMD_NODENAME") for child in _children(snapshot, daemon))
    return next((name for name in names if name in candidates), None)


def _has_tasks(host: Host, snapshot: NodeSnapshot, daemon: Process) -> bool:
    """Tell whether a step has tasks. While it starts or ends, a child has slurmstepd's name, or no command line."""
    return any(
        child.name != SLURMSTEPD and host.read(f"/proc/{child.pid}/cmdline") for child in _children(snapshot, daemon)
    )


def _place_daemons(
    host: Host, snapshot: NodeSnapshot, daemons: list[Process], listening: dict[tuple[int, str], set[str]]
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


def _follow_tree(snapshot: NodeSnapshot, daemons: dict[int, Owner], slurmds: list[Process]) -> None:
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


def _ask_slurmstepds(snapshot: NodeSnapshot, listening: dict[tuple[int, str], set[str]]) -> None:
    """Ask each slurmstepd for its processes, where no cgroup or process tree tells. It answers only its job's owner."""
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


def take_snapshot(host: Host) -> NodeSnapshot:
    hierarchies = [scan_cgroups(host, mount) for mount in cgroup_mounts(host)]
    jobs, strange = jobs_in_cgroups(hierarchies)
    snapshot = NodeSnapshot(time.monotonic(), cpu_ticks(host), {}, {}, jobs, strange)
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
