"""How many workers each of the current job's nodes is to have."""

from __future__ import annotations

from collections.abc import Mapping

from slurmkit.pool.agent.gpus import too_many_gpus, workers_for_gpus
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.scaling import workers_per_node
from slurmkit.pool.placements.worker_steps import JobPart
from slurmkit.sizing.gpus import gpus


def _workers_by_gpus(parts: Mapping[str, JobPart], per_worker: float) -> dict[str, int]:
    counts = {name: part.gpus for name, part in parts.items()}
    if not any(counts.values()):  # the job may have shards of GPUs, or the controller was silent
        counts = dict.fromkeys(parts, gpus())
    workers = {name: workers_for_gpus(count, per_worker) for name, count in counts.items()}
    if not any(workers.values()):
        raise too_many_gpus(per_worker, "the job's largest node", max(counts.values()))
    return workers


def _most_by_memory(part: JobPart, worker_bytes: int | None) -> int | None:
    """The node's agent has the last word, as it alone can see a cgroup's limit."""
    layout = part.record.layout.get(part.node) if part.record else None
    return max(layout.memory_bytes // worker_bytes, 1) if layout and layout.memory_bytes and worker_bytes else None


def plan_workers(parts: Mapping[str, JobPart], options: Options) -> tuple[dict[str, int], int]:
    """The workers of each part that gets any, and the threads of each worker."""
    threads, per_worker = options.threads_per_worker, options.gpus_per_worker
    if per_worker:
        workers = _workers_by_gpus(parts, per_worker)
    else:
        workers = {name: part.cpus // threads for name, part in parts.items()}
    workers = {
        name: min(count, _most_by_memory(parts[name], options.memory_bytes) or count) for name, count in workers.items()
    }
    if plan := workers_per_node(workers, 1, options.max_workers):
        return plan, threads
    largest = max(parts, key=lambda name: parts[name].cpus)
    logger.warning(
        f"no worker fits, so using 1: a worker needs {threads} CPUs, but the job has at most "
        f"{parts[largest].cpus} on a node. Ask Slurm for more with -c"
    )
    return {largest: 1}, parts[largest].cpus
