#define _GNU_SOURCE
#include "watcher.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "job_output.h"
#include "report.h"
#include "share.h"
#include "signal_lead.h"
#include "step_news.h"
#include "suggestion.h"

#define SAMPLE_MILLISECONDS 1000
#define LONGEST_WAIT_MILLISECONDS 1000 /* for the report, after which the job ends without it */
#define SUSPEND_GRACE_MILLISECONDS 2000 /* Slurm stops a job's clock this long before it stops the job */
#define STACK_BYTES (1 << 20)
#define HEADER_BYTES (1 << 16) /* of a script, in which to look for its directives */

static enum stage { OFF, CREATED, RUNNING, ENDED, REPORTED } stage;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
/* The hooks fill these in before they advance the stage. */
static batch_job job;
static meter used;
static long long began_milliseconds;
static char script_stat_path[32];
static int listener;
static uid_t owner;
/* Shared with the forked script until its exec, since Slurm gives these to that process alone. */
static struct { long long start, end, signal_seconds, restarts; } *schedule;

static long long now_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

static void advance(enum stage next) {
    pthread_mutex_lock(&lock);
    stage = next;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static bool reaches(enum stage wanted, long long within_milliseconds) {
    long long at = now_milliseconds() + within_milliseconds;
    struct timespec deadline = {at / 1000, at % 1000 * 1000000};
    pthread_mutex_lock(&lock);
    while (stage < wanted && !pthread_cond_timedwait(&changed, &lock, &deadline)) continue;
    bool has_reached = stage >= wanted;
    pthread_mutex_unlock(&lock);
    return has_reached;
}

static long long microseconds(struct timeval time) { return time.tv_sec * 1000000LL + time.tv_usec; }

static void write_report(const step_news *steps) {
    struct rusage script = {0};
    char report[LONGEST_REPORT];
    getrusage(RUSAGE_CHILDREN, &script);
    job.script_cpu_microseconds = microseconds(script.ru_utime) + microseconds(script.ru_stime);
    job.largest_process_bytes = script.ru_maxrss * 1024LL;
    if (steps->largest_process_bytes > job.largest_process_bytes)
        job.largest_process_bytes = steps->largest_process_bytes;
    job.had_failed_srun = steps->failed_sruns || listener < 0; /* which might have hidden one */
    job.had_memory_kill = sk_meter_saw_memory_kill(&used);
    output_sign sign = job.wait_status || job.had_failed_srun ? SHOWS_NOTHING : sk_output_sign();
    job.output_shows_crash = sign == SHOWS_CRASH;
    job.restarted |= sign == SHOWS_EARLIER_WORK;
    /* slurmstepd's stderr is the job's, which it opened as the user. If the disk is full, nobody can be told. */
    if (write(STDERR_FILENO, report, sk_format_report(&job, &used, report)) < 0) return;
}

/* How long the job has been suspended since the last call, as far as one look can tell. */
static long long newly_suspended_milliseconds(void) {
    static long long looked;
    static bool was_suspended;
    long long now = now_milliseconds(), since = looked ? now - looked : 0;
    bool is_suspended = sk_meter_is_suspended(&used, script_stat_path), is_new = !was_suspended;
    looked = now;
    was_suspended = is_suspended;
    return is_suspended ? since + is_new * SUSPEND_GRACE_MILLISECONDS : 0;
}

static long long own_cpu_microseconds(void) {
    struct rusage own = {0};
    getrusage(RUSAGE_SELF, &own);
    return microseconds(own.ru_utime) + microseconds(own.ru_stime);
}

/* With cgroup v2, slurmstepd is in the job's cgroup. Its sampling must not make an idle job look busy. */
static void leave_out_own_cpu_time(long long before) {
    long long own = own_cpu_microseconds() - before;
    if (used.cpu_microseconds == UNKNOWN) return;
    if (sk_meter_counts(&used, "", sk_read_file("/proc/self/cgroup", &used.storage)))
        used.cpu_microseconds = used.cpu_microseconds > own ? used.cpu_microseconds - own : 0;
}

static void *watch(void *nothing) {
    step_news steps = {0};
    while (!reaches(RUNNING, SAMPLE_MILLISECONDS)) continue;
    long long suspended = 0, own_cpu_before = own_cpu_microseconds();
    do {
        sk_meter_sample(&used, now_milliseconds());
        sk_news_collect(listener, owner, &steps);
        suspended += newly_suspended_milliseconds();
    } while (!reaches(ENDED, SAMPLE_MILLISECONDS));
    sk_meter_sample(&used, now_milliseconds());
    sk_news_collect(listener, owner, &steps);
    leave_out_own_cpu_time(own_cpu_before);
    job.elapsed_milliseconds -= suspended < job.elapsed_milliseconds ? suspended : job.elapsed_milliseconds;
    write_report(&steps);
    advance(REPORTED);
    return nothing;
}

void sk_watcher_create(uint32_t job_id, uid_t user) {
    pthread_condattr_t clock;
    pthread_attr_t options;
    pthread_t thread;
    sigset_t all, before;
    void *page = mmap(NULL, sizeof *schedule, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return;
    schedule = page;
    schedule->signal_seconds = UNKNOWN;
    listener = sk_news_listen(job_id);
    sk_output_prepare();
    owner = user;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &clock);
    pthread_attr_init(&options);
    pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&options, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&thread, &options, watch, NULL)) advance(CREATED);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&options);
}

static long long or_unknown(long long number) { return number > 0 ? number : UNKNOWN; }

static long long moment(spank_t spank, const char *name) {
    char value[16];
    return spank_getenv(spank, name, value, sizeof value) ? UNKNOWN : text_number(text_of(value));
}

/* This runs as the job's user, and reads slurmd's copy of the script, which that process is about to execute. */
static long long lead_in_script(spank_t spank) {
    static char header[HEADER_BYTES];
    int count = 0;
    char **words = NULL;
    if (spank_get_item(spank, S_JOB_ARGV, &count, &words) || count < 1 || !words || !words[0]) return UNKNOWN;
    int file = open(words[0], O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    if (file < 0) return UNKNOWN;
    ssize_t length = read(file, header, sizeof header);
    close(file);
    return length > 0 ? sk_lead_of_script((text){header, (size_t)length}) : UNKNOWN;
}

static long long signal_lead(spank_t spank) {
    char value[64];
    long long lead = lead_in_script(spank);
    if (spank_getenv(spank, "SBATCH_SIGNAL", value, sizeof value)) return lead;
    long long other = sk_lead_of_value(text_of(value));
    return other > lead ? other : lead;
}

/* Slurm sets the job's times from 23.02. */
void sk_watcher_note_script(spank_t spank) {
    if (!schedule) return;
    schedule->start = moment(spank, "SLURM_JOB_START_TIME");
    schedule->end = moment(spank, "SLURM_JOB_END_TIME");
    schedule->signal_seconds = signal_lead(spank);
    schedule->restarts = sk_variable(spank, "SLURM_RESTART_COUNT"); /* Slurm leaves S_SLURM_RESTART_COUNT at 0 */
    sk_output_hand_over();
}

static void note_times(void) {
    long long start = schedule->start, end = schedule->end;
    job.signal_seconds = schedule->signal_seconds;
    job.restarted = schedule->restarts > 0;
    job.limit_seconds = start > 0 ? or_unknown(end - start) : UNKNOWN;
    job.elapsed_milliseconds = now_milliseconds() - began_milliseconds;
    /* The limit counts from the job's start, which a prolog puts before the script's. */
    long long since_start = start > 0 ? 1000 * (time(NULL) - start) : 0;
    if (since_start > job.elapsed_milliseconds) job.elapsed_milliseconds = since_start;
}

static batch_job describe(spank_t spank) {
    uint32_t id = 0;
    uint64_t mib = 0;
    spank_get_item(spank, S_JOB_ID, &id);
    spank_get_item(spank, S_JOB_ALLOC_MEM, &mib);
    long cpus_per_task = sk_variable(spank, "SLURM_CPUS_PER_TASK");
    return (batch_job){
        .id = id,
        .nodes = or_unknown(sk_variable(spank, "SLURM_JOB_NUM_NODES")),
        .cpus = or_unknown(sk_job_cpus_here(spank)),
        .tasks = or_unknown(sk_variable(spank, "SLURM_TASKS_PER_NODE")),
        .cpus_per_task = cpus_per_task ? cpus_per_task : 1,
        .memory_bytes = mib && mib < UINT32_MAX ? (long long)mib * MIB : UNKNOWN,
        .memory_is_per_cpu = sk_variable(spank, "SLURM_MEM_PER_CPU") || sk_variable(spank, "SLURM_MEM_PER_GPU"),
        .mib_per_cpu = or_unknown(sk_variable(spank, "SLURM_MEM_PER_CPU")),
    };
}

/* The script is still held before its exec, so its cgroup is the one that Slurm chose. */
void sk_watcher_begin(spank_t spank) {
    pid_t pid = 0;
    char path[32];
    buffer storage = {NULL, 0};
    if (stage != CREATED || spank_get_item(spank, S_TASK_PID, &pid)) return;
    snprintf(path, sizeof path, "/proc/%d/cgroup", (int)pid);
    snprintf(script_stat_path, sizeof script_stat_path, "/proc/%d/stat", (int)pid);
    sk_meter_open(&used, "", sk_read_file(path, &storage));
    free(storage.bytes);
    job = describe(spank);
    began_milliseconds = now_milliseconds();
    advance(RUNNING);
}

void sk_watcher_end(spank_t spank) {
    if (stage != RUNNING) return;
    note_times();
    spank_get_item(spank, S_TASK_EXIT_STATUS, &job.wait_status);
    advance(ENDED);
    reaches(REPORTED, LONGEST_WAIT_MILLISECONDS);
}
