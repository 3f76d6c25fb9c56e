"""`slurmkit top` without the drawing: choose how to reach each node, and keep a report up to date."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from slurmkit.errors import BadValueError, SlurmCommandError, SlurmkitError
from slurmkit.escaping import printable, quoted
from slurmkit.host import Host
from slurmkit.model.job import MOVED, ON_NODES, RUNNING, Job, UnknownJobError
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.controller import connect
from slurmkit.slurm.node_facts import node_facts
from slurmkit.usage.live.measurements import NodeUsage
from slurmkit.usage.live.report import TopReport, build_report
from slurmkit.usage.live.snapshot import take_snapshot
from slurmkit.usage.live.sources import NodeResults, ProbeSettings, from_ssh, from_step, from_this_machine
from slurmkit.usage.live.window import REFRESH_SECONDS

MOST_STEPS = 32
ASK_AFTER_CHANGE_SECONDS, ASK_ANYWAY_SECONDS = 4.0, 30.0
_SWITCHED_OFF = frozenset({"POWERED_DOWN", "POWERING_DOWN", "POWER", "FUTURE"})


def _local_nodes(host: Host) -> list[str]:
    """The Slurm nodes that this machine is. The controller is asked only if nothing here tells."""
    snapshot, short = take_snapshot(host), host.short_hostname()
    if snapshot.nodes:
        return sorted(snapshot.nodes)
    try:
        nodes = connect().nodes()
    except SlurmCommandError:
        if not snapshot.sees_all_jobs:
            raise
        nodes = []
    names = [node.name for node in nodes if node.hostname.partition(".")[0] == short]
    return names[:1] or ([short] if snapshot.sees_all_jobs or snapshot.strange_cgroups else [])


class Collector:
    """Use it as a context manager, so that no step and no ssh outlives it."""

    def __init__(
        self, settings: ProbeSettings, job_ids: Sequence[str], users: Sequence[str] = (), cluster: str | None = None
    ) -> None:
        self.cluster = cluster  # None for this machine's own
        self.settings, self.job_ids, self.users, self.host = settings, job_ids, users, Host()
        self.results = NodeResults()
        self.notes: list[str] = []
        self._threads: list[threading.Thread] = []
        self._jobs: list[Job] | None = None
        self._trouble: str | None = None
        self._asked_at, self._asking_took = float("-inf"), 0.0
        self._seen: set[object] = set()
        self._slurms_gpus: dict[str, int] | None = None

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.results.closing.set()
        for thread in self._threads:
            thread.join(15)

    def _launch(self, source: Callable[..., None], nodes: Sequence[str], argument: Any) -> None:
        def run() -> None:
            try:
                source(self.results, nodes, self.settings, argument)
            except Exception as error:  # shown beside the nodes that it cost us; a thread has nobody to raise to
                for node in nodes:
                    self.results.post(node, str(error) or type(error).__name__)

        if nodes:
            self.results.latest.update(dict.fromkeys(nodes))
            self._threads.append(threading.Thread(target=run, daemon=True))
            self._threads[-1].start()

    def _fetch_jobs(self, *, layouts: bool) -> list[Job]:
        only = self.job_ids[0] if len(self.job_ids) == 1 else None
        return connect(self.cluster).jobs(only, layouts=layouts)

    def _running_jobs(self) -> list[Job]:
        jobs = self._fetch_jobs(layouts=False)
        running: dict[int, Job] = {}
        for job_id in self.job_ids:
            if not (parts := [job for job in jobs if job.answers_to(job_id)]):
                raise UnknownJobError(job_id)
            if parts[0].state == MOVED:
                sibling = printable(next(iter(parts[0].siblings), "NAME"))
                raise SlurmkitError(f"another cluster of the federation has job {job_id}; add -M {sibling}")
            if not any(job.state in ON_NODES for job in parts):
                raise SlurmkitError(f"job {job_id} is {parts[0].state}, and only a job that runs has CPUs to show")
            running |= {job.job_id: job for job in parts if job.state in ON_NODES}
        return list(running.values())

    def _users_jobs(self) -> list[Job]:
        jobs = [job for job in self._fetch_jobs(layouts=False) if job.user in self.users and job.state in ON_NODES]
        if not jobs:
            self.notes.append(f"{' or '.join(self.users)} has no running job that you can see")
        return jobs

    def _start_ssh(self, only: Sequence[str]) -> None:
        nodes = {node.name: node for node in connect(self.cluster).nodes()}
        if missing := [name for name in only if name not in nodes]:
            raise BadValueError(f"Slurm has no node {quoted(missing[0])}; `sinfo -N` lists them")
        names = list(only) or [name for name, node in nodes.items() if not node.states & _SWITCHED_OFF]
        self._launch(from_ssh, names, {name: nodes[name].hostname for name in names})

    def _start_steps(self, jobs: list[Job], only: Sequence[str]) -> None:
        """Start one step for each job that has nodes which nothing else reaches."""
        here = () if self.cluster else take_snapshot(self.host).nodes
        plan: dict[Job, list[str]] = {}
        local, covered = [], set()
        for job in sorted(jobs, key=lambda job: job.user_id != os.geteuid()):
            nodes = [node for node in job.nodes if node not in covered and (not only or node in only)]
            covered.update(nodes)
            mine = job.user_id == os.geteuid() and job.state == "RUNNING"
            if mine and not (len(nodes) == 1 and nodes[0] in here):
                if nodes:
                    plan[job] = nodes
            else:
                cause = f"is {job.user}'s" if job.state == "RUNNING" else f"is {job.state}"
                reason = f"job {job.job_id} {cause}, so you cannot run a step in it; add --cluster to use ssh"
                for node in nodes:
                    if node in here:
                        local.append(node)
                    else:
                        self.results.post(node, reason)
        if not covered:
            raise BadValueError(
                f"--node names none of the nodes of job {self.job_ids[0]}; leave it out to see them all"
            )
        if len(plan) > MOST_STEPS:
            raise BadValueError(f"that would start steps in {len(plan)} jobs; name up to {MOST_STEPS}, such as 1234_5")
        if plan and installed_release().overlap_shares_only_cpus:
            seconds = min(self.settings.window_seconds, REFRESH_SECONDS)
            self.settings = dataclasses.replace(self.settings, once=True, window_seconds=seconds)
            self.notes.append("took one short sample: before Slurm 22.05, a step that kept watch would block the job's")
        self._launch(from_this_machine, local, self.host)
        for job, nodes in plan.items():
            self._launch(from_step, nodes, job)

    def start(self, only: Sequence[str], by_ssh: bool) -> None:
        """Begin to watch the nodes. `only` limits them."""
        if self.job_ids and not by_ssh:
            self._start_steps(self._running_jobs(), only)
        elif self.job_ids:
            nodes = list(dict.fromkeys(n for job in self._running_jobs() for n in job.nodes if not only or n in only))
            self._start_ssh(nodes or only)
        elif by_ssh and self.users and not only:
            if nodes := list(dict.fromkeys(node for job in self._users_jobs() for node in job.nodes)):
                self._start_ssh(nodes)
        elif by_ssh:
            self._start_ssh(only)
        elif only:
            here = () if self.cluster else take_snapshot(self.host).nodes or {self.host.short_hostname()}
            if elsewhere := [node for node in only if node not in here]:
                self._start_ssh(elsewhere)
            self._launch(from_this_machine, [node for node in only if node in here], self.host)
        elif not self.cluster and (nodes := _local_nodes(self.host)):
            self._launch(from_this_machine, nodes, self.host)
        elif self.users:
            if jobs := self._users_jobs():
                self._start_steps(jobs, only)
        else:
            whose = "that cluster's" if self.cluster else "Slurm's"
            raise SlurmkitError(
                f"{printable(self.host.hostname())} is not one of {whose} nodes; "
                "give the id of one of your jobs, or use --user, --node or --cluster"
            )

    def finish(self) -> None:
        """Wait until every node has answered or failed. Only for `once`."""
        while None in self.results.latest.values() and any(thread.is_alive() for thread in self._threads):
            self.results.changed.wait(0.2)
            self.results.changed.clear()

    def _keep_jobs_fresh(self, usages: dict[str, NodeUsage]) -> bool:
        """Ask when jobs have come or gone, and seldom otherwise. Returns whether the answer is newer than that."""
        seen: set[object] = {(n, j.sluid, j.job_id, bool(j.pids)) for n, usage in usages.items() for j in usage.jobs}
        began = time.monotonic()
        pause = ASK_AFTER_CHANGE_SECONDS if seen != self._seen else ASK_ANYWAY_SECONDS
        if began - self._asked_at < max(pause, 20 * self._asking_took):  # a slow controller is asked less still
            return seen == self._seen
        try:
            self._jobs, self._trouble = self._fetch_jobs(layouts=True), None
        except SlurmCommandError as error:
            self._jobs, self._trouble = None, f"showing only what the kernel knows, because {error}"
        self._seen, self._asked_at = seen, time.monotonic()
        self._asking_took = self._asked_at - began
        return True

    def _count_gpus(self, usages: dict[str, NodeUsage]) -> dict[str, int]:
        """Ask how many GPUs Slurm has on each node, once, and only if it has granted one that NVML shows."""
        if self._slurms_gpus is None:
            held = (node for job in self._jobs or () for node, layout in job.layout.items() if "gpu" in layout.gres)
            if any(node in usages and usages[node].gpus for node in held):
                found = node_facts(list(self.results.latest), self.cluster)
                self._slurms_gpus = {node: facts.gpus for node, facts in found.items()}
        return self._slurms_gpus or {}

    def _have_ended(self) -> bool:
        if not self.job_ids or self._jobs is None:
            return False
        running = (job for job in self._jobs if job.state in RUNNING)
        return not any(job.answers_to(job_id) for job in running for job_id in self.job_ids)

    def report(self) -> TopReport:
        latest = dict(self.results.latest)
        usages = {node: usage for node, usage in latest.items() if isinstance(usage, NodeUsage)}
        fresh = any(latest.values()) and self._keep_jobs_fresh(usages)
        report = build_report(
            usages, self._jobs, self.job_ids, users=self.users, fresh=fresh, slurms_gpus=self._count_gpus(usages)
        )
        report.notes[:0] = self.notes
        if self._trouble:
            report.lacks(self._trouble)
        if self._have_ended():  # which is why its step gives no answer
            report.notes.append(f"job {', '.join(self.job_ids)} has ended")
            return report
        for node, reason in latest.items():
            if isinstance(reason, str):
                report.unreachable.append(node)
                report.lacks(f"{node} is unreachable: {reason}")
        if waiting := [node for node, result in latest.items() if result is None]:
            report.lacks(f"waiting for {waiting[0]}" + (f" and {len(waiting) - 1} more" if waiting[1:] else ""))
        return report
