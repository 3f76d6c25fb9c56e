"""dask.distributed, which carries messages between the driver and agents on other nodes."""
