"""A job's record and a cluster, for verdicts that need no Slurm."""

from datetime import timedelta

from slurmkit.diagnose.cluster import Cluster
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.records import Job


def job_with(reason, state="PENDING", job_id=7, nodes=(), **fields):
    shown = reason.replace(" ", "_")
    job = Job(job_id, "x", "ann", 1000, state, shown, "p", nodes, 1, None, None, None, None, timedelta(minutes=10))
    return JobDetails(job, {"Account": "lab", "QOS": "q", "Priority": "5", **fields})


class ClusterThatShows(Cluster):
    """Only the parts that it is given, by their names in Cluster."""

    conf = None

    def __init__(self, **parts):
        super().__init__()
        self._parts = parts

    def _read(self, part, reader, requests=0):
        return self._parts.get(part)
