/* Preloaded into the pool's workers, to show Python what C code is about to do to a file.
 *
 * It asks only between two calls of slurmkit_guard_files, which a worker makes around the import of a user's module.
 * At other times each function is the C library's own. slurmkit/pool/worker/file_guard.py is the other half.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define REMOVES (-1) /* in place of the flags of open() */
#define EMPTIES (O_WRONLY | O_CREAT | O_TRUNC)
#define PATIENCE_SECONDS 2

typedef int (*question)(pthread_t caller, int folder, const char *path, int flags);

struct call {
    question ask;
    pthread_t caller;
    int folder, flags;
    char path[];
};

static _Atomic question must_refuse;
static pthread_t importer;
static pid_t guarded_process; /* a child that C code has forked cannot run Python */
static _Atomic int is_python_stuck;
static __thread int is_asking;

void slurmkit_guard_files(question ask) {
    importer = pthread_self();
    guarded_process = getpid();
    is_python_stuck = 0;
    must_refuse = ask;
}

static void *answer(void *given) {
    struct call *call = given;
    is_asking = 1;
    intptr_t refuses = call->ask(call->caller, call->folder, call->path, call->flags);
    is_asking = 0;
    free(call);
    return (void *)refuses;
}

/* The importer may hold the GIL while it waits for this thread, so the wait for an answer must have an end. */
static void *answer_in_time(struct call *call) {
    pthread_t asker;
    void *refuses = NULL;
    struct timespec limit = {time(NULL) + PATIENCE_SECONDS + 1, 0};
    if (is_python_stuck || pthread_create(&asker, NULL, answer, call)) {
        free(call);
    } else if (pthread_timedjoin_np(asker, &refuses, &limit)) {
        is_python_stuck = 1;
        pthread_detach(asker);
    }
    return refuses;
}

static int is_refused(int folder, const char *path, int flags) {
    question ask = must_refuse;
    if (!ask || is_asking || !path || (flags & O_ACCMODE) == O_RDONLY || guarded_process != getpid()) return 0;
    int error = errno;
    struct call *call = malloc(sizeof *call + strlen(path) + 1);
    if (!call) return 1;
    *call = (struct call){ask, pthread_self(), folder, flags};
    strcpy(call->path, path);
    int refuses = (pthread_equal(call->caller, importer) ? answer(call) : answer_in_time(call)) != NULL;
    errno = refuses ? EPERM : error;
    return refuses;
}

static int flags_of_mode(const char *mode) {
    if (mode[0] == 'w' && !strchr(mode, 'x')) return EMPTIES;
    if (mode[0] == 'r') return strchr(mode, '+') ? O_RDWR : O_RDONLY;
    return O_WRONLY | O_CREAT | O_APPEND;
}

/* The C library opens a temporary file by an inner call, so Python is told afterwards. */
static int made(const char *path, int file) {
    if (file >= 0) is_refused(AT_FDCWD, path, O_RDWR | O_CREAT | O_EXCL);
    return file;
}

static int is_cut_refused(int file, int64_t length) {
    struct stat now;
    char path[32];
    if (!must_refuse || fstat(file, &now) || length >= now.st_size) return 0;
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    return is_refused(AT_FDCWD, path, EMPTIES);
}

static int mode_of(int flags, va_list rest) {
    return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;
}

/* Defines a function in front of the C library's, which `body` calls as `plain`. The label gives it that name,
 * whatever the headers declare. */
#define GUARD(type, name, parameters, body)                              \
    type guarded_##name parameters __asm__(#name);                       \
    type guarded_##name parameters {                                     \
        static type(*plain) parameters;                                  \
        if (!plain) plain = (type(*) parameters)dlsym(RTLD_NEXT, #name); \
        body;                                                            \
    }

#define OPEN(folder, ...)            \
    va_list rest;                    \
    va_start(rest, flags);           \
    int mode = mode_of(flags, rest); \
    va_end(rest);                    \
    return is_refused(folder, path, flags) ? -1 : plain(__VA_ARGS__, flags, mode)

#define GUARD_OPENING(bits, length_type)                                                                  \
    GUARD(int, open##bits, (const char *path, int flags, ...), OPEN(AT_FDCWD, path))                      \
    GUARD(int, openat##bits, (int folder, const char *path, int flags, ...), OPEN(folder, folder, path))  \
    GUARD(int, __open##bits##_2, (const char *path, int flags),                                           \
          return is_refused(AT_FDCWD, path, flags) ? -1 : plain(path, flags))                             \
    GUARD(int, creat##bits, (const char *path, mode_t mode),                                              \
          return is_refused(AT_FDCWD, path, EMPTIES) ? -1 : plain(path, mode))                            \
    GUARD(int, truncate##bits, (const char *path, length_type length),                                    \
          return is_refused(AT_FDCWD, path, EMPTIES) ? -1 : plain(path, length))                          \
    GUARD(int, ftruncate##bits, (int file, length_type length),                                           \
          return is_cut_refused(file, length) ? -1 : plain(file, length))                                 \
    GUARD(FILE *, fopen##bits, (const char *path, const char *mode),                                      \
          return is_refused(AT_FDCWD, path, flags_of_mode(mode)) ? NULL : plain(path, mode))              \
    GUARD(FILE *, freopen##bits, (const char *path, const char *mode, FILE *file),                        \
          return is_refused(AT_FDCWD, path, flags_of_mode(mode)) ? NULL : plain(path, mode, file))        \
    GUARD(int, mkstemp##bits, (char *path), return made(path, plain(path)))                               \
    GUARD(int, mkstemps##bits, (char *path, int kept), return made(path, plain(path, kept)))              \
    GUARD(int, mkostemp##bits, (char *path, int flags), return made(path, plain(path, flags)))            \
    GUARD(int, mkostemps##bits, (char *path, int kept, int flags), return made(path, plain(path, kept, flags)))

GUARD_OPENING(, off_t)
#ifdef __GLIBC__
GUARD_OPENING(64, int64_t)
#endif

static int is_kept(int folder, const char *path) { return is_refused(folder, path, REMOVES); }

GUARD(int, unlink, (const char *path), return is_kept(AT_FDCWD, path) ? -1 : plain(path))
GUARD(int, remove, (const char *path), return is_kept(AT_FDCWD, path) ? -1 : plain(path))
GUARD(int, unlinkat, (int folder, const char *path, int flags),
      return is_kept(folder, path) ? -1 : plain(folder, path, flags))
GUARD(int, rename, (const char *from, const char *to),
      return is_kept(AT_FDCWD, from) || is_kept(AT_FDCWD, to) ? -1 : plain(from, to))
GUARD(int, renameat, (int from_folder, const char *from, int to_folder, const char *to),
      return is_kept(from_folder, from) || is_kept(to_folder, to) ? -1 : plain(from_folder, from, to_folder, to))
