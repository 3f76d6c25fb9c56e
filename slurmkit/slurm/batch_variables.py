"""What a job's options come to, worked out with no cluster, for `lint` and `policy preview`."""

from __future__ import annotations

import math
from collections.abc import Mapping

from slurmkit.model.step_request import count, tasks_per_node
from slurmkit.notation.gres import gpus_per_node
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.notation.srun_variables import OPTION_OF_VARIABLE

_EXPORTED = """cpus-per-gpu cpus-per-task gpus gpus-per-node gpus-per-socket gpus-per-task mem mem-per-cpu mem-per-gpu
    ntasks ntasks-per-gpu ntasks-per-node threads-per-core tres-per-task""".split()


def predict_batch_variables(job: Mapping[str, str]) -> dict[str, str]:
    """About what the batch script of a job with these options would see."""
    variables = {
        name: job[option]
        for name, option in OPTION_OF_VARIABLE.items()
        if option in job and option in _EXPORTED and name.startswith("SLURM_")
    }
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        if size := parse_slurm_memory(variables.get(name, "")):
            variables[name] = str(math.ceil(size / MIB))
    nodes = count(job, "nodes") or 1
    tasks = tasks_per_node(job, nodes)
    if gpus := gpus_per_node(job, nodes, tasks):
        variables["SLURM_GPUS_ON_NODE"] = str(gpus)
    return variables | {
        "SLURM_JOB_ID": "1",
        "SLURMD_NODENAME": "node",
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_JOB_CPUS_PER_NODE": f"{tasks * (count(job, 'cpus-per-task') or 1)}(x{nodes})",
        "SLURM_JOB_PARTITION": job.get("partition", ""),
    }
