"""What each outcome of a batch means: which event it is for the queue, and which error for the user."""

from __future__ import annotations

import time
from collections.abc import Callable

from slurmkit.escaping import printable
from slurmkit.pool.causes import Kind
from slurmkit.pool.driver import memory_report
from slurmkit.pool.driver.batch import Batch, OutOfMemory
from slurmkit.pool.driver.delivery import last_line, remote_traceback
from slurmkit.pool.driver.queue import TaskQueue
from slurmkit.pool.driver.sender import Sender
from slurmkit.pool.errors import TaskTimeoutError, WorkerStartError
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.summary import Summary
from slurmkit.pool.wire.messages import (
    INITIALIZING,
    Death,
    FailedInitializer,
    FailedStart,
    Outcome,
    Reply,
    Results,
    TimedOut,
    class_name,
)

REST_SECONDS = 10.0  # before a worker that could not start is tried again
_OF_A_TIMEOUT = tuple(map(class_name, TaskTimeoutError.__mro__))


class Outcomes:
    """Used by the dispatcher alone. `act` carries out the queue's actions, given the outcome of those that finish."""

    def __init__(
        self,
        retries: int,
        queue: TaskQueue,
        sender: Sender,
        summary: Summary,
        act: Callable[..., None],
        on_no_workers: Callable[[WorkerGroup, str], None],
    ) -> None:
        self._retries, self._queue, self._sender, self._summary = retries, queue, sender, summary
        self._act, self._on_no_workers = act, on_no_workers
        self._initializer_deaths = 0  # in a row
        self.next_wake = 0.0  # of the workers that could not start
        self.measured: WorkerGroup | None = None  # the group with most workers among those that have told a peak

    def on_outcome(self, group: WorkerGroup, reply: Reply, outcome: Outcome) -> None:
        worker = reply.worker
        if isinstance(outcome, Results):
            self._summary.cpu_seconds_used += outcome.cpu_seconds
            group.last_task_seconds, self._initializer_deaths = outcome.seconds, 0
            self._sender.learn(group.running[worker], outcome)
            if outcome.final and reply.peak_bytes:
                self._on_peak(group, worker, reply.peak_bytes)
            raised = {at: failure.classes for at, failure in outcome.failures.items()}
            actions = self._queue.on_results(group, worker, outcome.length, outcome.kept, outcome.final, raised)
            self._act(actions, outcome)
        elif isinstance(outcome, TimedOut):
            error = self._timeout_error(group, group.running[worker])
            self._act(self._queue.on_timeout(group, worker, outcome.position, _OF_A_TIMEOUT), error)
        elif isinstance(outcome, FailedInitializer):
            failure = printable(last_line(outcome.traceback))
            cause = remote_traceback(outcome.traceback)
            raise WorkerStartError(f"on {group.label}, the initializer failed with {failure}") from cause
        elif isinstance(outcome, Death) and outcome.cause.kind is Kind.OUT_OF_MEMORY:
            self._on_out_of_memory(group, worker, outcome.position, reply.peak_bytes)
        elif isinstance(outcome, Death):
            self._on_death(group, worker, outcome)
        elif isinstance(outcome, FailedStart):
            said = reply.stderr.decode(errors="replace").strip()[-2000:]
            self._on_failed_start(group, worker, f"{outcome.cause}\n{said}".strip())

    def _on_peak(self, group: WorkerGroup, worker: int, peak_bytes: int) -> None:
        self._queue.on_peak(group, worker, peak_bytes)
        if not self.measured or group.workers > self.measured.workers:
            self.measured = group

    def _on_out_of_memory(self, group: WorkerGroup, worker: int, position: int, seen_bytes: int) -> None:
        actions = self._queue.on_out_of_memory(group, worker, position, seen_bytes)
        self._act(actions)
        if position == INITIALIZING and any(isinstance(action, OutOfMemory) for action in actions):
            ran_out = memory_report.ran_out(seen_bytes)
            raise WorkerStartError(f"on {group.label}, the initializer {ran_out}. Ask Slurm for more with --mem")

    def _on_death(self, group: WorkerGroup, worker: int, death: Death) -> None:
        cause = death.cause._replace(text=f"on {group.label}, {death.cause.text}")
        if death.position != INITIALIZING:
            self._act(self._queue.on_death(group, worker, death.position, cause))
            return
        # A process may be killed at any moment, so only a series of deaths breaks the pool.
        self._initializer_deaths += 1
        if self._initializer_deaths > self._retries:
            raise WorkerStartError(f"workers die in the initializer: {cause.text}")
        self._act(self._queue.on_results(group, worker, length=0, kept=0, final=True))

    def _timeout_error(self, group: WorkerGroup, batch: Batch) -> TaskTimeoutError:
        seconds = (batch.spans and self._sender.timeout_of(batch.spans[0].task)) or 0
        error = TaskTimeoutError(f"timed out after {seconds:g} s, and was ended on {group.host}")
        error.host, error.seconds = group.host, seconds
        return error

    def _on_failed_start(self, group: WorkerGroup, worker: int, cause: str) -> None:
        self._act(self._queue.on_failed_start(group, worker))
        self.next_wake = time.monotonic() + REST_SECONDS
        if len(group.resting) == group.workers:
            self._on_no_workers(group, cause)
        elif not group.has_warned:
            group.has_warned = True
            logger.warning(f"going on with fewer workers on {group.label} for now, as {cause}")
