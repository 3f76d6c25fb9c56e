"""One task is much longer than the rest. While it runs, the job's other nodes go back to the cluster.

sbatch --nodes=4 --wrap 'python examples/long_tail.py'
"""

import time

import slurmkit

print("before:", *slurmkit.allocation().nodes)
with slurmkit.Executor(release_nodes=True, linger=2) as pool:
    list(pool.map(time.sleep, [20] + [1] * 15))  # the longest first, so that it gets the node that stays
print("after:", *slurmkit.allocation().nodes)
