"""`dask_client()`: an ordinary dask cluster on this machine, on the current job's nodes, or in jobs of its own."""
