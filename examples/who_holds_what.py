"""List what each running job holds on each of its nodes. Run it on any machine that has Slurm's commands."""

import slurmkit

for job in slurmkit.jobs():
    for node, layout in job.layout.items():
        # These are not the numbers that taskset and mpstat use: `slurmkit top` shows those.
        print(f"{job.job_id} {job.user} {node}: Slurm CPU ids", *layout.slurm_cpu_ids)
