/* Searching blocks of a log. The C library's vector code is several times as fast as Python's bytes.find and count. */
#define _GNU_SOURCE
#include <string.h>

#include "reader.h"

long long sk_find(const char *block, size_t length, const char *needle, size_t needle_length) {
    const char *found = memmem(block, length, needle, needle_length);
    return found ? found - block : -1;
}

size_t sk_count_lines(const char *block, size_t length) {
    size_t count = 0;
    for (const char *at = block, *end = block + length; (at = memchr(at, '\n', (size_t)(end - at))); at++) count++;
    return count;
}
