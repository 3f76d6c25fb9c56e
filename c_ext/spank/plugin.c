/* Tells each task its share of CPUs, in variables that unmodified programs read, and can end a batch job's output with
 * what the job used. It never fails a task.
 *
 * plugstack.conf:  optional slurmkit-spank.so [variables=A,B] [thread_variables=C,D] [min_python_cpu_count=N]
 *                                             [report=yes] [users=NAME:UID,...] [groups=NAME:GID,...]
 * slurmkit/site/plugin/build.py defines the macros that these files use and do not define. */
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#include "share.h"
#include "step_news.h"
#include "text.h"
#include "watcher.h"

SPANK_PLUGIN(slurmkit, 1)

/* `slurmkit spank check` looks for this in the file. */
const char slurmkit_stamp[] = SLURMKIT_STAMP;

#define SHARE "SLURMKIT_TASK_CPUS"
/* The variables that we set, and not the user: NAME if it was set to SHARE, and otherwise NAME=VALUE. */
#define MARKER "SLURMKIT_TASK_VARIABLES"
#define LONGEST_LIST 4096
#define LONGEST_NAME 128
#define FIRST_NAMED_STEP 0xfffffff0 /* batch, extern and interactive */
#define BATCH_STEP 0xfffffffb

static bool next_name(text *list, char name[LONGEST_NAME]) {
    while (list->start) {
        text item = text_take(list, ',');
        if (!item.length || item.length >= LONGEST_NAME) continue;
        memcpy(name, item.start, item.length);
        name[item.length] = '\0';
        return true;
    }
    return false;
}

static bool is_set(spank_t spank, const char *name) {
    char value[1];
    return spank_getenv(spank, name, value, sizeof value) != ESPANK_ENV_NOEXIST;
}

/* Some variables hold options, of which ours is the first. Returns how that one starts, or no text. */
static text count_option(const char *name) {
    for (text list = text_of(COUNT_OPTIONS); list.start;) {
        text option = text_take(&list, ',');
        if (text_lists(text_take(&option, '='), ',', name)) return option;
    }
    return (text){NULL, 0};
}

/* Takes our count out of a variable, and tells whether it was there. */
static bool take_back(spank_t spank, const char *name, long count) {
    char value[LONGEST_LIST / 2], padded[LONGEST_LIST], ours[LONGEST_NAME];
    text option = count_option(name);
    if (spank_getenv(spank, name, value, sizeof value)) return false;
    snprintf(padded, sizeof padded, " %s ", value);
    size_t length = snprintf(ours, sizeof ours, " %.*s%ld ", (int)option.length, option.start ? option.start : "", count);
    char *found = strstr(padded, ours);
    if (found && strlen(padded) == length) return !spank_unsetenv(spank, name);
    if (!found || !option.start) return false;
    memmove(found + 1, found + length, strlen(found + length) + 1);
    padded[strlen(padded) - 1] = '\0';
    return !spank_setenv(spank, name, padded + 1, 1);
}

/* Sets a count, unless the user has set one. */
static bool give(spank_t spank, const char *name, long count) {
    char users[LONGEST_LIST / 2] = " ", ours[LONGEST_NAME], value[LONGEST_LIST];
    text option = count_option(name);
    if (is_set(spank, name) && (!option.start || spank_getenv(spank, name, users + 1, sizeof users - 1))) return false;
    snprintf(ours, sizeof ours, " %.*s", (int)option.length, option.start ? option.start : "");
    if (users[1] && (users[1] != '-' || strstr(users, ours))) return false;
    snprintf(value, sizeof value, "%s%ld%s", ours + 1, count, users[1] ? users : "");
    return !spank_setenv(spank, name, value, 1);
}

static void note_variable(char list[LONGEST_LIST], const char *name, const char *note) {
    size_t used = strlen(list);
    snprintf(list + used, LONGEST_LIST - used, "%s%s%s", used ? "," : "", name, note);
}

/* A step inherits what was set for the batch script. A value that the user has changed since is theirs, and stays.
 * `requested` gets those that only `slurmkit exec` or `env` can have set. */
static void forget_inherited(spank_t spank, char requested[LONGEST_LIST]) {
    char names[LONGEST_LIST], name[LONGEST_NAME];
    long old = sk_variable(spank, SHARE);
    if (old && !spank_getenv(spank, MARKER, names, sizeof names))
        for (text list = text_of(names); next_name(&list, name);) {
            char *equals = strchr(name, '=');
            if (equals) *equals = '\0';
            bool was_ours = take_back(spank, name, equals ? (long)text_number(text_of(equals + 1)) : old);
            if (was_ours && text_lists(text_of(ON_REQUEST), ',', name)) note_variable(requested, name, "");
        }
    spank_unsetenv(spank, MARKER);
    spank_unsetenv(spank, SHARE);
}

static bool skipped(spank_t spank, const char *part) {
    char skip[LONGEST_LIST];
    if (spank_getenv(spank, "SLURMKIT_POLICY_SKIP", skip, sizeof skip)) return false;
    for (char *at = skip; (at = strchr(at, ' '));) *at = ',';
    return text_lists(text_of(skip), ',', part) || text_lists(text_of(skip), ',', "all");
}

/* mpirun's daemon is one task with the whole node, and its ranks inherit its variables. */
static bool launches_ranks(spank_t spank) {
    int count = 0;
    char **words = NULL;
    if (is_set(spank, "SLURM_EXTERNAL_LAUNCHER")) return true;
    if (spank_get_item(spank, S_JOB_ARGV, &count, &words) || count < 1 || !words[0]) return false;
    const char *slash = strrchr(words[0], '/');
    return text_lists(text_of(RANK_LAUNCHERS), ',', slash ? slash + 1 : words[0]);
}

/* Libraries fall back on OMP_NUM_THREADS, so setting only the others would undo half of the user's choice. */
static bool user_chose_threads(spank_t spank, const char *names) {
    char name[LONGEST_NAME];
    for (text list = text_of(names); next_name(&list, name);)
        if (is_set(spank, name)) return true;
    return is_set(spank, "OMP_NUM_THREADS");
}

static void offer(spank_t spank, const char *names, long number, long share, char ours[LONGEST_LIST]) {
    char name[LONGEST_NAME], note[32] = "";
    if (number != share) snprintf(note, sizeof note, "=%ld", number);
    for (text list = text_of(names); next_name(&list, name);)
        if (strlen(ours) + sizeof name + sizeof note < LONGEST_LIST && give(spank, name, number))
            note_variable(ours, name, note);
}

static const char *argument(int count, char **arguments, const char *prefix) {
    for (int i = 0; i < count; i++)
        if (!strncmp(arguments[i], prefix, strlen(prefix))) return arguments[i] + strlen(prefix);
    return "";
}

static bool lists_id(const char *people, long long id) {
    for (text list = text_of(people); list.start;) {
        text person = text_take(&list, ',');
        text_take(&person, ':');
        if (text_number(person) == id) return true;
    }
    return false;
}

static bool is_in_rollout(spank_t spank, const char *users, const char *groups) {
    uid_t uid;
    gid_t gid, *others = NULL;
    int count = 0;
    if (!*users && !*groups) return true;
    if (!spank_get_item(spank, S_JOB_UID, &uid) && lists_id(users, uid)) return true;
    if (!spank_get_item(spank, S_JOB_GID, &gid) && lists_id(groups, gid)) return true;
    if (spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &others, &count) || !others) return false;
    for (int i = 0; i < count; i++)
        if (lists_id(groups, others[i])) return true;
    return false;
}

static bool applies(spank_t spank, int count, char **arguments) {
    const char *users = argument(count, arguments, "users="), *groups = argument(count, arguments, "groups=");
    return is_in_rollout(spank, users, groups) && !skipped(spank, "spank");
}

/* Programs write Pool(os.cpu_count() - 1), which raises if the count is 1. */
static long python_cpu_count(long share, const char *setting) {
    long least = *setting ? (long)text_number(text_of(setting)) : MIN_PYTHON_CPU_COUNT;
    return share > least ? share : least;
}

/* This hook runs in the task once its cgroup, binding and variables are final. */
int slurm_spank_task_init(spank_t spank, int count, char **arguments) {
    uint32_t step = 0;
    if (spank_get_item(spank, S_JOB_STEPID, &step)) return ESPANK_SUCCESS;
    sk_watcher_note_script(spank);
    char requested[LONGEST_LIST] = "";
    forget_inherited(spank, requested);
    bool is_task = step < FIRST_NAMED_STEP;
    long share = applies(spank, count, arguments) ? sk_share(spank, is_task) : 0;
    if (!share) return ESPANK_SUCCESS;

    char value[32], ours[LONGEST_LIST] = "";
    const char *threads = argument(count, arguments, "thread_variables=");
    snprintf(value, sizeof value, "%ld", share);
    /* Not in a batch script: there, OMP_NUM_THREADS=N would make joblib give N threads to each of N workers. */
    if (is_task && !launches_ranks(spank) && !user_chose_threads(spank, threads))
        offer(spank, threads, share, share, ours);
    long for_python = python_cpu_count(share, argument(count, arguments, "min_python_cpu_count="));
    offer(spank, "PYTHON_CPU_COUNT", for_python, share, ours);
    offer(spank, "LOKY_MAX_CPU_COUNT", share, share, ours);
    /* Ranks that mpirun binds to a few of these CPUs would count those rightly by themselves. */
    bool has_ranks = sk_variable(spank, "SLURM_NTASKS") > 1 || sk_variable(spank, "SLURM_JOB_NUM_NODES") > 1;
    if (is_task ? !launches_ranks(spank) : !has_ranks) offer(spank, CPU_COUNTS, share, share, ours);
    offer(spank, requested, share, share, ours);
    offer(spank, argument(count, arguments, "variables="), share, share, ours);
    spank_setenv(spank, SHARE, value, 1);
    spank_setenv(spank, MARKER, ours, 1);
    return ESPANK_SUCCESS;
}

static bool reports(int count, char **arguments) { return !strcmp(argument(count, arguments, "report="), "yes"); }

int slurm_spank_init(spank_t spank, int count, char **arguments) {
    (void)spank;
    if (reports(count, arguments) && spank_context() == S_CTX_LOCAL) sk_news_report_failure_at_exit();
    return ESPANK_SUCCESS;
}

int slurm_spank_init_post_opt(spank_t spank, int count, char **arguments) {
    uint32_t job = 0, step = 0;
    uid_t user = 0;
    if (!reports(count, arguments) || spank_context() != S_CTX_REMOTE) return ESPANK_SUCCESS;
    if (spank_get_item(spank, S_JOB_STEPID, &step) || step != BATCH_STEP) return ESPANK_SUCCESS;
    if (spank_get_item(spank, S_JOB_ID, &job) || spank_get_item(spank, S_JOB_UID, &user)) return ESPANK_SUCCESS;
    if (applies(spank, count, arguments) && !skipped(spank, "report")) sk_watcher_create(job, user);
    return ESPANK_SUCCESS;
}

int slurm_spank_task_post_fork(spank_t spank, int count, char **arguments) {
    (void)count, (void)arguments;
    sk_watcher_begin(spank);
    return ESPANK_SUCCESS;
}

/* The last hook in which the job's cgroup is whole. */
int slurm_spank_task_exit(spank_t spank, int count, char **arguments) {
    uint32_t job = 0, step = 0;
    bool is_named = spank_get_item(spank, S_JOB_STEPID, &step) || step >= FIRST_NAMED_STEP;
    if (reports(count, arguments) && !is_named && !spank_get_item(spank, S_JOB_ID, &job))
        sk_news_report_largest_process(job);
    sk_watcher_end(spank);
    return ESPANK_SUCCESS;
}
