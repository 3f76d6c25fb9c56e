/* Slurm's part of one cgroup hierarchy, v1 or v2. Unlike /proc/PID/cgroup, it is not hidden by hidepid. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "counters.h"
#include "scan.h"

#define DEEPEST 24

/* Followed by the path, the CPU list, and the PIDs as long long. -1 is unknown. */
struct sk_cgroup {
    long long cpu_microseconds;
    struct sk_memory memory;
    long long oom_kills;
    long long path_length, cpuset_length, pid_count;
};

typedef struct {
    char path[DEEPEST * 256 + 1];
    buffer storage;
    struct sk_records *into;
} walk;

static bool starts(const char *name, const char *prefix) { return !strncmp(name, prefix, strlen(prefix)); }

static text contents(walk *w, int directory, const char *name) {
    return text_trim_end(sk_read_at(directory, name, &w->storage), '\n');
}

static void append_cpuset(walk *w, int directory, struct sk_cgroup *group) {
    /* In v2 an empty cpuset.cpus means that Slurm set none, and the effective list is only the parent's. */
    text list = contents(w, directory, "cpuset.cpus");
    if (!list.length) return;
    list = contents(w, directory, "cpuset.cpus.effective");
    if (!list.length) list = contents(w, directory, "cpuset.cpus");
    sk_append(w->into, list.start, list.length);
    group->cpuset_length = (long long)list.length;
}

static void append_pids(walk *w, int directory, struct sk_cgroup *group) {
    text lines = contents(w, directory, "cgroup.procs");
    group->pid_count = !lines.start && errno == EACCES ? -1 : 0;
    while (lines.start) {
        long long pid = text_number(text_take(&lines, '\n'));
        if (pid < 0) continue;
        sk_append(w->into, &pid, sizeof pid);
        group->pid_count++;
    }
}

/* `directory` is NULL for a cgroup that may not be listed. */
static void record(walk *w, DIR *directory, const char *name) {
    struct sk_cgroup group = {-1, {-1, -1, -1, -1, -1, -1, -1}, -1, (long long)strlen(w->path), 0, -1};
    size_t at = w->into->length;
    sk_append(w->into, &group, sizeof group);
    sk_append(w->into, w->path, strlen(w->path));
    if (!directory) return;
    /* Limits are set on jobs and steps, and a job's counters take in all that is below it. */
    bool leaf = starts(name, "task_") || !strcmp(name, "slurm");
    if (!leaf && !starts(name, "step_") && strcmp(name, "user")) {
        group.cpu_microseconds = sk_cpu_microseconds(dirfd(directory), &w->storage);
        group.memory = sk_memory(dirfd(directory), &w->storage);
    }
    group.oom_kills = sk_oom_kills(dirfd(directory), &w->storage);
    if (!leaf) append_cpuset(w, dirfd(directory), &group);
    append_pids(w, dirfd(directory), &group);
    if (!w->into->out_of_memory) memcpy(w->into->bytes + at, &group, sizeof group);
}

static void descend(walk *w, DIR *directory, int depth) {
    char *end = w->path + strlen(w->path);
    for (struct dirent *entry; depth < DEEPEST && (entry = readdir(directory));) {
        if (entry->d_type != DT_DIR || !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        *end = '/';
        strcpy(end + 1, entry->d_name);
        DIR *child = sk_open_directory(dirfd(directory), entry->d_name);
        if ((child || errno == EACCES) && strstr(w->path, "slurm")) record(w, child, entry->d_name);
        if (child) descend(w, child, depth + 1);
    }
    closedir(directory);
}

void sk_scan_cgroups(const char *mount, struct sk_records *into) {
    walk w = {.into = into};
    DIR *top = sk_open_directory(AT_FDCWD, mount);
    if (top) descend(&w, top, 0);
    free(w.storage.bytes);
}
