"""A job's record and a cluster, for verdicts that need no Slurm."""

from datetime import timedelta

from slurmkit.diagnose.cluster import Cluster
from slurmkit.model.job import Job
from slurmkit.slurm.scontrol_jobs import details_of


def job_with(reason, state="PENDING", job_id=7, nodes=(), **fields):
    """`fields` are as scontrol shows them."""
    job = Job(job_id, "x", "ann", 1000, state, reason.replace(" ", "_"), "p", nodes, 1, account="lab")
    return job.changed(time_limit=timedelta(minutes=10), **details_of({"QOS": "q", "Priority": "5", **fields}))


class ClusterThatShows(Cluster):
    """Only the parts that it is given, by their names in Cluster."""

    def __init__(self, **parts):
        super().__init__()
        self._parts = parts

    def _setting(self, key):
        return self._parts.get("settings", {}).get(key)

    def _read(self, part, reader, requests=0):
        return self._parts.get(part)
