/* What a job should ask for next time. slurmkit/model/advice.py has the same rule, and explains it. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define UNKNOWN (-1)
#define MIB (1LL << 20)

typedef struct {
    long long elapsed_seconds, limit_seconds;
    long long memory_bytes, peak_bytes, most_bytes;
    long long tasks, cpus_per_task, cpu_milliseconds, busiest_millicpus;
    bool out_of_memory, out_of_time, cut_short, restarted, memory_is_per_cpu, memory_is_divided;
    long long mib_per_cpu, cpus;
    bool peak_has_cache, used_gpus;
    long long signal_seconds;
} job_run;

typedef struct {
    long long cpus_per_task, mib, minutes, mib_per_cpu; /* 0 leaves an option as it is */
    const char *remarks[8];
    size_t remark_count;
} suggestion;

suggestion sk_suggest(const job_run *run);
