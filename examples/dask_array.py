"""dask.array on every node of the job.

sbatch --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --mem=1G --wrap 'python examples/dask_array.py'
"""

import dask.array as da

import slurmkit

with slurmkit.dask_client() as client:
    grid = da.ones((8000, 8000), chunks=1000)
    total = (grid + grid.T).sum().compute()
    print(f"{len(client.nthreads())} workers found a sum of {total:.0f}")
