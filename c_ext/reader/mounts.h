/* From a line of /proc/PID/cgroup to a directory. */
#pragma once
#include "text.h"

#define SK_PATH_BYTES 4096
#define SK_LONGEST_DIRECTORY 4000 /* leaves room for a file's name */

typedef struct {
    bool v2;
    char path[SK_PATH_BYTES];
    size_t length;       /* of the cgroup's own directory in `path` */
    size_t mount_length; /* of its highest visible ancestor */
} cgroup_directory;

/* mountinfo, read at most once and only when needed: it is slow where there are many mounts. */
typedef struct {
    buffer storage;
    text lines;
} mount_table;

/* Each controller is resolved by itself, so that a hybrid machine can keep some in v1 and some in v2. */
bool sk_find_directory(const char *root, text membership, const char *controller, mount_table *mounts,
                       cgroup_directory *found);

/* The path of a file in the directory, good until the next call. */
const char *sk_file_in(cgroup_directory *directory, const char *name);
