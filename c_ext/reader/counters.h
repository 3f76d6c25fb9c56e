/* What a cgroup and all below it have used, in v1 or v2. `directory` is open, and -1 is unknown. */
#pragma once
#include "text.h"

struct sk_memory {
    long long anonymous_bytes, shared_bytes;
    long long file_bytes; /* the page cache, which includes shared memory */
    long long peak_bytes; /* the most that it has ever held, with the page cache and swap */
    long long mapped_bytes; /* of the page cache, what is mapped or locked, which may include shared memory */
    long long slab_bytes; /* the kernel's caches, as of file names, which it can drop */
    long long swap_bytes;
};

long long sk_cpu_microseconds(int directory, buffer *storage);
struct sk_memory sk_memory(int directory, buffer *storage);

/* In v1 only those of the cgroup's own processes. */
long long sk_oom_kills(int directory, buffer *storage);
