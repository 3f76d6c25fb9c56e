/* The memory of some processes and of all below them. One call spares a busy Python many turns of its GIL. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "scan.h"

#define DEEPEST 24

struct sk_resident {
    long long pid, parent, pages, shared_pages;
};

static void scan_tree(int proc, long long pid, long long parent, int depth, struct sk_records *into) {
    char path[320];
    buffer file = {0};
    snprintf(path, sizeof path, "%lld/statm", pid);
    text fields = sk_read_at(proc, path, &file);
    text_take(&fields, ' ');
    struct sk_resident process = {.pid = pid, .parent = parent, .pages = text_number(text_take(&fields, ' '))};
    process.shared_pages = text_number(text_take(&fields, ' '));
    bool is_there = process.pages >= 0 && process.shared_pages >= 0;
    if (is_there) sk_append(into, &process, sizeof process);

    snprintf(path, sizeof path, "%lld/task", pid);
    DIR *threads = is_there && depth < DEEPEST ? sk_open_directory(proc, path) : NULL;
    for (struct dirent *entry; threads && (entry = readdir(threads));) {
        if (text_number(text_of(entry->d_name)) <= 0) continue;
        snprintf(path, sizeof path, "%s/children", entry->d_name);
        for (text children = sk_read_at(dirfd(threads), path, &file); children.start;) {
            long long child = text_number(text_take(&children, ' '));
            if (child > 0) scan_tree(proc, child, pid, depth + 1, into);
        }
    }
    if (threads) closedir(threads);
    free(file.bytes);
}

void sk_scan_trees(const char *path, const long long *roots, size_t count, struct sk_records *into) {
    int proc = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (proc < 0) return;
    for (size_t i = 0; i < count; i++) scan_tree(proc, roots[i], 0, 0, into);
    close(proc);
}
