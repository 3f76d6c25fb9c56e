"""`where="allocation"`: one step on each node of the current job, from the first task until the pool closes."""

from __future__ import annotations

import itertools
import os
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass

from slurmkit.context import here
from slurmkit.context.allocation import Allocation
from slurmkit.context.clean_env import clean_env
from slurmkit.errors import SlurmCommandError
from slurmkit.host.interpreter import python_command
from slurmkit.pool.agent.process import describe_exit
from slurmkit.pool.causes import UNRESPONSIVE, Cause, Kind
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements import worker_steps
from slurmkit.pool.placements.background import Poll
from slurmkit.pool.placements.placement import ASK_SLURM, Listener, logger, warn_of_few_cpus
from slurmkit.pool.placements.release import NodeRelease, warn_of_refusal, why_unsafe
from slurmkit.pool.placements.remote import FAILED_STARTS, NODE_PROGRAM, NOT_CONNECTED, START_SECONDS, Remote
from slurmkit.pool.placements.signal_relay import read_signals, write_signal
from slurmkit.pool.placements.worker_steps import plan_workers
from slurmkit.pool.request import Size, why_too_large
from slurmkit.pool.room import Need
from slurmkit.pool.wire.messages import Greeting
from slurmkit.slurm import controller
from slurmkit.slurm.srun import stop

STRAGGLER_SECONDS = 30  # how long the first nodes wait for the rest, or they would take every short task
EXIT_SECONDS = 5
STOP_SECONDS = 10


@dataclass
class WorkerStep:
    name: str
    srun: subprocess.Popen[bytes]
    stdin: int  # for the driver's warning signals
    deadline: float | None  # to connect, or after a disconnection to exit; by `awake_seconds`


def _node_release(
    options: Options, parts: Mapping[str, worker_steps.JobPart], plan: Mapping[str, int]
) -> NodeRelease | None:
    if not options.release_nodes or len(parts) == 1:
        return None
    record = next(iter(parts.values())).record
    if (cause := why_unsafe(os.environ, record)) or not record:
        warn_of_refusal(cause)
        return None
    return NodeRelease(record, here().node(), plan, options.linger)


class InSteps(Remote):
    def __init__(self, options: Options, listener: Listener, job: Allocation) -> None:
        self._parts = worker_steps.parts_of(job, os.environ)
        self._plan, threads = plan_workers(self._parts, options)
        for node, count in self._plan.items():
            if warn_of_few_cpus(node, count, threads, self._parts[node].cpus):
                break
        self._sizes = {node: worker_steps.size_of(self._parts[node]) for node in self._plan}
        self._release = _node_release(options, self._parts, self._plan)
        self._environment, self._directory = clean_env(), os.getcwd()
        self._steps: dict[str, WorkerStep] = {}  # by node
        self._failed_starts = dict.fromkeys(self._plan, 0)
        self._numbers = itertools.count()
        self._opens_at: float | None = None
        self._ending: list[subprocess.Popen[bytes]] = []
        self._job_id, self._poll, self._was_in_doubt = job.job_id, Poll(), False
        self._closing: list[WorkerStep] = []  # on nodes that are leaving the job
        self._srun_pids: set[int] = set()
        variables = worker_steps.whole_job_variables(os.environ)
        super().__init__(options, listener, sum(self._plan.values()), list(job.nodes), threads, variables)
        ours, self._steps_stdout = os.pipe()  # on which they report their warning signals
        read_signals(ours, self.signals.on_signal_in_step)

    def label(self, name: str, node: str) -> str:
        return f"the step on {node}"

    def is_open(self) -> bool:
        return self._opens_at is not None and time.monotonic() >= self._opens_at

    def on_connected(self, group: WorkerGroup, greeting: Greeting) -> None:
        if self._opens_at is None:
            self._opens_at = time.monotonic() + STRAGGLER_SECONDS
        node = self._node_of(group)
        self._plan[node] = group.workers  # its memory may hold fewer than were planned
        self._sizes[node] = group.room.node
        self.max_workers = sum(self._plan.values())
        group.rank = self._release.order.index(node) if self._release else 0

    def _node_of(self, group: WorkerGroup) -> str:
        return next(node for node, step in self._steps.items() if step.name == group.name)

    def warn_tasks(self, number: int, steps_have_it: bool) -> None:
        for step in self._steps.values():
            if not steps_have_it and step.srun.poll() is None:
                write_signal(step.stdin, number)

    def on_no_workers(self, group: WorkerGroup, cause: str) -> None:
        # Its successor shows whether workers can start there at all.
        self._end_step(self._node_of(group), Cause(Kind.RELEASED, cause))

    def why_never(self, need: Need) -> str:
        nodes = [self._sizes[node] for node in self._plan.copy()]
        if need.too_few_bytes:
            nodes = [node for node in nodes if (node.memory_bytes or 0) > need.too_few_bytes]
            return "" if any(node.holds(need.size or Size()) for node in nodes) else "the job's larger nodes have gone"
        return why_too_large(need.size, nodes, "a node of this job", ASK_SLURM) if need.size else ""

    def rescale(self, demand: Mapping[Need, int], closing: bool) -> None:
        waiting = sum(demand.values())
        self._excuse_if_suspended(self.find_quiet())
        for node, step in list(self._steps.items()):
            if cause := self._why_ended(step):
                self._end_step(node, cause)
        if self._release and self.is_open():
            self._release_idle(self._release, waiting)
        for node in self._plan if waiting else ():
            if node not in self._steps and not (self._release and node in self._release.leaving):
                self._start(node)
        if self.groups and all(step.name in self.groups for step in self._steps.values()):
            self._opens_at = 0.0

    def _release_idle(self, release: NodeRelease, waiting: int) -> None:
        for node in release.collect():
            self._drop(node, "the job has given back the other nodes")
        now = time.monotonic()
        busy_until = dict.fromkeys(self._plan, now) if waiting else {}
        for node, step in self._steps.items():
            group = self.groups.get(step.name)
            busy_until[node] = group.idle_since if group and not group.running and not waiting else now
        for node in release.take_idle(busy_until):
            if node in self._steps:
                self._closing.append(step := self._steps.pop(node))
                self.ask_to_close(step.name)
                self.disown(step.name)
        self.on_agent_closed()  # also for those that are overdue
        for step in self._closing:
            if step.name not in self.closing_agents.awaited:
                self._stop(step)
        self._closing = [step for step in self._closing if step.name in self.closing_agents.awaited]
        if not self._closing:
            release.ask(self._srun_pids)

    def _drop(self, node: str, problem: str) -> None:
        """Give up on a node. `problem` is why the pool fails, if that was its last node."""
        self._plan.pop(node, None)
        if not self._plan:
            raise WorkerStartError(f"workers cannot start: {problem}")
        self.max_workers = sum(self._plan.values())

    def _stop(self, step: WorkerStep) -> None:
        os.close(step.stdin)
        step.srun.terminate()  # srun kills its step, which on a hung node takes long
        self._ending = [srun for srun in (*self._ending, step.srun) if srun.poll() is None]

    def _excuse_if_suspended(self, quiet: set[str]) -> None:
        """Ask whether silent steps are only suspended. Under salloc, the driver runs on while they are."""
        if (done := self._poll.collect()) and not done.exception() and done.result():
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
            self._poll.start(lambda: controller.is_paused(self._job_id))

    def _end_step(self, node: str, cause: Cause) -> None:
        self._stop(step := self._steps.pop(node))
        had_connected = step.name in self.groups
        self.disown(step.name, cause)
        if had_connected:
            self._failed_starts[node] = 0
        else:
            self._on_failed_start(node, cause.text)

    def _start(self, node: str) -> None:
        name = f"{node}.{next(self._numbers)}"
        command = python_command(NODE_PROGRAM, "run_step", str(self.folder), name, str(self._plan[node]))
        part, log, (theirs, ours) = self._parts[node], self.log(name), os.pipe()
        try:
            srun = worker_steps.start(
                part, command, log, self._environment, self._directory, stdin=theirs, stdout=self._steps_stdout
            )
        except SlurmCommandError as error:
            os.close(ours)
            raise WorkerStartError(str(error)) from None
        finally:
            os.close(theirs)
        self._srun_pids.add(srun.pid)
        self._steps[node] = WorkerStep(name, srun, ours, self.awake_seconds + START_SECONDS)

    def _why_ended(self, step: WorkerStep) -> Cause | None:
        is_connected = step.name in self.groups and step.name not in self.disconnected
        if is_connected:
            step.deadline = None
        elif step.deadline is None:
            step.deadline = self.awake_seconds + EXIT_SECONDS  # by then srun has written why
        if (status := step.srun.poll()) is not None:
            is_killed = not 0 <= status <= 128  # srun adds the number of its task's signal to 128
            cause = Cause(Kind.KILLED if is_killed else Kind.EXITED, f"ended: srun {describe_exit(status)}")
        elif self.is_hung(step.name) if step.deadline is None else self.awake_seconds >= step.deadline:
            cause = UNRESPONSIVE if step.name in self.groups else NOT_CONNECTED
        else:
            return None
        return self.explained(step.name, cause)

    def _on_failed_start(self, node: str, cause: str) -> None:
        self._failed_starts[node] += 1
        if self._failed_starts[node] >= FAILED_STARTS:
            self._drop(node, f"the step on {node} {cause}")
            logger.warning(f"going on without {node}, where workers cannot start: its step {cause}")

    def end_workers(self) -> bool:
        steps = [*self._steps.values(), *self._closing]
        stop([*self._ending, *(step.srun for step in steps)], STOP_SECONDS)
        for descriptor in (self._steps_stdout, *(step.stdin for step in steps)):
            os.close(descriptor)
        if self._release:
            self._release.finish()
        return True
