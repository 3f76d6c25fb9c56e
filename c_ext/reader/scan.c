#define _GNU_SOURCE
#include "scan.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

DIR *sk_open_directory(int parent, const char *name) {
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    if (fd >= 0 && !directory) close(fd);
    return directory;
}

void sk_append(struct sk_records *records, const void *bytes, size_t length) {
    if (!length || records->out_of_memory) return;
    if (length > records->capacity - records->length) {
        size_t capacity = 2 * (records->length + length);
        char *grown = realloc(records->bytes, capacity);
        records->out_of_memory = !grown;
        if (!grown) return;
        records->bytes = grown;
        records->capacity = capacity;
    }
    memcpy(records->bytes + records->length, bytes, length);
    records->length += length;
}

void sk_free_records(struct sk_records *records) {
    free(records->bytes);
    *records = (struct sk_records){0};
}
