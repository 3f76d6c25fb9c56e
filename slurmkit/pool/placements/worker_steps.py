"""The steps that hold a pool's workers in the current job, one to a node."""

from __future__ import annotations

import math
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from slurmkit.context import STEP, Variables, here, het_suffixes
from slurmkit.context.allocation import Allocation, read_allocation
from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import Job
from slurmkit.notation.gres import count_gres_gpus
from slurmkit.notation.options import options_of
from slurmkit.pool.agent.gpus import too_many_gpus, workers_for_gpus
from slurmkit.pool.options import Options
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.scaling import workers_per_node
from slurmkit.pool.request import Size
from slurmkit.sizing.gpus import gpus
from slurmkit.slurm import srun, step_gres
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.controller import of_own_job
from slurmkit.slurm.signals import reaches_every_process

_OF_THE_WHOLE_JOB = re.compile(
    r"SLURM_(JOB_(NAME|NODELIST|NUM_NODES|CPUS_PER_NODE|ACCOUNT|QOS)|ARRAY_\w+|SUBMIT_\w+|RESTART_COUNT|TASKS_PER_NODE)"
)


class JobPart(NamedTuple):
    """What a job, or one component of a heterogeneous job, has on one node. One step can have all of it."""

    node: str
    cpus: int
    options: list[str]  # srun's, which name the job and ask for its GPUs
    gpus: int
    record: Job | None  # None if the controller did not answer


def _components(job: Allocation, environ: Mapping[str, str]) -> Sequence[tuple[int | None, Allocation]]:
    """List the job's components, each with its --het-group."""
    found = []
    for group, suffix in enumerate(het_suffixes(Variables(environ))):
        own = {name.removesuffix(suffix): value for name, value in environ.items() if name.endswith(suffix)}
        if component := read_allocation(Variables(own)):
            found.append((group, component))
    return found or [(None, job)]


def _ask_for_layouts(job_ids: Sequence[int]) -> dict[int, tuple[Job, dict[str, list[str]]]]:
    """Read each component's record, and its GPU options by node. Only the controller knows how the GPUs are spread."""
    try:
        records = of_own_job().jobs(str(job_ids[0]), details=True)
        return {job.job_id: (job, step_gres.options_by_node(job)) for job in records if job.job_id in job_ids}
    except SlurmCommandError as error:
        logger.warning(f"if the job has GPUs, the workers may not get them all: {error}")
        return {}


def _echo_options(environ: Mapping[str, str]) -> list[str]:
    """Return the options that keep srun from passing signals on.

    At some sites Slurm signals the sruns of a driver that runs in a step, and each would signal its step again.
    """
    with suppress(SlurmCommandError):
        is_signalled = here().context == STEP and reaches_every_process(environ)
        if is_signalled and "ignore-signals" in options_of("srun", installed_release()):
            return ["--ignore-signals=USR1,USR2"]
    return []


def parts_of(job: Allocation, environ: Mapping[str, str]) -> dict[str, JobPart]:
    """Return the job's parts by their nodes' names, and as NODE+GROUP for a further component on the same node."""
    components, parts = _components(job, environ), {}
    known = _ask_for_layouts([component.job_id for _, component in components])
    echo_options = _echo_options(environ)
    for group, component in components:
        record, gpu_options = known.get(component.job_id, (None, {}))
        nodes = component.nodes
        # The variables are stale in a job that has shrunk, and can be in one that srun made from inside another.
        if record and record.layout and record.layout.keys() != nodes.keys():
            nodes = {node: len(layout.slurm_cpu_ids) or 1 for node, layout in record.layout.items()}
        for node, cpus in nodes.items():
            options = [*srun.job_options(job.job_id, group), *gpu_options.get(node, ()), *echo_options]
            gpus = count_gres_gpus(record.layout[node].gres) if record and record.layout else 0
            parts[f"{node}+{group}" if node in parts else node] = JobPart(node, cpus, options, gpus, record)
    return parts


def whole_job_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a step from `start` lacks, or has for its one node only. A task's srun needs them."""
    is_heterogeneous = bool(het_suffixes(Variables(environ)))  # then they would describe another component
    return {
        name: value for name, value in environ.items() if _OF_THE_WHOLE_JOB.fullmatch(name) and not is_heterogeneous
    }


def start(
    part: JobPart,
    command: Sequence[str],
    log: Path | None,
    env: Mapping[str, str],
    directory: str,
    *,
    stdin: int = subprocess.DEVNULL,
    stdout: int | None = None,
) -> subprocess.Popen[bytes]:
    """Start one task that has all of `part`. `env` must name no job. With no `log`, it prints where the driver does.

    Given `stdout`, only its errors go to the log.
    """
    options = [*part.options, *srun.OWN_PROGRAM, "--job-name=slurmkit-workers", "--whole", f"--chdir={directory}"]
    if not log:
        options.append("--quiet")  # which leaves errors
    try:
        with log.open("wb") if log else nullcontext() as file:
            argv = srun.overlapping([part.node], options, command)
            return srun.start(argv, env, stdin=stdin, output=file if stdout is None else stdout, errors=file)
    except OSError as error:
        raise SlurmCommandError(f"cannot write the step's log: {error}") from None


def _workers_by_gpus(parts: Mapping[str, JobPart], per_worker: float) -> dict[str, int]:
    counts = {name: part.gpus for name, part in parts.items()}
    if not any(counts.values()):  # the job may have shards of GPUs, or the controller was silent
        counts = dict.fromkeys(parts, gpus())
    workers = {name: workers_for_gpus(count, per_worker) for name, count in counts.items()}
    if not any(workers.values()):
        raise too_many_gpus(per_worker, "the job's largest node", max(counts.values()))
    return workers


def size_of(part: JobPart) -> Size:
    """Return the most that a part may have. Its agent has the last word, as it alone can see a cgroup's limit."""
    layout = part.record.layout.get(part.node) if part.record else None
    may_have_shards = not layout or bool(layout.gres and not part.gpus)
    return Size(part.cpus, (layout and layout.memory_bytes) or None, math.inf if may_have_shards else part.gpus)


def _most_by_memory(part: JobPart, worker_bytes: int | None) -> int | None:
    node_bytes = size_of(part).memory_bytes
    return max(node_bytes // worker_bytes, 1) if node_bytes and worker_bytes else None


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
