"""What Slurm really gave this process, and help with using it. Only the names in `__all__` are public."""

from slurmkit.sizing.cpus import cpus as cpus

__version__ = "0.2.0.dev0"

# The public names. All but `cpus` load on first use, so that it costs a job script next to nothing.
_HOMES = {
    "Allocation": "context.allocation",
    "Executor": "pool.executor",
    "Explanation": "sizing.explain",
    "Finding": "findings",
    "Job": "model.job",
    "JournalError": "pool.errors",
    "NodeLayout": "model.job",
    "Ranks": "sizing.ranks",
    "SlurmkitError": "errors",
    "Source": "sizing.explain",
    "Summary": "pool.summary",
    "TaskTimeoutError": "pool.errors",
    "TransferError": "pool.errors",
    "WhyReport": "diagnose.why",
    "WorkerLostError": "pool.errors",
    "WorkerStartError": "pool.errors",
    "allocation": "context.allocation",
    "clean_env": "context.clean_env",
    "cpus": "sizing.cpus",
    "dask_client": "pool.dask_cluster.launch",
    "expand_hostlist": "notation.hostlist",
    "explain": "sizing.explain",
    "gpus": "sizing.gpus",
    "job": "slurm.controller",
    "job_usage": "diagnose.usage_report",
    "jobs": "slurm.controller",
    "limit_threads": "sizing.threads",
    "memory": "sizing.memory",
    "parse_cpus_per_node": "notation.counts",
    "ranks": "sizing.ranks",
    "requeue": "slurm.requeue",
    "superseded": "diagnose.requeue.superseded",
    "time_left": "slurm.time_left",
    "why": "diagnose.why",
    "workers": "sizing.workers",
}

TYPE_CHECKING = False  # importing `typing` for this would take longer than all of `cpus()`
if TYPE_CHECKING:  # to a type checker, `as` marks a name as public
    from slurmkit.context.allocation import Allocation as Allocation
    from slurmkit.context.allocation import allocation as allocation
    from slurmkit.context.clean_env import clean_env as clean_env
    from slurmkit.diagnose.requeue.superseded import superseded as superseded
    from slurmkit.diagnose.usage_report import job_usage as job_usage
    from slurmkit.diagnose.why import WhyReport as WhyReport
    from slurmkit.diagnose.why import why as why
    from slurmkit.errors import SlurmkitError as SlurmkitError
    from slurmkit.findings import Finding as Finding
    from slurmkit.model.job import Job as Job
    from slurmkit.model.job import NodeLayout as NodeLayout
    from slurmkit.notation.counts import parse_cpus_per_node as parse_cpus_per_node
    from slurmkit.notation.hostlist import expand_hostlist as expand_hostlist
    from slurmkit.pool.dask_cluster.launch import dask_client as dask_client
    from slurmkit.pool.errors import JournalError as JournalError
    from slurmkit.pool.errors import TaskTimeoutError as TaskTimeoutError
    from slurmkit.pool.errors import TransferError as TransferError
    from slurmkit.pool.errors import WorkerLostError as WorkerLostError
    from slurmkit.pool.errors import WorkerStartError as WorkerStartError
    from slurmkit.pool.executor import Executor as Executor
    from slurmkit.pool.summary import Summary as Summary
    from slurmkit.sizing.explain import Explanation as Explanation
    from slurmkit.sizing.explain import Source as Source
    from slurmkit.sizing.explain import explain as explain
    from slurmkit.sizing.gpus import gpus as gpus
    from slurmkit.sizing.memory import memory as memory
    from slurmkit.sizing.ranks import Ranks as Ranks
    from slurmkit.sizing.ranks import ranks as ranks
    from slurmkit.sizing.threads import limit_threads as limit_threads
    from slurmkit.sizing.workers import workers as workers
    from slurmkit.slurm.controller import job as job
    from slurmkit.slurm.controller import jobs as jobs
    from slurmkit.slurm.requeue import requeue as requeue
    from slurmkit.slurm.time_left import time_left as time_left
else:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'slurmkit' has no attribute {name!r}")
        try:
            globals()[name] = getattr(__import__(f"slurmkit.{_HOMES[name]}", fromlist=[name]), name)
        except ModuleNotFoundError as error:
            from slurmkit.errors import MissingPackageError

            raise MissingPackageError.of(error) from None
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
