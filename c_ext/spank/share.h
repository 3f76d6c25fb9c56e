#pragma once
#include <slurm/spank.h>
#include <stdbool.h>

/* A whole number above 0 from the task's environment, or 0. */
long sk_variable(spank_t spank, const char *name);

/* What slurmkit.cpus() would say in this task as it starts, or 0 if Slurm does not tell. `is_task` is false in a
 * batch script and in the interactive step. Change it together with slurmkit/sizing/cpus.py. */
long sk_share(spank_t spank, bool is_task);
