"""JAX on any job shape: srun -K python examples/jax_sum.py"""

import jax
from jax.experimental import multihost_utils

import slurmkit

ranks = slurmkit.ranks()
jax.distributed.initialize(
    coordinator_address=f"{ranks.master_addr}:{ranks.master_port}",
    num_processes=ranks.world_size,
    process_id=ranks.rank,
    local_device_ids=None if ranks.gpu is None else [ranks.gpu],
    cluster_detection_method="deactivate",
)
total = multihost_utils.process_allgather(ranks.rank + 1).sum()
if ranks.rank == 0:
    print(f"{jax.process_count()} ranks add up to {total}")
