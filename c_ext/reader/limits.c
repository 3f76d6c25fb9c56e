#include <stdlib.h>

#include "mounts.h"
#include "reader.h"

#define MOST_CPUS (1 << 22)

typedef struct {
    cgroup_directory directory;
    buffer storage;
    struct sk_limit *tightest;
} walk;

static text contents(walk *w, const char *name) {
    return text_trim_end(sk_read_file(sk_file_in(&w->directory, name), &w->storage), '\n');
}

static void offer(walk *w, const char *name, long long value) {
    if (value < 0 || (w->tightest->value >= 0 && w->tightest->value <= value)) return;
    w->tightest->value = value;
    strcpy(w->tightest->file, sk_file_in(&w->directory, name));
}

/* "0-3,8" is 5. */
static long long count_cpus(text list) {
    long long count = 0;
    while (list.start) {
        text range = text_take(&list, ',');
        long long first = text_number(text_take(&range, '-'));
        long long last = range.start ? text_number(range) : first;
        if (first < 0 || last < first || last >= MOST_CPUS) return -1;
        count += last - first + 1;
    }
    return count;
}

static void read_cpuset(walk *w) {
    const char *name = w->directory.v2 ? "cpuset.cpus.effective" : "cpuset.cpus";
    offer(w, name, count_cpus(contents(w, name)));
}

static void read_quota(walk *w) {
    const char *name = w->directory.v2 ? "cpu.max" : "cpu.cfs_quota_us";
    text rest = contents(w, name);
    long long quota = text_number(text_take(&rest, ' '));
    if (quota <= 0) return;
    long long period = text_number(w->directory.v2 ? rest : contents(w, "cpu.cfs_period_us"));
    if (period > 0) offer(w, name, quota / period);
}

static void read_memory(walk *w) {
    const char *name = w->directory.v2 ? "memory.max" : "memory.limit_in_bytes";
    offer(w, name, text_number(contents(w, name)));
    if (w->directory.v2) offer(w, "memory.high", text_number(contents(w, "memory.high")));
}

static bool go_up(cgroup_directory *directory) {
    if (directory->length == directory->mount_length) return false;
    while (directory->path[--directory->length] != '/') continue;
    return true;
}

void sk_cgroup_limits(const char *root, const char *membership, size_t length, enum sk_resource first,
                      enum sk_resource last, struct sk_limit *limits) {
    static const char *const controllers[] = {"cpuset", "cpu", "memory"};
    static void (*const readers[])(walk *) = {read_cpuset, read_quota, read_memory};
    mount_table mounts = {{NULL, 0}, {NULL, 0}};
    walk w = {.tightest = limits};
    for (enum sk_resource resource = first; resource <= last; resource++, w.tightest++) {
        w.tightest->value = -1;
        if (!sk_find_directory(root, (text){membership, length}, controllers[resource], &mounts, &w.directory)) continue;
        /* The kernel keeps a cpuset inside its parent's, so the nearest one is the tightest. */
        do readers[resource](&w);
        while (!(resource == SK_CPUSET && w.tightest->value >= 0) && go_up(&w.directory));
    }
    free(mounts.storage.bytes);
    free(w.storage.bytes);
}
