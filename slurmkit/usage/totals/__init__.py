"""`slurmkit usage`: what a job has used since it began, against what it was granted."""
