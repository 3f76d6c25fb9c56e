/* slurmkit/site/plugin/build.py defines the percentages and the remarks. */
#include "suggestion.h"

static long long greater(long long a, long long b) { return a > b ? a : b; }
static long long lesser(long long a, long long b) { return a < b ? a : b; }
static long long divide_up(long long number, long long divisor) { return (number + divisor - 1) / divisor; }
static long long round_up(long long number, long long step) { return greater(divide_up(number, step), 1) * step; }
static void remark(suggestion *next, const char *sentence) { next->remarks[next->remark_count++] = sentence; }

static long long mib_for(long long peak_bytes) {
    long long mib = divide_up(peak_bytes, MIB) * MEMORY_PERCENT / 100 + SPARE_MIB;
    return round_up(mib, mib <= 2000 ? 100 : 1024);
}

static long long mib_after_kill(long long limit_bytes, long long peak_bytes) {
    long long mib = 2 * divide_up(limit_bytes, MIB);
    return greater(mib <= 2048 ? mib : round_up(mib, 1024), peak_bytes > limit_bytes ? mib_for(peak_bytes) : 0);
}

static long long round_minutes(long long seconds) {
    long long minutes = divide_up(seconds, 60);
    return round_up(minutes, minutes <= 120 ? 5 : 60);
}

static long long warning_seconds(const job_run *run) {
    return run->signal_seconds > 0 ? run->signal_seconds + EARLY_SIGNAL_SECONDS : 0;
}

static bool was_warned(const job_run *run) {
    if (run->signal_seconds <= 0 || run->limit_seconds <= 0) return false;
    return run->elapsed_seconds + warning_seconds(run) >= run->limit_seconds;
}

static long long minutes_for(const job_run *run, long long cpus_per_task) {
    long long seconds = run->elapsed_seconds * TIME_PERCENT / 100;
    if (cpus_per_task && run->cpu_milliseconds > 0) {
        long long at_full_speed = divide_up(run->cpu_milliseconds, 1000 * run->cpus_per_task);
        at_full_speed = lesser(at_full_speed, run->elapsed_seconds);
        long long delay = divide_up(at_full_speed * (run->cpus_per_task - cpus_per_task), cpus_per_task);
        seconds = greater(seconds, (run->elapsed_seconds + delay) * WORST_TIME_PERCENT / 100);
    }
    return round_minutes(seconds + warning_seconds(run));
}

static long long cpus_for(long long millicpus, long long tasks) {
    return greater((millicpus * CPU_PERCENT / 100 / tasks + 500) / 1000, 1);
}

static bool is_idle(const job_run *run) {
    if (run->cpu_milliseconds == UNKNOWN || run->used_gpus || run->elapsed_seconds < SHORTEST_RUN_SECONDS) return false;
    return run->cpu_milliseconds < IDLE_MILLICPUS * run->elapsed_seconds;
}

static bool has_used(long long used, long double granted, int percent) {
    return used != UNKNOWN && granted >= 0 && 100.0L * used >= percent * granted;
}

static bool is_impossible(const job_run *run) {
    long double granted = 1000.0L * run->cpus * greater(run->elapsed_seconds, SHORTEST_RUN_SECONDS);
    if (!run->out_of_memory && has_used(run->peak_bytes, run->memory_bytes, POSSIBLE_PERCENT)) return true;
    return has_used(run->cpu_milliseconds, granted, POSSIBLE_PERCENT);
}

static bool is_past_limit(const job_run *run) {
    return !run->out_of_time && run->limit_seconds != UNKNOWN && run->elapsed_seconds > run->limit_seconds;
}

static void lower_cpus(const job_run *run, suggestion *next) {
    if (run->tasks <= 0 || run->cpus_per_task <= 0 || run->cpu_milliseconds == UNKNOWN) return;
    if (run->memory_is_divided && run->memory_is_per_cpu && run->mib_per_cpu <= 0) return;
    if (run->memory_is_per_cpu && run->memory_bytes > 0 && run->peak_bytes > run->memory_bytes) return;
    long long average = run->cpu_milliseconds / run->elapsed_seconds;
    if (2 * cpus_for(average, run->tasks) > run->cpus_per_task) return;
    long long cpus = cpus_for(greater(average, run->busiest_millicpus), run->tasks);
    if (2 * cpus > run->cpus_per_task) {
        remark(next, REMARK_BURSTY);
        return;
    }
    if (run->limit_seconds > 0 && 60 * minutes_for(run, cpus) > run->limit_seconds) return;
    next->cpus_per_task = cpus;
    if (run->busiest_millicpus == UNKNOWN) remark(next, REMARK_MAY_BE_BURSTY);
}

static void lower_memory(const job_run *run, suggestion *next) {
    long long enough = mib_for(greater(run->most_bytes, run->peak_bytes));
    bool has_spare = run->most_bytes != UNKNOWN && enough * MIB < run->memory_bytes;
    if (run->memory_is_divided) {
        if (next->cpus_per_task && run->mib_per_cpu > 0)
            next->mib_per_cpu = divide_up(run->mib_per_cpu * run->cpus_per_task, next->cpus_per_task);
        if (has_spare) remark(next, REMARK_DIVIDED_MEMORY);
    } else if (has_spare) {
        next->mib = enough;
    } else if (next->cpus_per_task && run->memory_is_per_cpu && run->memory_bytes > 0) {
        next->mib = divide_up(run->memory_bytes, MIB);
    }
}

static void after_success(const job_run *run, suggestion *next) {
    if (!run->peak_has_cache && has_used(run->peak_bytes, run->memory_bytes, TIGHT_PERCENT))
        remark(next, REMARK_TIGHT_MEMORY);
    if (has_used(run->elapsed_seconds, run->limit_seconds, TIGHT_PERCENT)) remark(next, REMARK_TIGHT_TIME);
    lower_cpus(run, next);
    lower_memory(run, next);
    long long minutes = minutes_for(run, next->cpus_per_task);
    if (run->limit_seconds <= 0 || 60 * minutes < run->limit_seconds) next->minutes = minutes;
    if (next->cpus_per_task || next->mib || next->minutes) remark(next, REMARK_UNSEEN_CRASH);
}

static void raise_memory(const job_run *run, suggestion *next) {
    bool is_full = !run->peak_has_cache && has_used(run->peak_bytes, run->memory_bytes, FULL_PERCENT);
    if (!run->out_of_memory && !(run->cut_short && is_full && !is_impossible(run))) return;
    remark(next, REMARK_OUT_OF_MEMORY);
    if (run->memory_is_divided && run->mib_per_cpu > 0) {
        long long share = greater(run->peak_bytes, 0) / MIB * run->mib_per_cpu / greater(run->memory_bytes / MIB, 1);
        next->mib_per_cpu = mib_after_kill(run->mib_per_cpu * MIB, run->memory_bytes > 0 ? share * MIB : 0);
    } else if (run->memory_bytes > 0) {
        next->mib = mib_after_kill(run->memory_bytes, run->peak_bytes);
    }
}

static void raise_time(const job_run *run, suggestion *next) {
    if (run->out_of_time && is_idle(run)) {
        remark(next, REMARK_IDLE);
    } else if (run->out_of_time) {
        remark(next, REMARK_OUT_OF_TIME);
        next->minutes = round_minutes(2 * greater(run->limit_seconds, run->elapsed_seconds / 60 * 60));
    } else if (is_past_limit(run) && !(run->cut_short && is_idle(run))) {
        remark(next, REMARK_PAST_LIMIT);
        next->minutes = minutes_for(run, 0);
    }
}

static suggestion by_ending(const job_run *run) {
    suggestion next = {0};
    raise_memory(run, &next);
    raise_time(run, &next);
    if (is_impossible(run)) remark(&next, REMARK_IMPOSSIBLE);
    if (next.remark_count) return next;

    if (run->cut_short) remark(&next, REMARK_CUT_SHORT);
    else if (run->restarted) remark(&next, REMARK_RESTARTED);
    else if (was_warned(run)) remark(&next, REMARK_WARNED);
    else if (run->elapsed_seconds < SHORTEST_RUN_SECONDS) remark(&next, REMARK_TOO_SHORT);
    else after_success(run, &next);
    return next;
}

suggestion sk_suggest(const job_run *run) {
    suggestion next = by_ending(run);
    if (next.mib && run->memory_is_per_cpu) remark(&next, REMARK_REPLACES_MEM_PER_CPU);
    if (next.cpus_per_task || (next.mib && next.mib * MIB < run->memory_bytes)) remark(&next, REMARK_COUNTS_IN_SCRIPT);
    if (next.minutes && !run->out_of_time && run->signal_seconds == UNKNOWN) remark(&next, REMARK_UNKNOWN_SIGNAL);
    if (!next.cpus_per_task && !next.mib && !next.minutes && !next.remark_count) remark(&next, REMARK_NO_CHANGE);
    return next;
}
