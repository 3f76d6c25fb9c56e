/* What a job's sruns and steps tell the report, which cannot see them from the batch step.
 *
 * It travels as datagrams, on an abstract Unix socket that is named for the job and ends with its batch step. */
#pragma once
#include <stdint.h>
#include <sys/types.h>

typedef struct {
    long long failed_sruns, largest_process_bytes;
} step_news;

/* In the batch step. `listen` returns -1 if it cannot. `collect` believes only root and the job's user. */
int sk_news_listen(uint32_t job_id);
void sk_news_collect(int listener, uid_t user, step_news *so_far);

/* In srun, which knows how its tasks ended on every node. */
void sk_news_report_failure_at_exit(void);

/* In a step's slurmstepd, when a task has ended. */
void sk_news_report_largest_process(uint32_t job_id);
