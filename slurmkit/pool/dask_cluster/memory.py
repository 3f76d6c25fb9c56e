"""The memory that a dask worker needs, which is more than some sites give a job by default."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from slurmkit.errors import SlurmCommandError
from slurmkit.model.resources import Partition
from slurmkit.notation import whole_number
from slurmkit.notation.sizes import MIB
from slurmkit.pool.placements.sbatch_options import sets_memory
from slurmkit.slurm.controller import connect
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

if TYPE_CHECKING:  # every worker job imports this module
    from slurmkit.pool.placements.job_set import JobRequest

SMALLEST_LIMIT_BYTES = 100 * MIB
LEAST_WORKER_BYTES = 200 * MIB  # with less, a worker that imports NumPy and pandas pauses before it holds any data
SMALL_JOB_MIB = 512  # for each worker, with its nanny


def is_default_less(mib: int, cpus: int, partitions: Sequence[Partition], config: Mapping[str, str]) -> bool:
    """Whether a job of that many CPUs gets less than `mib` by default, whichever its partition."""
    if whole_number(config.get("defmempergpu", "")) or any(each.has_default_for_gpus for each in partitions):
        return False
    of_cluster = whole_number(config.get("defmempernode", "")), whole_number(config.get("defmempercpu", ""))
    own = [(each.default_mib_per_node, each.default_mib_per_cpu) for each in partitions]
    defaults = [pair if any(pair) else of_cluster for pair in own or [of_cluster]]
    return all(0 < (per_node or (per_cpu or 0) * cpus) < mib for per_node, per_cpu in defaults)


def memory_options(request: JobRequest) -> list[str]:
    """Return the sbatch option that gives dask's workers room, if the user gave none and the site's default is less."""
    mib, cpus = SMALL_JOB_MIB * request.workers_per_job, request.threads_per_worker * request.workers_per_job
    if not sets_memory(request.sbatch, request.environment):
        with suppress(SlurmCommandError):
            controller = connect(timeout=BRIEF_TIMEOUT_SECONDS)
            if is_default_less(mib, cpus, controller.partitions(), controller.config()):
                return [f"--mem={mib}M"]
    return []
