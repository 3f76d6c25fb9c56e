#include "counters.h"

static text contents(int directory, const char *name, buffer *storage) {
    return text_trim_end(sk_read_at(directory, name, storage), '\n');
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
    long long nanoseconds = text_number(contents(directory, "cpuacct.usage", storage));
    return nanoseconds < 0 ? -1 : nanoseconds / 1000;
}

struct sk_memory sk_memory(int directory, buffer *storage) {
    /* The peak is read first, so that a cache that is growing does not pass for need. */
    long long peak = text_number(contents(directory, "memory.peak", storage));
    if (peak < 0) peak = text_number(contents(directory, "memory.max_usage_in_bytes", storage));
    text stat = contents(directory, "memory.stat", storage);
    bool v1 = keyed(stat, "total_rss") >= 0;
    struct sk_memory memory = {
        .anonymous_bytes = keyed(stat, v1 ? "total_rss" : "anon"),
        .shared_bytes = keyed(stat, v1 ? "total_shmem" : "shmem"),
        .file_bytes = keyed(stat, v1 ? "total_cache" : "file"),
        .peak_bytes = peak,
    };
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
