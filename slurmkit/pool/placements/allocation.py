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
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements import worker_steps
from slurmkit.pool.placements.background import Poll
from slurmkit.pool.placements.folder import end_of_log
from slurmkit.pool.placements.placement import Listener, WorkerGroup, logger
from slurmkit.pool.placements.remote import FAILED_STARTS, NODE_PROGRAM, START_SECONDS, Remote
from slurmkit.pool.placements.scaling import workers_per_node
from slurmkit.pool.protocol.messages import Greeting
from slurmkit.slurm import squeue
from slurmkit.slurm.srun import stop

STRAGGLER_SECONDS = 30  # how long the first nodes wait for the rest, or they would take every short task
EXIT_SECONDS = 5
STOP_SECONDS = 10


@dataclass
class WorkerStep:
    name: str
    srun: subprocess.Popen[bytes]
    deadline: float | None  # to connect, or after a disconnection to exit; by `awake_seconds`


class InSteps(Remote):
    def __init__(self, options: Options, listener: Listener, job: Allocation) -> None:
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
        self._ending: list[subprocess.Popen[bytes]] = []
        self._job_id, self._poll, self._was_in_doubt = job.job_id, Poll(), False
        super().__init__(options, listener, list(job.nodes), threads, worker_steps.whole_job_variables(os.environ))

    def label(self, name: str, node: str) -> str:
        return f"the step on {node}"

    def is_open(self) -> bool:
        return self._opens_at is not None and time.monotonic() >= self._opens_at

    def on_connected(self, group: WorkerGroup, greeting: Greeting) -> None:
        if self._opens_at is None:
            self._opens_at = time.monotonic() + STRAGGLER_SECONDS

    def on_no_workers(self, group: WorkerGroup, cause: str) -> None:
        node = next(node for node, step in self._steps.items() if step.name == group.name)
        self._end_step(node, cause)  # its successor shows whether workers can start there at all

    def rescale(self, waiting: int, closing: bool) -> None:
        self._excuse_if_suspended(self.find_quiet())
        for node, step in list(self._steps.items()):
            if cause := self._why_ended(step):
                self._end_step(node, cause)
        for node in self._plan if waiting else ():
            if node not in self._steps:
                self._start(node)
        if self.groups and all(step.name in self.groups for step in self._steps.values()):
            self._opens_at = 0.0

    def _excuse_if_suspended(self, quiet: set[str]) -> None:
        """Under salloc, the driver runs on while its steps are suspended."""
        if (done := self._poll.collect()) and not done.exception() and done.result() in squeue.SUSPENDED_STATES:
            for step in self._steps.values():
                self.excuse(step.name)
                if step.name not in self.groups:
                    step.deadline = self.awake_seconds + START_SECONDS
        late = self.awake_seconds + START_SECONDS - STRAGGLER_SECONDS
        in_doubt = bool(quiet) or any(
            step.name not in self.groups and (step.deadline or 0) < late for step in self._steps.values()
        )
        if in_doubt and not self._was_in_doubt:
            self._poll.hurry()
        self._was_in_doubt = in_doubt
        if in_doubt and self._poll.is_due():
            self._poll.start(lambda: squeue.state_of(self._job_id))

    def _end_step(self, node: str, cause: str) -> None:
        step = self._steps.pop(node)
        step.srun.terminate()  # srun kills its step, which on a hung node takes long
        self._ending = [srun for srun in (*self._ending, step.srun) if srun.poll() is None]
        had_connected = step.name in self.groups
        self.disown(step.name, cause)
        if had_connected:
            self._failed_starts[node] = 0
        else:
            self._on_failed_start(node, cause)

    def _start(self, node: str) -> None:
        name = f"{node}.{next(self._numbers)}"
        command = python_command(NODE_PROGRAM, "run_step", str(self.folder), name, str(self._plan[node]))
        try:
            srun = worker_steps.start(self._parts[node], command, self.log(name), self._environment, self._directory)
        except SlurmCommandError as error:
            raise WorkerStartError(str(error)) from None
        self._steps[node] = WorkerStep(name, srun, self.awake_seconds + START_SECONDS)

    def _why_ended(self, step: WorkerStep) -> str | None:
        is_connected = step.name in self.groups and step.name not in self.disconnected
        if is_connected:
            step.deadline = None
        elif step.deadline is None:
            step.deadline = self.awake_seconds + EXIT_SECONDS  # by then srun has written why
        if step.srun.poll() is not None:
            cause = f"ended: srun {describe_exit(step.srun.returncode)}"
        elif self.is_hung(step.name) if step.deadline is None else self.awake_seconds >= step.deadline:
            cause = "stopped answering" if step.name in self.groups else f"did not connect in {START_SECONDS} s"
        else:
            return None
        return cause + end_of_log(self.log(step.name))

    def _on_failed_start(self, node: str, cause: str) -> None:
        self._failed_starts[node] += 1
        if self._failed_starts[node] >= FAILED_STARTS:
            del self._plan[node]
            if not self._plan:
                raise WorkerStartError(f"workers cannot start: the step on {node} {cause}")
            logger.warning(f"going on without {node}, where workers cannot start: its step {cause}")

    def end_workers(self) -> bool:
        stop([*self._ending, *(step.srun for step in self._steps.values())], STOP_SECONDS)
        return True
