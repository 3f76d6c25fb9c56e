"""`where="jobs"`: one job for each worker or shared GPU, submitted when tasks wait and cancelled when none does."""

from __future__ import annotations

import functools
import json
import math
import time
from collections import defaultdict
from collections.abc import Mapping

from slurmkit.host.interpreter import python_command
from slurmkit.model.job import Job
from slurmkit.notation.sizes import format_bytes
from slurmkit.pool.causes import RELEASED, UNRESPONSIVE, Cause
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements import losses, sbatch_options
from slurmkit.pool.placements.job_set import JobRequest, JobSet
from slurmkit.pool.placements.job_sizes import NodeSizes, divide_workers
from slurmkit.pool.placements.job_tracker import JobTracker
from slurmkit.pool.placements.placement import Listener, logger
from slurmkit.pool.placements.remote import NODE_PROGRAM, Remote
from slurmkit.pool.room import NO_NEED, Need, Room
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import Greeting, Order, Run
from slurmkit.slurm import sbatch


class InJobs(Remote):
    """It has a set of jobs for each `Need.kind_of_node`."""

    def __init__(self, options: Options, listener: Listener) -> None:
        request = self._request = JobRequest(options)
        super().__init__(options, listener, request.max_workers, [], request.threads_per_worker, {})
        self._tracker = JobTracker(self.pool_folder, python_command(NODE_PROGRAM, "run_job", str(self.folder)))
        self._sets: dict[Need, JobSet] = {}
        self._kinds: list[Need] = []  # by the number with which their jobs greet
        self._memory_bytes: dict[Need, int] = {}  # that Slurm has given such jobs
        self._refusals: dict[Need, str] = {}

    def label(self, name: str, node: str) -> str:
        return f"job {name} on {node}"

    def is_known(self, name: str) -> bool:
        return super().is_known(name) or any(name in jobs.released for jobs in self._sets.values())

    def on_connected(self, group: WorkerGroup, greeting: Greeting) -> None:
        group.ends = time.monotonic() + (greeting.seconds_left or math.inf)
        kind = self._kinds[greeting.job_set]
        group.room = Room(group.workers, group.room.node, self.worker_size, job_for=kind)
        self._memory_bytes[kind] = greeting.memory_bytes
        self._sets[kind].on_connected(group.name)

    def send(self, group: WorkerGroup, order: Order) -> None:
        if isinstance(order, Run):
            self.groups[group.name].last_batch_began = time.monotonic()
        super().send(group, order)

    def warn_tasks(self, number: int, steps_have_it: bool) -> None:
        def on_error(error: BaseException) -> None:
            logger.warning(f"the workers' jobs could not be sent the driver's warning signal: {error}")

        names = sorted(self.groups.keys() - self.disconnected)
        start_thread("slurm", lambda: sbatch.signal_scripts(names, number), on_error)

    def on_no_workers(self, group: WorkerGroup, cause: str) -> None:
        logger.warning(f"replacing {group.label}, as {cause}")
        self._release(group.name, self._set_of(group))

    @functools.cached_property
    def _nodes(self) -> NodeSizes:
        return NodeSizes.read(sbatch_options.partitions(self._request.sbatch, self._request.environment))

    def _grown_bytes(self, kind: Need) -> int | None:
        """Return the memory for a job that replaces one in which a task ran out. None if no job can have more."""
        before = self._memory_bytes.get(kind._replace(doublings=kind.doublings - 1))
        return before and self._nodes.doubled(before, kind.size or self.worker_size)

    def why_never(self, need: Need) -> str:
        if need in self._refusals:
            return self._refusals[need]
        if need.doublings and need not in self._sets and not self._grown_bytes(need):
            before = format_bytes(self._memory_bytes.get(need._replace(doublings=need.doublings - 1), 0))
            return f"its job had {before}, and {self._nodes.whose} has no more. Make the task smaller"
        return self._nodes.why_never(need.size) if need.size and need not in self._sets else ""

    def _add_set(self, kind: Need) -> None:
        request = self._request
        if kind != NO_NEED:
            request = request.resized(kind.size, self._grown_bytes(kind) if kind.doublings else None)
        arguments = request.workers_per_job, len(self._kinds), json.dumps(kind.size)
        self._sets[kind] = self._tracker.add_set(request, *map(str, arguments))
        self._kinds.append(kind)

    def _set_of(self, group: WorkerGroup) -> JobSet:
        return self._sets[group.room.job_for or NO_NEED]

    def rescale(self, demand: Mapping[Need, int], closing: bool) -> None:
        quiet = self.find_quiet()
        lost, suspended = self._tracker.poll(quiet, self.disconnected)
        for name, entry in lost.items():
            self._lose(self.groups[name], self._cause_of_loss(self.groups[name], entry))
        for name in suspended:
            self.excuse(name)
        for name in quiet:
            if name in self.groups and self.is_hung(name):
                self._lose(self.groups[name], UNRESPONSIVE)
        for kind in demand:
            if kind not in self._sets and not self.why_never(kind):
                self._add_set(kind)
        self._resize(demand, closing)
        self.on_agent_closed()  # also for those that are overdue

    def _resize(self, demand: Mapping[Need, int], closing: bool) -> None:
        groups: dict[Need | None, list[WorkerGroup]] = defaultdict(list)
        for group in self.groups.values():
            groups[group.room.job_for].append(group)
        # Those that have jobs come first, or few workers would be handed to and fro between many sizes.
        active = [kind for kind, jobs in self._sets.items() if jobs.working or jobs.coming or jobs.is_submitting]
        sets = {kind: self._sets[kind] for kind in (*active, *demand) if kind in self._sets}
        per_job = {kind: jobs.request.workers_per_job for kind, jobs in sets.items()}
        calls = {kind: demand.get(kind, 0) + sum(len(group.running) for group in groups[kind]) for kind in sets}
        wanted = {kind: math.ceil(count / per_job[kind]) for kind, count in calls.items() if kind not in self._refusals}
        allowed = divide_workers(wanted, per_job, self.max_workers)
        lacking = sum(max(count - len(groups[kind]), 0) * per_job[kind] for kind, count in allowed.items())
        is_full = lacking > self.max_workers - sum(group.workers for group in self.groups.values())
        for kind, jobs in sets.items():
            busiest_first = sorted(groups[kind], key=lambda group: -len(group.running)) if is_full else []
            for group in busiest_first[allowed.get(kind, 0) :]:
                group.takes_tasks = False  # another size needs its place
            self._release_idle(jobs, groups[kind], demand.get(kind, 0), closing)
        unused = self.max_workers - sum(jobs.most_jobs * per_job[kind] for kind, jobs in sets.items())
        for kind, jobs in sets.items():
            missing = allowed.get(kind, 0) - len(jobs.working) if kind in demand else 0
            coming = max(min(missing, jobs.most_jobs - len(jobs.working) + max(unused, 0) // per_job[kind]), 0)
            unused -= max(coming + len(jobs.working) - jobs.most_jobs, 0) * per_job[kind]
            self._ask_for(kind, jobs, coming)

    def _ask_for(self, kind: Need, jobs: JobSet, coming: int) -> None:
        """A size that Slurm refuses fails only its own tasks, unless it is the pool's."""
        try:
            for name in jobs.resize(coming):
                self._release(name, jobs)
        except WorkerStartError as error:
            if kind == NO_NEED:
                raise
            size = "a larger job" if kind.doublings else f"a job of {kind.size}"
            self._refusals[kind] = f"{size} is not to be had: {error}"

    def on_agent_closed(self) -> None:
        super().on_agent_closed()
        self._tracker.cancel_released(not_yet=self.closing_agents.awaited)

    def _cause_of_loss(self, group: WorkerGroup, entry: Job | None) -> Cause:
        if entry is None:
            return UNRESPONSIVE
        late_seconds, life_seconds = group.last_batch_began - group.joined, time.monotonic() - group.began
        return losses.of_working_job(entry, self._set_of(group).time_limit, late_seconds, life_seconds)

    def _lose(self, group: WorkerGroup, cause: Cause) -> None:
        self._release(group.name, self._set_of(group), self.explained(group.name, cause))

    def _release(self, name: str, jobs: JobSet, cause: Cause = RELEASED) -> None:
        jobs.release(name)
        self.disown(name, cause)

    def _release_idle(self, jobs: JobSet, groups: list[WorkerGroup], waiting: int, closing: bool) -> None:
        now, linger = time.monotonic(), jobs.linger
        linger.note_load(now, is_busy=any(group.running for group in groups), is_short=waiting > 0)
        seconds = linger.seconds
        for group in groups:
            is_spare = not waiting and (closing or now - group.idle_since >= seconds)
            if not group.running and (is_spare or not group.takes_tasks):
                if is_spare:
                    linger.note_release(group.idle_since)
                self.ask_to_close(group.name)
                self._release(group.name, jobs)

    def end_workers(self) -> bool:
        return self._tracker.cancel_all()
