/* What Python calls. cffi parses this file without its # lines. slurmkit/host/twin.py does the same in Python. */
#pragma once
#include <stddef.h>

enum sk_resource { SK_CPUSET, SK_QUOTA, SK_MEMORY };

struct sk_limit {
    long long value; /* CPUs, whole CPUs of quota, or bytes; -1 for no limit */
    char file[4096]; /* the file that sets it */
};

/* The tightest limit over a process whose /proc/PID/cgroup reads `membership`, for each resource from `first` to
 * `last`, into limits[resource - first]. `root` is put before every path. */
void sk_cgroup_limits(const char *root, const char *membership, size_t length, enum sk_resource first,
                      enum sk_resource last, struct sk_limit *limits);

/* The number of CPUs in a process's affinity, or -1. The first `capacity` Linux CPU numbers go into `cpus`. */
int sk_affinity(int pid, int *cpus, int capacity);
