"""`dask_client()`: an ordinary dask cluster on the current job's nodes, or on this machine."""
