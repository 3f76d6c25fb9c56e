"""`requeue=True` and `slurmkit run --requeue`: work that goes on past its job's time limit."""
