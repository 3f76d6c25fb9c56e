#define _GNU_SOURCE
#include "text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define MOST_BYTES (16 << 20)

text sk_read_at(int directory, const char *path, buffer *into) {
    int fd = openat(directory, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return (text){NULL, 0};
    size_t length = 0;
    ssize_t got = 0;
    while (length < MOST_BYTES) {
        if (length == into->capacity) {
            size_t capacity = length ? 2 * length : 16384;
            char *grown = realloc(into->bytes, capacity);
            if (!grown) {
                got = -1;
                break;
            }
            *into = (buffer){grown, capacity};
        }
        got = read(fd, into->bytes + length, into->capacity - length);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) break;
        length += (size_t)got;
    }
    close(fd);
    return got < 0 ? text_of("") : (text){into->bytes, length};
}

text sk_read_file(const char *path, buffer *into) {
    text contents = sk_read_at(AT_FDCWD, path, into);
    return contents.start ? contents : text_of("");
}
