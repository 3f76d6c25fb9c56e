"""What Slurm really gave this process, and help with using it. Only the names in `__all__` are public."""

from slurmkit.sizing.cpus import cpus

__version__ = "0.1.0"

__all__ = [
    "Allocation",
    "Executor",
    "Explanation",
    "Finding",
    "Job",
    "NodeLayout",
    "SlurmkitError",
    "Source",
    "Summary",
    "TransferError",
    "WorkerLostError",
    "WorkerStartError",
    "allocation",
    "clean_env",
    "cpus",
    "expand_hostlist",
    "explain",
    "gpus",
    "job",
    "jobs",
    "limit_threads",
    "memory",
    "parse_cpus_per_node",
    "superseded",
    "workers",
]

# These load on first use, so that `cpus()` costs a job script next to nothing.
_HOMES = {
    "Allocation": "context.allocation",
    "Executor": "pool.executor",
    "Explanation": "sizing.explain",
    "Finding": "findings",
    "Job": "slurm.records",
    "NodeLayout": "slurm.records",
    "SlurmkitError": "errors",
    "Source": "sizing.explain",
    "Summary": "pool.summary",
    "TransferError": "pool.errors",
    "WorkerLostError": "pool.errors",
    "WorkerStartError": "pool.errors",
    "allocation": "context.allocation",
    "clean_env": "context.clean_env",
    "expand_hostlist": "notation.hostlist",
    "explain": "sizing.explain",
    "gpus": "sizing.gpus",
    "job": "slurm.controller",
    "jobs": "slurm.controller",
    "limit_threads": "sizing.threads",
    "memory": "sizing.memory",
    "parse_cpus_per_node": "notation.counts",
    "superseded": "diagnose.requeue.superseded",
    "workers": "sizing.workers",
}

TYPE_CHECKING = False  # importing `typing` for this would take longer than all of `cpus()`
if TYPE_CHECKING:
    from slurmkit.context.allocation import Allocation, allocation
    from slurmkit.context.clean_env import clean_env
    from slurmkit.diagnose.requeue.superseded import superseded
    from slurmkit.errors import SlurmkitError
    from slurmkit.findings import Finding
    from slurmkit.notation.counts import parse_cpus_per_node
    from slurmkit.notation.hostlist import expand_hostlist
    from slurmkit.pool.errors import TransferError, WorkerLostError, WorkerStartError
    from slurmkit.pool.executor import Executor
    from slurmkit.pool.summary import Summary
    from slurmkit.sizing.explain import Explanation, Source, explain
    from slurmkit.sizing.gpus import gpus
    from slurmkit.sizing.memory import memory
    from slurmkit.sizing.threads import limit_threads
    from slurmkit.sizing.workers import workers
    from slurmkit.slurm.controller import job, jobs
    from slurmkit.slurm.records import Job, NodeLayout
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'slurmkit' has no attribute {name!r}")
        globals()[name] = getattr(__import__(f"slurmkit.{_HOMES[name]}", fromlist=[name]), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
