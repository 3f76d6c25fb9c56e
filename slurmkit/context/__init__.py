"""Which job, step and rank this process is in, from its variables and the kernel."""
