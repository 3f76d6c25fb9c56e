/* A thread in the batch step's slurmstepd. It samples the job each second, and writes the report at its end.
 *
 * The hooks only hand it facts. So a cgroup file or an output file that hangs cannot hold them up, and a signal that
 * a write raises, such as SIGXFSZ, stays blocked in this thread. */
#pragma once
#include <slurm/spank.h>
#include <stdint.h>
#include <sys/types.h>

/* Not from a task's hook, which under SlurmdParameters=contain_spank runs in a clone that soon exits. */
void sk_watcher_create(uint32_t job_id, uid_t user);

/* These do nothing unless the thread was created. The first runs in the script's process, before its exec. */
void sk_watcher_note_script(spank_t spank);
void sk_watcher_begin(spank_t spank);
void sk_watcher_end(spank_t spank);
