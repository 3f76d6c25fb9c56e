"""What this process was given, from the job's variables and the kernel. Starts no process, asks no controller."""
