/* Searching blocks of a log. Vector code is several times as fast as Python's bytes.find and count. */
#define _GNU_SOURCE
#include <string.h>

#include "reader.h"

long long sk_find(const char *block, size_t length, const char *needle, size_t needle_length) {
    const char *found = memmem(block, length, needle, needle_length);
    return found ? found - block : -1;
}

size_t sk_count_lines(const char *block, size_t length) {
    enum { RUN = 128 }; /* fixed, and small enough to count in one byte, so that the compiler makes vector code of it */
    size_t count = 0, at = 0;
    for (; length - at >= RUN; at += RUN) {
        unsigned char in_run = 0;
        for (size_t index = 0; index < RUN; index++) in_run += block[at + index] == '\n';
        count += in_run;
    }
    for (; at < length; at++) count += block[at] == '\n';
    return count;
}
