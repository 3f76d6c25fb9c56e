/* The lines that end a batch job's output. They hold numbers and our own words, and no text of the user's. */
#pragma once
#include "meter.h"

#define LONGEST_REPORT 2048

/* What Slurm and the kernel say of a batch job, beside its cgroup. A number may be UNKNOWN. */
typedef struct {
    long long id, nodes, cpus, tasks, cpus_per_task, memory_bytes, limit_seconds;
    bool memory_is_per_cpu, restarted;
    long long elapsed_milliseconds; /* without the time for which it was suspended */
    int wait_status;
    bool had_memory_kill;
    long long script_cpu_microseconds; /* with the children that it waited for, and without an srun's tasks */
    long long largest_process_bytes; /* on this node */
    long long mib_per_cpu;
    bool had_failed_srun;
    long long signal_seconds; /* the lead of its --signal */
    bool output_shows_crash;
} batch_job;

/* Returns the length. */
size_t sk_format_report(const batch_job *job, const meter *used, char into[LONGEST_REPORT]);
