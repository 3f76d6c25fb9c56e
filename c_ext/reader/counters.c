#include "counters.h"

static text contents(int directory, const char *name, buffer *storage) {
    return text_trim_end(sk_read_at(directory, name, storage), '\n');
}

static long long number_in(int directory, const char *name, buffer *storage) {
    return text_number(contents(directory, name, storage));
}

/* The number on the first line that reads "key number". */
static long long keyed(text lines, const char *key) {
    while (lines.start) {
        text line = text_take(&lines, '\n');
        if (text_is(text_take(&line, ' '), key)) return text_number(line);
    }
    return -1;
}

long long sk_cpu_microseconds(int directory, buffer *storage) {
    long long microseconds = keyed(contents(directory, "cpu.stat", storage), "usage_usec");
    if (microseconds >= 0) return microseconds;
    long long nanoseconds = number_in(directory, "cpuacct.usage", storage);
    return nanoseconds < 0 ? -1 : nanoseconds / 1000;
}

static long long greater(long long a, long long b) { return a > b ? a : b; }

static long long peak_with_swap(int directory, long long swap, buffer *storage) {
    long long peak = number_in(directory, "memory.peak", storage);
    /* Swap has a peak of its own only from Linux 6.5. */
    if (peak >= 0) return peak + greater(greater(number_in(directory, "memory.swap.peak", storage), swap), 0);
    peak = number_in(directory, "memory.max_usage_in_bytes", storage);
    return greater(peak, number_in(directory, "memory.memsw.max_usage_in_bytes", storage));
}

struct sk_memory sk_memory(int directory, buffer *storage) {
    long long swap = number_in(directory, "memory.swap.current", storage);
    /* The peak is read before the cache, so that a cache that is growing does not pass for need. */
    long long peak = peak_with_swap(directory, swap, storage);
    text stat = contents(directory, "memory.stat", storage);
    bool v1 = keyed(stat, "total_rss") >= 0;
    struct sk_memory memory = {
        .anonymous_bytes = keyed(stat, v1 ? "total_rss" : "anon"),
        .shared_bytes = keyed(stat, v1 ? "total_shmem" : "shmem"),
        .file_bytes = keyed(stat, v1 ? "total_cache" : "file"),
        .peak_bytes = peak,
        .mapped_bytes = keyed(stat, v1 ? "total_mapped_file" : "file_mapped"),
        .slab_bytes = keyed(stat, "slab_reclaimable"),
        .swap_bytes = v1 ? keyed(stat, "total_swap") : swap,
    };
    long long locked = keyed(stat, v1 ? "total_unevictable" : "unevictable") - greater(memory.anonymous_bytes, 0);
    memory.mapped_bytes = greater(memory.mapped_bytes, locked);
    /* Old kernels, such as RHEL 7's, do not count shared memory. It is the cache that is on neither list of files. */
    long long active = keyed(stat, "total_active_file"), inactive = keyed(stat, "total_inactive_file");
    if (memory.shared_bytes < 0 && active >= 0 && inactive >= 0)
        memory.shared_bytes = memory.file_bytes > active + inactive ? memory.file_bytes - active - inactive : 0;
    return memory;
}

long long sk_oom_kills(int directory, buffer *storage) {
    long long kills = keyed(contents(directory, "memory.events", storage), "oom_kill");
    return kills >= 0 ? kills : keyed(contents(directory, "memory.oom_control", storage), "oom_kill");
}
