"""dask.distributed, which carries messages between the driver and the agents on other nodes."""
