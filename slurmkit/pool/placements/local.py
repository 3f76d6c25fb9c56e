"""`where="local"`: the agent runs in the driver, so workers are its children."""

from __future__ import annotations

import functools
import os
import sys

from slurmkit.context import here
from slurmkit.pool.agent.agent import Agent
from slurmkit.pool.agent.share import changed, worker_environment
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements.footprint import driver_bytes, fit_memory
from slurmkit.pool.placements.placement import Listener, Placement, WorkerGroup, logger
from slurmkit.pool.protocol.messages import Order, WorkerSettings
from slurmkit.pool.queue import Node
from slurmkit.sizing.memory import memory_share
from slurmkit.sizing.workers import workers
from slurmkit.slurm.signals import reaches_every_process


def _count_workers(options: Options) -> int:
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
    def __init__(self, options: Options, listener: Listener) -> None:
        super().__init__(listener)
        count, threads = _count_workers(options), options.threads_per_worker
        group = WorkerGroup("local", "this machine", count, cpus=count * threads)
        changes = worker_environment(count, threads, options.memory_bytes)
        self._agent = Agent(
            count,
            environment=lambda: changed(os.environ, changes),
            settings=WorkerSettings(sys.argv, reaches_every_process(os.environ)),
            on_reply=functools.partial(listener.post, listener.on_reply, group),
            on_error=listener.post_error,
        )
        self.admit(group)

    def send(self, group: Node, order: Order) -> None:
        self._agent.handle(order)

    def rescale(self, waiting: int, closing: bool) -> None:
        pass

    def on_no_workers(self, group: WorkerGroup, cause: str) -> None:
        raise WorkerStartError(f"on {group.label}, {cause}")

    def close(self) -> None:
        for reply in self._agent.close():
            self.listener.on_output(reply)
        self.stop_counting(self.groups["local"])
