#define _GNU_SOURCE
#include "share.h"

#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "reader.h"
#include "text.h"

#define MOST_CPUS 16384
#define LONGEST_LIST 65536

/* slurmstepd has these. They are declared here because their types change from release to release, and weak so
 * that the plugin loads where they are not exported. */
extern void *slurm_hostlist_create(const char *) __attribute__((weak));
extern int slurm_hostlist_find(void *, const char *) __attribute__((weak));
extern void slurm_hostlist_destroy(void *) __attribute__((weak));

static long least(long a, long b) { return b > 0 && b < a ? b : a; }

long sk_variable(spank_t spank, const char *name) {
    char value[32];
    long long number = spank_getenv(spank, name, value, sizeof value) ? -1 : text_number(text_of(value));
    return number > 0 && number <= INT32_MAX ? (long)number : 0;
}

static int node_position(spank_t spank) {
    static char nodes[LONGEST_LIST];
    char node[256];
    if (!slurm_hostlist_create || !slurm_hostlist_find || !slurm_hostlist_destroy) return -1;
    if (spank_getenv(spank, "SLURM_JOB_NODELIST", nodes, sizeof nodes)) return -1;
    if (spank_getenv(spank, "SLURMD_NODENAME", node, sizeof node)) return -1;
    void *list = slurm_hostlist_create(nodes);
    if (!list) return -1;
    int position = slurm_hostlist_find(list, node);
    slurm_hostlist_destroy(list);
    return position;
}

long sk_job_cpus_here(spank_t spank) {
    static char counts[LONGEST_LIST];
    if (spank_getenv(spank, "SLURM_JOB_CPUS_PER_NODE", counts, sizeof counts)) return 0;
    long position = strchr(counts, ',') ? node_position(spank) : 0;
    for (text rest = text_of(counts); rest.start && position >= 0;) {
        long cpus = 0, nodes = 1;
        sscanf(text_take(&rest, ',').start, "%9ld(x%9ld)", &cpus, &nodes);
        if (position < nodes) return cpus;
        position -= nodes;
    }
    return 0;
}

static long threads_per_core(int cpu) {
    char path[96];
    buffer storage = {NULL, 0};
    long threads = 0;
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    for (text rest = text_trim_end(sk_read_file(path, &storage), '\n'); rest.start;) {
        text range = text_take(&rest, ',');
        long long first = text_number(text_take(&range, '-')), last = text_number(range);
        threads += last > first ? (long)(last - first + 1) : 1;
    }
    free(storage.bytes);
    return threads ? threads : 1;
}

static long task_share(spank_t spank, long held, int first_cpu) {
    uint32_t tasks = 0;
    if (spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks) || !tasks) return 0;
    long each = sk_variable(spank, "SLURM_CPUS_PER_TASK"), asked = (long)tasks * (each ? each : 1);
    long threads = sk_variable(spank, "SLURM_THREADS_PER_CORE");
    if (threads) {
        /* A step counts every thread of its cores, even those that --hint=nomultithread leaves out. */
        long usable = held * threads / threads_per_core(first_cpu);
        held = least(least(held, usable > asked ? usable : asked), sk_job_cpus_here(spank));
    } else if (EXACT_STEP_SHARES_CORES && held < sk_job_cpus_here(spank) && !sk_variable(spank, "SLURM_HET_SIZE") &&
               !sk_variable(spank, "SLURM_CPUS_PER_GPU")) {
        /* An --exact step reports whole cores, but other steps get the threads that it did not ask for. */
        held = least(held, asked);
    }
    return held < (long)tasks ? 1 : held / (long)tasks;
}

static long within_quota(long share) {
    static struct sk_limit quota;
    buffer storage = {NULL, 0};
    text membership = sk_read_file("/proc/self/cgroup", &storage);
    sk_cgroup_limits("", membership.start, membership.length, SK_QUOTA, SK_QUOTA, &quota);
    free(storage.bytes);
    return quota.value == 0 ? 1 : least(share, (long)quota.value);
}

long sk_share(spank_t spank, bool is_task) {
    long override = sk_variable(spank, "SLURMKIT_CPUS"), held = sk_variable(spank, "SLURM_CPUS_ON_NODE");
    if (override || !held) return override;

    static cpu_set_t mask[MOST_CPUS / CPU_SETSIZE];
    int allowed = sched_getaffinity(0, sizeof mask, mask) ? 0 : CPU_COUNT_S(sizeof mask, mask), first_cpu = 0;
    while (allowed && !CPU_ISSET_S(first_cpu, sizeof mask, mask)) first_cpu++;

    /* In a batch script SLURM_CPUS_ON_NODE repeats the first node's count, even if --batch chose another node. */
    long share = is_task ? task_share(spank, held, first_cpu) : sk_job_cpus_here(spank);
    if (!share && !is_task) share = held;
    return share ? within_quota(least(share, allowed)) : 0;
}
