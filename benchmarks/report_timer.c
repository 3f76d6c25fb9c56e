/* Built twice, to stand before and after slurmkit in plugstack.conf. It logs when the hooks of a batch job run. */
#include <slurm/spank.h>
#include <stdio.h>
#include <time.h>

SPANK_PLUGIN(NAME, 1)

static long long task_ended;

static long long microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

int slurm_spank_task_exit(spank_t spank, int count, char **arguments) {
    task_ended = microseconds();
    return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int count, char **arguments) {
    unsigned job = 0;
    long long step_ended = microseconds();
    if (!task_ended || spank_get_item(spank, S_JOB_ID, &job)) return ESPANK_SUCCESS;
    FILE *log = fopen("/tmp/hooks.log", "a");
    fprintf(log, "%u %s %lld %lld\n", job, plugin_name, task_ended, step_ended);
    return fclose(log);
}
