/* Slices of a file's bytes. They do not end in NUL, and may hold one. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

typedef struct {
    const char *start; /* NULL once the last piece has been taken */
    size_t length;
} text;

static inline text text_of(const char *string) { return (text){string, strlen(string)}; }

static inline bool text_is(text t, const char *string) {
    return t.start && t.length == strlen(string) && !memcmp(t.start, string, t.length);
}

static inline bool text_has(text t, char byte) { return t.start && memchr(t.start, byte, t.length); }

/* Take the piece before the next separator off `rest`, as Python's split does. */
static inline text text_take(text *rest, char separator) {
    text piece = *rest;
    const char *at = rest->start ? memchr(rest->start, separator, rest->length) : NULL;
    if (at) {
        piece.length = (size_t)(at - rest->start);
        *rest = (text){at + 1, rest->length - piece.length - 1};
    } else {
        *rest = (text){NULL, 0};
    }
    return piece;
}

static inline bool text_lists(text list, char separator, const char *item) {
    while (list.start)
        if (text_is(text_take(&list, separator), item)) return true;
    return false;
}

static inline text text_trim_end(text t, char byte) {
    while (t.length && t.start[t.length - 1] == byte) t.length--;
    return t;
}

/* 1 to 18 digits, or -1. That excludes "max", "-1" and the 19-digit number that is cgroup v1's "no limit". */
static inline long long text_number(text t) {
    if (t.length < 1 || t.length > 18) return -1;
    long long number = 0;
    for (size_t i = 0; i < t.length; i++) {
        if (t.start[i] < '0' || t.start[i] > '9') return -1;
        number = number * 10 + (t.start[i] - '0');
    }
    return number;
}

/* A growing buffer, reused from file to file. The caller frees `bytes`. */
typedef struct {
    char *bytes;
    size_t capacity;
} buffer;

/* A file's bytes, good until the buffer's next use. Empty if it cannot be read. */
text sk_read_file(const char *path, buffer *into);

/* The same below an open directory, except that a file that cannot be opened has a NULL start, and sets errno. */
text sk_read_at(int directory, const char *path, buffer *into);
