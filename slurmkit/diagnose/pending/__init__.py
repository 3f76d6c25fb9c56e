"""Why a job waits. Slurm's reason picks the module, which finds the numbers and the fix."""
