#define _GNU_SOURCE
#include "meter.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "counters.h"
#include "suggestion.h"

#define SHORTEST_WINDOW_MILLISECONDS 900 /* the kernel counts CPU time too coarsely for a shorter one */

static void raise_to(long long *most, long long value) {
    if (value > *most) *most = value;
}

static long long or_zero(long long number) { return number > 0 ? number : 0; }

/* In every layout, the job's cgroup is the parent of its batch step's. */
static void find_paths(const char *root, text membership, const char *controller, char *of_job, char *of_task) {
    mount_table mounts = {{NULL, 0}, {NULL, 0}};
    cgroup_directory found;
    if (sk_find_directory(root, membership, controller, &mounts, &found)) {
        found.path[found.length] = '/';
        found.path[found.length + 1] = '\0';
        const char *step = strstr(found.path + found.mount_length, "/step_batch/");
        if (step && of_job) memcpy(of_job, found.path, (size_t)(step - found.path));
        if (step && of_task) strcpy(of_task, found.path);
    }
    free(mounts.storage.bytes);
}

void sk_meter_open(meter *job, const char *root, text membership) {
    memset(job, 0, sizeof *job);
    job->window_began_cpu_microseconds = job->cpu_microseconds = job->busiest_millicpus = UNKNOWN;
    job->need_bytes = job->cache_bytes = UNKNOWN;
    find_paths(root, membership, "cpuacct", job->cpu_path, NULL);
    find_paths(root, membership, "memory", job->memory_path, job->task_memory_path);
    find_paths(root, membership, "freezer", NULL, job->task_freezer_path);
}

bool sk_meter_counts(const meter *job, const char *root, text membership) {
    char path[SK_PATH_BYTES] = "";
    find_paths(root, membership, "cpuacct", path, NULL);
    return *path && !strcmp(path, job->cpu_path);
}

static int open_directory(const char *path) { return open(path, O_PATH | O_DIRECTORY | O_CLOEXEC); }

static void sample_cpu(meter *job, int directory, long long now) {
    long long used = sk_cpu_microseconds(directory, &job->storage), window = now - job->window_began_milliseconds;
    if (used == UNKNOWN) return;
    /* What the first sample shows is slurmstepd's work before the script. */
    if (job->cpu_microseconds == UNKNOWN) job->first_cpu_microseconds = used;
    raise_to(&job->cpu_microseconds, used - job->first_cpu_microseconds);
    if (job->window_began_cpu_microseconds != UNKNOWN) {
        if (window < SHORTEST_WINDOW_MILLISECONDS) return;
        raise_to(&job->busiest_millicpus, (used - job->window_began_cpu_microseconds) / window);
    }
    job->window_began_milliseconds = now;
    job->window_began_cpu_microseconds = used;
}

/* For one sample, this is split_memory in slurmkit/usage/live/measurements.py. */
static void sample_memory(meter *job, int directory) {
    struct sk_memory now = sk_memory(directory, &job->storage);
    if (now.anonymous_bytes == UNKNOWN) return;
    long long shared = or_zero(now.shared_bytes), files = or_zero(now.file_bytes - shared);
    long long mapped = now.mapped_bytes < files ? or_zero(now.mapped_bytes) : files;
    raise_to(&job->mapped_bytes, mapped);
    raise_to(&job->cache_bytes, files - mapped + or_zero(now.slab_bytes));
    raise_to(&job->need_bytes, now.anonymous_bytes + shared + mapped + or_zero(now.swap_bytes));
    /* This catches a peak that fell between two samples. */
    raise_to(&job->need_bytes, now.peak_bytes - job->cache_bytes);
    job->has_kernels_peak |= now.peak_bytes != UNKNOWN;
}

void sk_meter_sample(meter *job, long long now_milliseconds) {
    int cpu = open_directory(job->cpu_path), memory = open_directory(job->memory_path);
    if (cpu >= 0) {
        sample_cpu(job, cpu, now_milliseconds);
        close(cpu);
    }
    if (memory >= 0) {
        sample_memory(job, memory);
        close(memory);
    }
}

static bool saw_kill_in(const char *path, buffer *storage) {
    int directory = open_directory(path);
    if (directory < 0) return false;
    long long kills = sk_oom_kills(directory, storage);
    close(directory);
    return kills > 0;
}

bool sk_meter_saw_memory_kill(meter *job) {
    return saw_kill_in(job->memory_path, &job->storage) || saw_kill_in(job->task_memory_path, &job->storage);
}

static bool is_frozen(meter *job) {
    int directory = open_directory(job->task_freezer_path);
    if (directory < 0) return false;
    bool frozen = text_lists(sk_read_at(directory, "cgroup.events", &job->storage), '\n', "frozen 1") ||
                  text_lists(sk_read_at(directory, "freezer.state", &job->storage), '\n', "FROZEN");
    close(directory);
    return frozen;
}

bool sk_meter_is_suspended(meter *job, const char *stat_path) {
    if (is_frozen(job)) return true;
    text stat = sk_read_file(stat_path, &job->storage);
    const char *name_end = stat.length ? memrchr(stat.start, ')', stat.length) : NULL;
    return name_end && name_end + 2 < stat.start + stat.length && name_end[2] == 'T';
}
