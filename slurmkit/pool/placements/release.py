"""`release_nodes=True`: giving the current job's idle nodes back to the cluster."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import wait

from slurmkit.context import Variables, het_suffixes
from slurmkit.context.allocation import variables_after_shrinking
from slurmkit.errors import SlurmCommandError
from slurmkit.host.environment import assign
from slurmkit.model.job import Job
from slurmkit.notation.gres import count_gres_gpus
from slurmkit.pool.placements.background import BackgroundCommand
from slurmkit.pool.placements.placement import logger
from slurmkit.slurm.commands import installed_version
from slurmkit.slurm.controller import of_own_job

DEFAULT_LINGER_SECONDS = 60.0
PAUSE_SECONDS = 5.0  # between two requests: each closes the job's record in the accounts, and opens another
IN_USE_SECONDS = 30.0  # before a node that had another step is looked at again


def why_unsafe(environ: Mapping[str, str], record: Job | None) -> str | None:
    """Why this job must keep its nodes."""
    if het_suffixes(Variables(environ)):
        return "the job is heterogeneous"
    if "SLURM_STEPMGR" in environ:
        return "Slurm would not tell the job's step manager (--stepmgr)"
    if not record:
        return "the controller did not say which node runs the job's script"
    try:
        release, patch = installed_version()
    except SlurmCommandError as error:
        return str(error)
    if not release.shrinks_safely(patch):
        return f"shrinking a job can crash the controller of Slurm {release}.{patch}"
    return None


def warn_of_refusal(cause: object) -> None:
    logger.warning(f"release_nodes is off, and the job keeps its idle nodes: {cause}")


def _shrink(job_id: int, idle: Collection[str], own_sruns: Collection[int]) -> list[str]:
    """Returns the nodes that the job still has. Slurm kills all on a node that it takes, so one with a step stays."""
    controller = of_own_job()
    records = [job for job in controller.jobs(str(job_id)) if job.job_id == job_id]
    if not records:
        raise SlurmCommandError(f"the controller does not list job {job_id}")
    job = records[0]
    steps = controller.steps(job)
    others = [step for step in steps if step.step != "extern" and step.srun_pid not in own_sruns]
    if any(step.step is None for step in others):
        return list(job.nodes)  # an srun waits, perhaps for these very nodes
    in_use = {node for step in others for node in step.nodes}
    kept = [node for node in job.nodes if node not in idle or node in in_use]
    if len(kept) < len(job.nodes):
        controller.shrink(job, kept)
    gpus = sum(count_gres_gpus(layout.gres) for node, layout in job.layout.items() if node in kept)
    assign(variables_after_shrinking(os.environ, kept, gpus))
    return kept


class NodeRelease:
    """Keeps the time for each node that may go, and asks Slurm in the background."""

    def __init__(self, job: Job, driver_node: str, with_workers: Collection[str], linger: float | None) -> None:
        self._job_id = job.job_id
        self._linger = DEFAULT_LINGER_SECONDS if linger is None else linger
        staying = [node for node in job.nodes if node in (job.batch_host or job.nodes[0], driver_node)]
        if not any(node in with_workers for node in staying):
            staying.append(next(iter(with_workers)))  # later tasks need somewhere to run
        self.order = staying + [node for node in job.nodes if node not in staying]  # in which nodes are filled
        self._idle_since: dict[str, float | None] = dict.fromkeys(self.order[len(staying) :])
        self._asking = BackgroundCommand()
        self.leaving: set[str] = set()  # no step may be started on these
        self._asked: set[str] = set()

    def take_idle(self, busy_until: Mapping[str, float]) -> list[str]:
        """The nodes that have become idle for long enough. `busy_until` has those with workers."""
        now, idle = time.monotonic(), []
        for node, before in self._idle_since.items():
            since = self._idle_since[node] = max(before or now, busy_until.get(node, 0.0))
            if since < now - self._linger and node not in self.leaving and self._asking.is_due():
                idle.append(node)
        self.leaving.update(idle)
        return idle

    def ask(self, own_sruns: Iterable[int]) -> None:
        """Call this once the pool's steps on the nodes that are leaving have ended."""
        if self.leaving and self._asking.is_due():
            self._asked, sruns = set(self.leaving), set(own_sruns)
            self._asking.start(lambda: _shrink(self._job_id, self._asked, sruns))

    def collect(self) -> list[str]:
        """The nodes that the job has just lost."""
        if not (done := self._asking.collect()):
            return []
        self._asking.due = time.monotonic() + PAUSE_SECONDS
        self.leaving.clear()
        if error := done.exception():
            warn_of_refusal(error)
            self._idle_since.clear()
            return []
        gone = [node for node in self._idle_since if node not in done.result()]
        self._idle_since |= dict.fromkeys(self._asked, time.monotonic() + IN_USE_SECONDS)
        for node in gone:
            del self._idle_since[node]
        return gone

    def finish(self) -> None:
        """Wait for a release that is under way, so that the driver's variables are right when the pool has closed."""
        wait([self._asking.future] if self._asking.future else [])
        self.collect()
