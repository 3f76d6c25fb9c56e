"""`Executor`: one queue in the driver, and workers on this machine, in the job's steps or in jobs of their own."""
