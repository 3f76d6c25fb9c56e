"""`slurmkit run`: a file of shell commands, on a pool."""
