"""What the controller says. Every Slurm command is run from this package."""
