"""`where="local"`: the agent runs in the driver, so workers are its children."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping

from slurmkit.context import NONE, STEP, here
from slurmkit.pool.agent.agent import Agent
from slurmkit.pool.agent.gpus import too_many_gpus, workers_for_gpus
from slurmkit.pool.agent.share import changed, node_name, worker_environment
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements.footprint import driver_bytes, fit_memory
from slurmkit.pool.placements.placement import ASK_SLURM, Listener, Placement, logger, warn_of_few_cpus
from slurmkit.pool.request import Size, why_too_large
from slurmkit.pool.room import Need, Room
from slurmkit.pool.signals import forward
from slurmkit.pool.wire.messages import Order, WorkerSettings
from slurmkit.sizing.cpus import cpus
from slurmkit.sizing.gpus import gpus
from slurmkit.sizing.memory import memory_share
from slurmkit.sizing.workers import workers
from slurmkit.slurm.signals import reaches_every_process


def count_gpu_workers(per_worker: float) -> int:
    """How many workers this process's GPUs serve. None is an error."""
    if not (count := workers_for_gpus(found := gpus(), per_worker)):
        raise too_many_gpus(per_worker, "this process", found)
    return count


def _count_by_gpus(options: Options, per_worker: float) -> int:
    count = count_gpu_workers(per_worker)
    count = min(count, options.max_workers or count)
    if options.memory_bytes and not options.max_workers:
        count = min(count, max(memory_share(here()) // options.memory_bytes, 1))
    warn_of_few_cpus(node_name(), count, options.threads_per_worker, cpus())
    return count


def count_workers(options: Options) -> int:
    if options.gpus_per_worker:
        return _count_by_gpus(options, options.gpus_per_worker)
    if options.max_workers:
        return options.max_workers
    count = workers(threads_per_worker=options.threads_per_worker, memory_per_worker=options.memory_per_worker)
    if options.memory_per_worker:
        return count
    count, shortage = fit_memory(count, memory_share(here()), driver_bytes())
    if shortage:
        logger.warning(f"on this machine, {shortage}")
    return count


class Local(Placement):
    is_remote = False

    def __init__(self, options: Options, listener: Listener) -> None:
        count, threads = count_workers(options), options.threads_per_worker
        super().__init__(listener, count, Size(threads, options.memory_bytes, options.gpus_per_worker))
        group = WorkerGroup("local", "this machine", count, cpus=count * threads, memory_bytes=memory_share(here()))
        self._node = Size(cpus(), group.memory_bytes, gpus())
        group.host, group.room = node_name(), Room(count, self._node, self.worker_size)
        changes = worker_environment(count, threads, options.memory_bytes, options.gpus_per_worker)
        signals_reach_all = reaches_every_process(os.environ)
        self._slurm_warns_workers = signals_reach_all and here().context == STEP
        environ = dict(os.environ)  # each task brings the changes since
        self._agent: Agent = Agent(
            count,
            environment=lambda worker, share: changed(environ, changes(worker, share)),
            settings=WorkerSettings(signals_reach_all),
            on_reply=lambda reply: listener.take_turn(
                listener.on_reply, group, reply, lend=functools.partial(self._agent.call_in_thread, reply.worker)
            ),
            on_usage=functools.partial(listener.post, listener.on_usage, group),
            on_error=listener.post_error,
        )
        self.admit(group)
        self._undo = contextlib.ExitStack()
        if here().context != NONE:
            from slurmkit.pool.placements.driver_signals import DriverSignals  # which is slow to import

            self._undo.callback(DriverSignals(self._warn_tasks, needs_a_step=True).close)

    def _warn_tasks(self, number: int, steps_have_it: bool) -> None:
        if not self._slurm_warns_workers:
            forward(number, self._agent.pids())

    def send(self, group: WorkerGroup, order: Order) -> None:
        self._agent.handle(order)

    def why_never(self, need: Need) -> str:
        return why_too_large(need.size, [self._node], "this process", ASK_SLURM) if need.size else ""

    def rescale(self, demand: Mapping[Need, int], closing: bool) -> None:
        pass

    def on_no_workers(self, group: WorkerGroup, cause: str) -> None:
        raise WorkerStartError(f"on {group.label}, {cause}")

    def close(self) -> None:
        with self._undo:
            for reply in self._agent.close():
                self.listener.on_output(reply)
        self.stop_counting(self.groups["local"])
