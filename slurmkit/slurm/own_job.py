"""The controller's record of the job that this process is in."""

from __future__ import annotations

from typing import NamedTuple

from slurmkit.context import Place, job_id_in
from slurmkit.model.job import Job, UnknownJobError
from slurmkit.slurm.clusters import cluster_of_own_job
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS, Controller


class OwnJob(NamedTuple):
    controller: Controller
    job_id: int

    @classmethod
    def of(cls, place: Place) -> OwnJob | None:
        """Return the job of that place, or None outside a job. Does not contact the controller."""
        if not (job_id := job_id_in(place.job)):
            return None
        return cls(Controller(cluster_of_own_job(place), BRIEF_TIMEOUT_SECONDS), job_id)

    def parts(self) -> list[Job]:
        """Read the job, or this task of an array, or each component of a heterogeneous job with its leader first."""
        found = self.controller.jobs(str(self.job_id), layouts=False, details=True)
        if not (own := next((job for job in found if job.job_id == self.job_id), None)):
            raise UnknownJobError(self.job_id)
        if not own.het_job_id:
            return [own]
        if own.het_job_id != own.job_id:
            return self._replace(job_id=own.het_job_id).parts()
        return sorted(found, key=lambda job: job.het_job_offset or 0)
