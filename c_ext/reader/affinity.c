#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>

#include "reader.h"

int sk_affinity(int pid, int *cpus, int capacity) {
    /* A plain cpu_set_t holds 1,024 CPUs. The kernel refuses a mask that is smaller than its own with EINVAL. */
    for (int possible = CPU_SETSIZE; possible <= 1 << 22; possible *= 2) {
        cpu_set_t *mask = CPU_ALLOC(possible);
        size_t size = CPU_ALLOC_SIZE(possible);
        if (!mask) return -1;
        int error = sched_getaffinity(pid, size, mask) ? errno : 0;
        int count = error ? -1 : CPU_COUNT_S(size, mask);
        for (int cpu = 0, found = 0; found < count && found < capacity; cpu++)
            if (CPU_ISSET_S(cpu, size, mask)) cpus[found++] = cpu;
        CPU_FREE(mask);
        if (error != EINVAL) return count;
    }
    return -1;
}
