"""`where="allocation"`: one step on each node of the current job, from the first task until the pool closes."""

from __future__ import annotations

import itertools
import os
import subprocess
import time
from dataclasses import dataclass

from slurmkit.context.allocation import Allocation
from slurmkit.context.clean_env import clean_env
from slurmkit.errors import SlurmCommandError
from slurmkit.host.interpreter import python_command
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements import worker_steps
from slurmkit.pool.placements.placement import OnReply, WorkerGroup
from slurmkit.pool.placements.remote import FAILED_STARTS, START_SECONDS, Remote, end_of_log, logger
from slurmkit.pool.placements.scaling import workers_per_node
from slurmkit.pool.process import describe_exit
from slurmkit.slurm.srun import stop

STRAGGLER_SECONDS = 30  # how long the first nodes wait for the rest, or they would take every short task
EXIT_SECONDS = 5
STOP_SECONDS = 10


@dataclass
class WorkerStep:
    name: str
    srun: subprocess.Popen[bytes]
    deadline: float | None  # to connect, or after a disconnection to exit


class InSteps(Remote):
    def __init__(self, options: Options, on_reply: OnReply, job: Allocation) -> None:
        threads = options.threads_per_worker
        self._parts = worker_steps.parts_of(job, os.environ)
        cpus = {name: part.cpus for name, part in self._parts.items()}
        self._plan = workers_per_node(cpus, threads, options.max_workers)
        if not self._plan:
            largest = max(cpus, key=cpus.__getitem__)
            logger.warning(
                f"no worker fits, so using 1: a worker needs {threads} CPUs, but the job has at most "
                f"{cpus[largest]} on a node. Ask Slurm for more with -c"
            )
            self._plan, threads = {largest: 1}, cpus[largest]
        self._environment, self._directory = clean_env(), os.getcwd()
        self._steps: dict[str, WorkerStep] = {}  # by node
        self._failed_starts = dict.fromkeys(self._plan, 0)
        self._numbers = itertools.count()
        self._opens_at: float | None = None
        super().__init__(options, on_reply, list(job.nodes), threads, worker_steps.whole_job_variables(os.environ))

    def label(self, name: str, node: str) -> str:
        return f"the step on {node}"

    def is_open(self) -> bool:
        return self._opens_at is not None and time.monotonic() >= self._opens_at

    def rescale(self, waiting: int, closing: bool) -> list[tuple[WorkerGroup, str]]:
        if self.refresh_groups() and self._opens_at is None:
            self._opens_at = time.monotonic() + STRAGGLER_SECONDS
        lost = []
        for node, step in list(self._steps.items()):
            if not (cause := self._why_ended(step)):
                continue
            del self._steps[node]
            group = self.groups.get(step.name)
            self.disown(step.name)
            if group:
                self._failed_starts[node] = 0
                lost.append((group, cause))
            else:
                self._on_failed_start(node, cause)
        for node in self._plan if waiting else ():
            if node not in self._steps:
                self._start(node)
        if self.groups and all(step.name in self.groups for step in self._steps.values()):
            self._opens_at = 0.0
        return lost

    def _start(self, node: str) -> None:
        name = f"{node}.{next(self._numbers)}"
        command = python_command("slurmkit.pool.node", "run_group", str(self.folder), name, str(self._plan[node]))
        try:
            srun = worker_steps.start(self._parts[node], command, self.log(name), self._environment, self._directory)
        except SlurmCommandError as error:
            raise WorkerStartError(str(error)) from None
        self._steps[node] = WorkerStep(name, srun, time.monotonic() + START_SECONDS)

    def _why_ended(self, step: WorkerStep) -> str | None:
        group, now = self.groups.get(step.name), time.monotonic()
        if group and group.usable:
            step.deadline = None
        elif step.deadline is None:
            step.deadline = now + EXIT_SECONDS  # by then srun has written why
        if step.srun.poll() is not None:
            return f"ended: srun {describe_exit(step.srun.returncode)}{end_of_log(self.log(step.name))}"
        if step.deadline is None or now < step.deadline:
            return None
        cause = "stopped answering" if group else f"did not connect in {START_SECONDS} s"
        cause += end_of_log(self.log(step.name))
        stop([step.srun], STOP_SECONDS)
        return cause

    def _on_failed_start(self, node: str, cause: str) -> None:
        self._failed_starts[node] += 1
        if self._failed_starts[node] >= FAILED_STARTS:
            del self._plan[node]
            if not self._plan:
                raise WorkerStartError(f"workers cannot start: the step on {node} {cause}")
            logger.warning(f"going on without {node}, where workers cannot start: its step {cause}")

    def end_workers(self) -> bool:
        stop([step.srun for step in self._steps.values()], STOP_SECONDS)
        return True
