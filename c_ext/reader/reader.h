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

/* Records, one after another. slurmkit/host/scan.py unpacks them, and scan_twin.py does the same in Python. */
struct sk_records {
    char *bytes;
    size_t length, capacity;
    int out_of_memory;
};

/* A struct sk_process for each process in the directory `proc`, each followed by one for each of its threads if it has
 * several. What vanishes or cannot be read is left out. */
void sk_scan_processes(const char *proc, struct sk_records *into);

/* A struct sk_cgroup for each cgroup in the hierarchy at `mount` whose path below it holds "slurm". */
void sk_scan_cgroups(const char *mount, struct sk_records *into);

/* A struct sk_resident for each of the `count` processes in `roots`, each followed by those of all that are below it. */
void sk_scan_trees(const char *proc, const long long *roots, size_t count, struct sk_records *into);

void sk_free_records(struct sk_records *records);

/* As Python's block.find(needle) and block.count(b"\n"). */
long long sk_find(const char *block, size_t length, const char *needle, size_t needle_length);
size_t sk_count_lines(const char *block, size_t length);
