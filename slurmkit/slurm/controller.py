"""The one way to a controller, which chooses a back end, and finding a job among several clusters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from slurmkit.context import here
from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import MOVED, PAUSED, WAITING, Job, UnknownJobError, main_part
from slurmkit.notation.job_ids import leading_id, parse_job_id
from slurmkit.slurm import pyslurm_process
from slurmkit.slurm.clusters import (
    as_chosen,
    chosen_clusters,
    cluster_of_own_job,
    clusters_for,
    is_federated,
    on_several,
)
from slurmkit.slurm.commands import TIMEOUT_SECONDS
from slurmkit.slurm.scontrol import Controller


def connect(cluster: str | None = None, timeout: float = TIMEOUT_SECONDS) -> Controller:
    """Return that cluster's controller: through pyslurm if one that fits has loaded, and else through scontrol."""
    if cluster is None and (process := pyslurm_process.current()) and process.is_ready():
        from slurmkit.slurm.pyslurm_back_end import PyslurmController

        return PyslurmController(process, timeout)
    return Controller(cluster, timeout)


def of_own_job() -> Controller:
    """The controller of the job that this process is in."""
    return connect(cluster_of_own_job(here()))


def is_paused(job_id: int) -> bool:
    """Whether the job that this process is in is suspended or stopped."""
    jobs = of_own_job().jobs(str(job_id), layouts=False)
    return any(job.job_id == job_id and job.state in PAUSED for job in jobs)


def parts_on(controller: Controller, job_id: str, *, layouts: bool = True, details: bool = False) -> list[Job]:
    """The records that answer to the id, from the cluster of its federation that has the job now."""
    parts = controller.jobs(job_id, layouts=layouts, details=details)
    if not is_federated(leading_id(job_id)) or (parts and parts[0].state != MOVED):
        return parts
    for sibling in (parts and parts[0].siblings) or controller.siblings():
        found = Controller(as_chosen(sibling), controller.timeout).jobs(job_id, layouts=layouts, details=details)
        if found and found[0].state != MOVED:
            return found
    return []


def _find_parts(job_id: str, clusters: Sequence[str | None]) -> list[Job]:
    """Return the records of the job from whichever of the clusters has it. Raises if several have."""
    by_cluster: dict[str | None, list[Job]] = {}
    for cluster in clusters:
        if parts := parts_on(connect(cluster), job_id):
            by_cluster[parts[0].cluster] = parts
            if is_federated(leading_id(job_id)):
                break
    if len(by_cluster) > 1:
        raise on_several(job_id, list(by_cluster))
    return next(iter(by_cluster.values()), [])


def require_job(job_id: str, option: str | None = None) -> Job:
    """Return the job from the cluster that has it, or raise. `option` is the value of --clusters."""
    if not (found := main_part(_find_parts(job_id, clusters_for([job_id], option, running_only=True)), job_id)):
        raise UnknownJobError(job_id)
    return found


def job(job_id: int | str) -> Job:
    """Return one job: `1234`, the array task `"1234_5"`, or the component `"1234+1"`.

    Raises a SlurmkitError that is also a LookupError if the controller shows no such job.
    """
    return require_job(parse_job_id(job_id))


def _where_it_runs(job: Job) -> Job:
    """Give a job the cluster that runs it.

    At a site with fed_display, a controller also lists the jobs that its siblings run.
    """
    is_on_one_sibling = len(job.siblings) == 1 and job.state not in WAITING
    return replace(job, cluster=as_chosen(job.siblings[0])) if is_on_one_sibling else job


def jobs() -> list[Job]:
    """Return every job that the controller shows you, by id: waiting, running, or ended in the last few minutes."""
    shown = [job for cluster in chosen_clusters(running_only=True) for job in connect(cluster).jobs()]
    found = [_where_it_runs(job) for job in shown if job.state != MOVED]
    moved = {job.job_id: job for job in shown if job.state == MOVED}
    for sibling in {name for job in moved.values() for name in job.siblings[:1]}:
        try:
            found += [job for job in connect(as_chosen(sibling)).jobs() if job.job_id in moved and job.state != MOVED]
        except SlurmCommandError:  # then all that is known is that they went there
            found += [_where_it_runs(job) for job in moved.values() if job.siblings[:1] == (sibling,)]
    # Each cluster of a federation has a copy of a job that waits.
    unique = {(job.job_id, is_federated(job.job_id) or job.cluster): job for job in reversed(found)}
    return sorted(unique.values(), key=lambda job: (job.job_id, job.cluster or ""))
