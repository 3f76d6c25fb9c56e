/* What a job has used on this node, from samples of its cgroup. */
#pragma once
#include "mounts.h"

typedef struct {
    /* Empty where the job has no such cgroup. */
    char cpu_path[SK_PATH_BYTES], memory_path[SK_PATH_BYTES], task_memory_path[SK_PATH_BYTES];
    char task_freezer_path[SK_PATH_BYTES];
    buffer storage;
    long long first_cpu_microseconds, window_began_milliseconds, window_began_cpu_microseconds;
    /* These are UNKNOWN until a sample shows them. */
    long long cpu_microseconds, busiest_millicpus;
    long long need_bytes; /* the most that it held, without what the kernel could drop */
    long long cache_bytes, mapped_bytes;
    bool has_kernels_peak; /* without which a peak between two samples is lost */
} meter;

/* `membership` is /proc/PID/cgroup of the batch script. `root` is put before every path. */
void sk_meter_open(meter *job, const char *root, text membership);
void sk_meter_sample(meter *job, long long now_milliseconds);
bool sk_meter_saw_memory_kill(meter *job);

/* Whether the job's CPU time includes that of the process whose /proc/PID/cgroup this is. */
bool sk_meter_counts(const meter *job, const char *root, text membership);

/* Slurm suspends a job by freezing its cgroup, or else with SIGSTOP. `stat_path` is the script's /proc/PID/stat. */
bool sk_meter_is_suspended(meter *job, const char *stat_path);
