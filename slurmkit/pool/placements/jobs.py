"""`where="jobs"`: one job for each worker or shared GPU, submitted when tasks wait and cancelled when none does."""

from __future__ import annotations

import math
import time

from slurmkit.host.interpreter import python_command
from slurmkit.model.job import Job
from slurmkit.pool.causes import RELEASED, UNRESPONSIVE, Cause
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements import losses
from slurmkit.pool.placements.job_set import JobRequest
from slurmkit.pool.placements.job_tracker import JobTracker
from slurmkit.pool.placements.placement import Listener, logger
from slurmkit.pool.placements.remote import NODE_PROGRAM, Remote
from slurmkit.pool.placements.scaling import jobs_to_come
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import Greeting, Order, Run
from slurmkit.slurm import sbatch


class InJobs(Remote):
    def __init__(self, options: Options, listener: Listener) -> None:
        request = JobRequest(options)
        super().__init__(options, listener, request.max_workers, [], request.threads_per_worker, {})
        self._tracker = JobTracker(self.pool_folder, python_command(NODE_PROGRAM, "run_job", str(self.folder)))
        self._jobs = self._tracker.add_set(request, str(request.workers_per_job))

    def label(self, name: str, node: str) -> str:
        return f"job {name} on {node}"

    def is_known(self, name: str) -> bool:
        return super().is_known(name) or name in self._jobs.released

    def on_connected(self, group: WorkerGroup, greeting: Greeting) -> None:
        group.ends = time.monotonic() + (greeting.seconds_left or math.inf)
        self._jobs.on_connected(group.name)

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
        self._release(group.name)

    def rescale(self, waiting: int, closing: bool) -> None:
        quiet = self.find_quiet()
        lost, suspended = self._tracker.poll(quiet, self.disconnected)
        for name, entry in lost.items():
            self._release(name, self.explained(name, self._cause_of_loss(self.groups[name], entry)))
        for name in suspended:
            self.excuse(name)
        for name in quiet:
            if name in self.groups and self.is_hung(name):
                self._release(name, self.explained(name, UNRESPONSIVE))
        self._release_idle(waiting, closing)
        free, each = sum(len(group.free) for group in self.groups.values()), self._jobs.request.workers_per_job
        for name in self._jobs.resize(jobs_to_come(waiting, free, len(self.groups), self.max_workers, each)):
            self._release(name)
        self.on_agent_closed()  # also for those that are overdue

    def on_agent_closed(self) -> None:
        super().on_agent_closed()
        self._tracker.cancel_released(not_yet=self.closing_agents.awaited)

    def _cause_of_loss(self, group: WorkerGroup, entry: Job | None) -> Cause:
        if entry is None:
            return UNRESPONSIVE
        late_seconds, life_seconds = group.last_batch_began - group.joined, time.monotonic() - group.began
        return losses.of_working_job(entry, self._jobs.time_limit, late_seconds, life_seconds)

    def _release(self, name: str, cause: Cause = RELEASED) -> None:
        self._jobs.release(name)
        self.disown(name, cause)

    def _release_idle(self, waiting: int, closing: bool) -> None:
        now, linger = time.monotonic(), self._jobs.linger
        linger.note_load(now, is_busy=any(group.running for group in self.groups.values()), is_short=waiting > 0)
        seconds = linger.seconds
        for group in list(self.groups.values()):
            is_spare = not waiting and (closing or now - group.idle_since >= seconds)
            if not group.running and (is_spare or not group.takes_tasks):
                if is_spare:
                    linger.note_release(group.idle_since)
                self.ask_to_close(group.name)
                self._release(group.name)

    def end_workers(self) -> bool:
        return self._tracker.cancel_all()
