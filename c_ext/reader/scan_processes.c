/* Every process and thread, from /proc/PID/stat. Field numbers are those of proc(5). */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "scan.h"

#define STAT_BYTES 2048
enum { STATE = 3, PPID, SESSION = 6, UTIME = 14, STIME, CUTIME, CSTIME, THREADS = 20, START = 22, RSS = 24, CPU = 39 };

struct sk_process {
    long long pid, tid; /* tid is 0 for the process as a whole */
    long long parent, session, uid, threads, cpu, ticks, children_ticks, start_ticks, rss_pages;
    char state;
    unsigned char name_length;
    char name[30];
};

static bool parse_stat(text line, struct sk_process *process) {
    /* A name may hold anything, even ") R 1 ", so it ends at the last parenthesis. */
    const char *open = memchr(line.start, '(', line.length), *close = memrchr(line.start, ')', line.length);
    if (!open || !close || close < open) return false;
    size_t name_length = (size_t)(close - open - 1);
    process->name_length = (unsigned char)(name_length < sizeof process->name ? name_length : sizeof process->name);
    memcpy(process->name, open + 1, process->name_length);

    text rest = {close + 1, line.length - (size_t)(close + 1 - line.start)}, fields[CPU + 1];
    for (int i = STATE - 1; i <= CPU; i++) fields[i] = text_take(&rest, ' ');
    if (!rest.start || fields[STATE].length != 1) return false;
    process->state = fields[STATE].start[0];

    static const int wanted[] = {PPID, SESSION, UTIME, STIME, CUTIME, CSTIME, THREADS, START, RSS, CPU};
    long long number[CPU + 1];
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        if ((number[wanted[i]] = text_number(fields[wanted[i]])) < 0) return false; /* as while it is being reaped */
    process->parent = number[PPID];
    process->session = number[SESSION];
    process->threads = number[THREADS];
    process->cpu = number[CPU];
    process->ticks = number[UTIME] + number[STIME];
    process->children_ticks = number[CUTIME] + number[CSTIME];
    process->start_ticks = number[START];
    process->rss_pages = number[RSS];
    return true;
}

/* The files of a process that may not dump core turn root's, but its directory stays its own. */
static bool read_owner(DIR *directory, const char *id, int stat_fd, struct sk_process *process) {
    struct stat file;
    if (fstat(stat_fd, &file) || (!file.st_uid && fstatat(dirfd(directory), id, &file, 0))) return false;
    process->uid = file.st_uid;
    return true;
}

/* The kernel hands over all of `stat` in one read. */
static bool read_stat(DIR *directory, const char *id, struct sk_process *process) {
    char path[32], bytes[STAT_BYTES];
    strcpy(stpcpy(path, id), "/stat");
    int fd = openat(dirfd(directory), path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return false;
    ssize_t got = process->tid || read_owner(directory, id, fd, process) ? read(fd, bytes, sizeof bytes) : -1;
    close(fd);
    return got > 0 && parse_stat((text){bytes, (size_t)got}, process);
}

static void scan_threads(DIR *proc, const char *id, const struct sk_process *process, struct sk_records *into) {
    char path[32];
    strcpy(stpcpy(path, id), "/task");
    DIR *threads = sk_open_directory(dirfd(proc), path);
    if (!threads) return;
    for (struct dirent *entry; (entry = readdir(threads));) {
        struct sk_process thread = {.pid = process->pid, .tid = text_number(text_of(entry->d_name)), .uid = process->uid};
        if (thread.tid > 0 && read_stat(threads, entry->d_name, &thread)) sk_append(into, &thread, sizeof thread);
    }
    closedir(threads);
}

void sk_scan_processes(const char *path, struct sk_records *into) {
    DIR *proc = sk_open_directory(AT_FDCWD, path);
    if (!proc) return;
    for (struct dirent *entry; (entry = readdir(proc));) {
        struct sk_process process = {.pid = text_number(text_of(entry->d_name))};
        if (process.pid <= 0 || !read_stat(proc, entry->d_name, &process)) continue;
        sk_append(into, &process, sizeof process);
        if (process.threads > 1) scan_threads(proc, entry->d_name, &process, into);
    }
    closedir(proc);
}
