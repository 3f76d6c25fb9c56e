"""One look at this machine: every process, and the job and step that it is in. Never contacts the controller."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from operator import attrgetter

from slurmkit.errors import SlurmCommandError
from slurmkit.host import Host
from slurmkit.host.scan import Task, cgroup_mounts, scan_cgroups, scan_tasks
from slurmkit.host.topology import cpu_ticks
from slurmkit.monitor.cgroups import Footprint, nodes_named, read_footprints
from slurmkit.monitor.daemons import (
    SLURMD,
    SLURMSTEPD,
    find_daemons,
    listening_steps,
    node_of_slurmd,
    step_of_slurmstepd,
)
from slurmkit.slurm.from_commands import list_pids

Owner = tuple[Footprint, "str | None"]  # a job on a node, and a step


@dataclass
class Census:
    clock: float
    cpu_ticks: dict[int, tuple[int, int]]
    processes: dict[int, Task]
    threads: dict[int, list[Task]]  # of the processes that have several
    footprints: list[Footprint]
    strange_cgroups: list[str]
    nodes: set[str] = field(default_factory=set)  # the Slurm nodes that are seen to be this machine
    sees_slurm: bool = False  # false under hidepid, in a container, and on a machine that is no node
    sees_all_jobs: bool = False  # whether a job that left no footprint can be said to have no process

    def footprint(self, node: str | None, job_id: int) -> Footprint:
        found = next((f for f in self.footprints if f.job_id == job_id and f.node in (node, None)), None)
        if not found:
            self.footprints.append(found := Footprint(node, job_id))
        return found

    def owner(self, pid: int) -> Owner | None:
        return next(((f, f.steps[pid]) for f in self.footprints if pid in f.steps), None)


def _children(census: Census, daemon: Task) -> list[Task]:
    return [process for process in census.processes.values() if process.parent == daemon.pid]


def _node_of_step(host: Host, census: Census, daemon: Task, candidates: set[str]) -> str | None:
    if len(candidates) == 1:
        return next(iter(candidates))
    names = (host.environment(task.pid).get("SLURMD_NODENAME") for task in _children(census, daemon))
    return next((name for name in names if name in candidates), None)


def _has_tasks(host: Host, census: Census, daemon: Task) -> bool:
    """Not while the step starts or ends: a child then has slurmstepd's name, or no command line."""
    return any(task.name != SLURMSTEPD and host.read(f"/proc/{task.pid}/cmdline") for task in _children(census, daemon))


def _place_daemons(
    host: Host, census: Census, daemons: list[Task], listening: dict[tuple[int, str], set[str]]
) -> dict[int, Owner]:
    """Give each slurmstepd to its job. Its title is also what tells a SLUID's job id."""
    by_cgroup = {pid: f for f in census.footprints for pid in (*f.daemons, *f.steps)}
    owners: dict[int, Owner] = {}
    # Those in a job's cgroup go first, so that the others can find that job by its id.
    for daemon in sorted(daemons, key=lambda daemon: daemon.pid not in by_cgroup):
        if not (title := step_of_slurmstepd(host, daemon.pid)):
            continue
        job_id, step = title
        if not (footprint := by_cgroup.get(daemon.pid)):
            candidates = listening.get(title) or census.nodes
            node = _node_of_step(host, census, daemon, candidates) if candidates else None
            if candidates and not node:  # one of several slurmds here started it, and we may not read which
                for unsure in listening.get(title, ()) if _has_tasks(host, census, daemon) else ():
                    census.footprint(unsure, job_id).has_unlisted |= step != "extern"
                continue
            footprint = census.footprint(node, job_id)
        footprint.job_id = footprint.job_id or job_id
        footprint.steps.pop(daemon.pid, None)
        footprint.daemons.add(daemon.pid)
        owners[daemon.pid] = footprint, step
    return owners


def _follow_tree(census: Census, daemons: dict[int, Owner], slurmds: list[Task]) -> None:
    """What is in no job's cgroup belongs where its nearest ancestor does; an orphan, where its session began."""
    processes = census.processes
    owners: dict[int, Owner] = {pid: (f, step) for f in census.footprints for pid, step in f.steps.items()}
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


def _ask_slurmstepds(census: Census, listening: dict[tuple[int, str], set[str]]) -> None:
    """With neither cgroups nor a process tree to read. slurmstepd answers only its job's owner."""
    for node in census.nodes:
        try:
            listed = list_pids(node)
        except SlurmCommandError:
            listed = []
        for pid, job_id, step in listed:
            census.footprint(node, job_id).steps[pid] = step
        answered = {(job_id, step) for _, job_id, step in listed}
        for (job_id, step), nodes in listening.items():
            if node in nodes and (job_id, step) not in answered:
                census.footprint(node, job_id).has_unlisted = True


def take_census(host: Host) -> Census:
    hierarchies = [scan_cgroups(host, mount) for mount in cgroup_mounts(host)]
    footprints, strange = read_footprints(hierarchies)
    census = Census(time.monotonic(), cpu_ticks(host), {}, {}, footprints, strange)
    for task in scan_tasks(host):
        if task.tid:
            census.threads.setdefault(task.pid, []).append(task)
        else:
            census.processes[task.pid] = task

    daemons = find_daemons(census.processes.values())
    listening = listening_steps(host)
    slurmds = [daemon for daemon in daemons if daemon.name == SLURMD]
    names = [node_of_slurmd(host, daemon.pid) for daemon in slurmds]
    census.nodes = {name for name in (*names, *(f.node for f in footprints)) if name}.union(*listening.values())
    if not slurmds:
        census.nodes |= nodes_named(hierarchies)
    census.sees_slurm = bool(daemons)
    census.sees_all_jobs = bool(daemons or footprints or listening) and not strange
    if not daemons and not footprints:
        _ask_slurmstepds(census, listening)
    _follow_tree(census, _place_daemons(host, census, [d for d in daemons if d.name != SLURMD], listening), slurmds)

    for footprint in census.footprints:
        for pid in [pid for pid in footprint.steps if pid not in census.processes]:
            # It has ended, or /proc hides it. Asking for its affinity tells which.
            if census.sees_slurm or not host.affinity(pid):
                del footprint.steps[pid]
    return census
