"""Submit a job from inside another, without handing on the parent's CPUs, memory or GPUs."""

import subprocess

import slurmkit

command = ["sbatch", "--parsable", "--ntasks=1", "--cpus-per-task=4", "--mem-per-cpu=200M"]
subprocess.run([*command, "--wrap", "srun -c4 slurmkit explain"], env=slurmkit.clean_env(), check=True, timeout=60)
