"""What slurmkit knows of jobs, nodes and limits, whichever source told it. Nothing here does any I/O."""
