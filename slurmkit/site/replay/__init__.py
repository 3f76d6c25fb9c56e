"""`slurmkit policy replay`: what a policy would have done to past submissions."""
