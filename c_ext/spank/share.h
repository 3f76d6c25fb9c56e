#pragma once
#include <slurm/spank.h>
#include <stdbool.h>

/* A whole number above 0 from the task's environment, or 0. */
long sk_variable(spank_t spank, const char *name);

/* This node's entry in SLURM_JOB_CPUS_PER_NODE, such as 72(x2),36, or 0. */
long sk_job_cpus_here(spank_t spank);

/* What slurmkit.cpus() would say in this task as it starts, or 0 if Slurm does not tell. `is_task` is false in a
 * batch script and in the interactive step. Change it together with slurmkit/sizing/cpus.py. */
long sk_share(spank_t spank, bool is_task);
