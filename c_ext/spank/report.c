#include "report.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "suggestion.h"

#define CLOCK_SLACK_SECONDS 5 /* this node's clock may be behind the controller's */
#define LATEST_KILL_SECONDS 70 /* after the limit: the controller looks every 30 s, and KillWait is 30 s by default */

typedef struct {
    char *bytes;
    size_t length;
} page;

typedef struct {
    char letters[48];
} word;

__attribute__((format(printf, 2, 3))) static void say(page *out, const char *format, ...) {
    size_t room = LONGEST_REPORT - out->length;
    va_list values;
    va_start(values, format);
    int length = vsnprintf(out->bytes + out->length, room, format, values);
    va_end(values);
    if (length > 0 && (size_t)length < room) out->length += (size_t)length;
}

static word size_of(long long bytes) {
    word size;
    if (bytes < 1024 * MIB) snprintf(size.letters, sizeof size.letters, "%lld MiB", (bytes + MIB / 2) / MIB);
    else snprintf(size.letters, sizeof size.letters, "%.4g GiB", (double)bytes / (1024 * MIB));
    return size;
}

static word duration_of(long long seconds) {
    word time;
    long long days = seconds / 86400;
    int hours = (int)(seconds / 3600 % 24), minutes = (int)(seconds / 60 % 60), rest = (int)(seconds % 60);
    if (days) snprintf(time.letters, sizeof time.letters, "%lld-%02d:%02d:%02d", days, hours, minutes, rest);
    else snprintf(time.letters, sizeof time.letters, "%d:%02d:%02d", hours, minutes, rest);
    return time;
}

static bool has_limit(const batch_job *job) { return job->limit_seconds > 0 && job->limit_seconds < NO_LIMIT_SECONDS; }

static void say_cpus(page *out, const batch_job *job, const meter *used) {
    bool is_whole = used->cpu_microseconds != UNKNOWN;
    double seconds = (double)(is_whole ? used->cpu_microseconds : job->script_cpu_microseconds) / 1e6;
    double average = seconds * 1000 / (double)(job->elapsed_milliseconds > 0 ? job->elapsed_milliseconds : 1);
    say(out, "slurmkit:   CPUs    %.2f", average);
    if (job->cpus > 0) say(out, " of %lld (%.0f%%)", job->cpus, 100 * average / (double)job->cpus);
    say(out, " on average, %.1f CPU seconds", seconds);
    if (used->busiest_millicpus != UNKNOWN)
        say(out, ", %.1f in its busiest second", (double)used->busiest_millicpus / 1000);
    say(out, "%s\n", is_whole ? "" : ", without its srun steps (no cgroup counts them)");
}

static void say_memory(page *out, const batch_job *job, const meter *used) {
    bool is_known = used->need_bytes != UNKNOWN;
    say(out, "slurmkit:   memory  %s", is_known ? size_of(used->need_bytes).letters : "unknown");
    if (job->memory_bytes > 0) say(out, " of %s", size_of(job->memory_bytes).letters);
    if (!is_known) {
        word largest = size_of(job->largest_process_bytes);
        say(out, " (no cgroup counts it); its largest process had %s\n", largest.letters);
        return;
    }
    if (job->memory_bytes > 0) say(out, " (%.0f%%)", 100 * (double)used->need_bytes / (double)job->memory_bytes);
    say(out, used->has_kernels_peak ? " at its peak" : " in samples (with no peak from this kernel, --mem stays)");
    if (used->cache_bytes > used->need_bytes / 10)
        say(out, ", not counting %s of page cache", size_of(used->cache_bytes).letters);
    say(out, "\n");
}

static long long elapsed_seconds(const batch_job *job) { return (job->elapsed_milliseconds + 500) / 1000; }

/* Slurm does not tell the plugin when a limit is raised. So only a kill just after the first limit is a timeout. */
static bool ran_out_of_time(const batch_job *job) {
    int status = job->wait_status, signal = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;
    long long late = elapsed_seconds(job) - job->limit_seconds;
    bool was_killed = signal == SIGTERM || (signal == SIGKILL && !job->had_memory_kill);
    return has_limit(job) && was_killed && late >= -CLOCK_SLACK_SECONDS && late <= LATEST_KILL_SECONDS;
}

static void say_time(page *out, const batch_job *job) {
    long long seconds = elapsed_seconds(job);
    say(out, "slurmkit:   time    %s", duration_of(seconds).letters);
    if (has_limit(job) && seconds > job->limit_seconds && !ran_out_of_time(job)) {
        say(out, ", past the limit of %s that it started with", duration_of(job->limit_seconds).letters);
    } else if (has_limit(job)) {
        double percent = 100 * (double)seconds / (double)job->limit_seconds;
        say(out, " of %s (%.0f%%)", duration_of(job->limit_seconds).letters, percent);
    } else {
        say(out, job->limit_seconds > 0 ? ", with no limit" : " (this Slurm does not tell the plugin the limit)");
    }
    say(out, "\n");
}

/* The cgroup misses a short peak behind the page cache, and a mapped file that another job had brought into memory.
 * The kernel's record of the largest process has both. */
static long long most_bytes(const batch_job *job, const meter *used) {
    if (!used->has_kernels_peak) return UNKNOWN;
    return used->need_bytes > job->largest_process_bytes ? used->need_bytes : job->largest_process_bytes;
}

static job_run run_of(const batch_job *job, const meter *used) {
    bool out_of_time = ran_out_of_time(job);
    job_run run = {
        .elapsed_seconds = elapsed_seconds(job),
        .limit_seconds = has_limit(job) ? job->limit_seconds : UNKNOWN,
        .memory_bytes = UNKNOWN, .peak_bytes = UNKNOWN, .most_bytes = UNKNOWN,
        .tasks = UNKNOWN, .cpus_per_task = UNKNOWN, .cpu_milliseconds = UNKNOWN, .busiest_millicpus = UNKNOWN,
        .cpus = job->cpus,
        .out_of_memory = job->had_memory_kill,
        .out_of_time = out_of_time,
        .cut_short = (job->wait_status || job->had_failed_srun || job->output_shows_crash) && !out_of_time,
        .restarted = job->restarted,
        .signal_seconds = job->signal_seconds,
        .memory_is_per_cpu = job->memory_is_per_cpu,
        .memory_is_divided = job->memory_is_per_cpu && (job->tasks != 1 || job->nodes != 1),
        /* If it does not add up to the grant, it was inherited from the job that submitted this one. */
        .mib_per_cpu = job->mib_per_cpu * job->cpus == job->memory_bytes / MIB ? job->mib_per_cpu : UNKNOWN,
    };
    if (job->nodes != 1) return run;
    run.memory_bytes = job->memory_bytes;
    run.peak_bytes = used->need_bytes;
    /* A large mapped file fills any grant, as the cache does, and the job is not killed for that. */
    run.peak_has_cache = used->mapped_bytes > used->need_bytes / 2;
    run.most_bytes = most_bytes(job, used);
    if (used->cpu_microseconds == UNKNOWN) return run;
    run.cpu_milliseconds = used->cpu_microseconds / 1000;
    run.busiest_millicpus = used->busiest_millicpus;
    /* If they do not fit its CPUs, the counts were inherited from the job that submitted it. */
    if (job->tasks * job->cpus_per_task <= job->cpus) {
        run.tasks = job->tasks;
        run.cpus_per_task = job->cpus_per_task;
    }
    return run;
}

static void ask_for_memory(page *out, const char *option, long long mib) {
    bool is_gib = mib % 1024 == 0;
    if (mib) say(out, "slurmkit:   #SBATCH --%s=%lld%c\n", option, is_gib ? mib / 1024 : mib, is_gib ? 'G' : 'M');
}

static bool is_condition(const char *remark) {
    return !strcmp(remark, REMARK_REPLACES_MEM_PER_CPU) || !strcmp(remark, REMARK_UNKNOWN_SIGNAL) ||
           !strcmp(remark, REMARK_UNSEEN_CRASH);
}

static void say_suggestion(page *out, const batch_job *job, const meter *used) {
    job_run run = run_of(job, used);
    suggestion next = sk_suggest(&run);
    if (next.cpus_per_task || next.mib || next.mib_per_cpu || next.minutes) say(out, "slurmkit: Next time, ask for:\n");
    if (next.cpus_per_task) say(out, "slurmkit:   #SBATCH --cpus-per-task=%lld\n", next.cpus_per_task);
    ask_for_memory(out, "mem", next.mib);
    ask_for_memory(out, "mem-per-cpu", next.mib_per_cpu);
    if (next.minutes) say(out, "slurmkit:   #SBATCH --time=%s\n", duration_of(60 * next.minutes).letters);
    for (size_t i = 0; i < next.remark_count; i++)
        if (is_condition(next.remarks[i])) say(out, "slurmkit:   # %s\n", next.remarks[i]);
    size_t room = MOST_REMARKS;
    if (job->output_shows_crash) {
        say(out, "slurmkit: Its output seems to show a failure. `slurmkit why %lld` says more.\n", job->id);
        room--;
    }
    if (next.minutes && job->limit_seconds == UNKNOWN) {
        say(out, "slurmkit: If its --time is lower than that already, keep it.\n");
        room--;
    }
    if (job->nodes > 1 && !job->output_shows_crash) {
        say(out, "slurmkit: The other nodes are not seen from here, so CPUs and memory get no advice. ");
        say(out, "With accounting, `slurmkit usage %lld` has them all.\n", job->id);
        room--;
    }
    for (size_t i = 0; i < next.remark_count && room; i++) {
        if (is_condition(next.remarks[i])) continue;
        say(out, "slurmkit: %s\n", next.remarks[i]);
        room--;
    }
}

size_t sk_format_report(const batch_job *job, const meter *used, char into[LONGEST_REPORT]) {
    page out = {into, 0};
    /* The job's own last line may have no end. */
    say(&out, "\nslurmkit: Job %lld used ", job->id);
    if (job->nodes > 1) say(&out, "%lld nodes", job->nodes);
    else say(&out, "1 node");
    say(&out, " for %s.\n", duration_of(elapsed_seconds(job)).letters);
    say_suggestion(&out, job, used);
    if (job->nodes > 1) say(&out, "slurmkit: It used this on the first of its %lld nodes:\n", job->nodes);
    else say(&out, "slurmkit: It used:\n");
    say_cpus(&out, job, used);
    say_memory(&out, job, used);
    say_time(&out, job);
    return out.length;
}
