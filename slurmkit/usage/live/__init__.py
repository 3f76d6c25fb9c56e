"""Jobs to CPUs and PIDs: what the kernel shows of each job, joined with what the controller says."""
