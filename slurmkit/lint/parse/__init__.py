"""Reading a job script: its #SBATCH lines, and its commands."""
