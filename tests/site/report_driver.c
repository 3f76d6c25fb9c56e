/* The plugin's meter, rule and report without Slurm. It answers each line of input, and ends each answer with a NUL.
 *
 *   o ROOT          opens the meter on ROOT/proc/self/cgroup
 *   m MILLISECONDS  takes a sample, and prints the meter
 *   s NUMBERS       prints the suggestion for a job_run
 *   l SCRIPT        prints the lead of its --signal; | stands for the end of a line
 *   c PATH          prints the output_sign of what is copied from PATH.new to the end of PATH, a job's stdout
 *   r NUMBERS       prints the report for a batch_job */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "job_output.h"
#include "report.h"
#include "signal_lead.h"
#include "suggestion.h"

static meter used;

static void open_meter(const char *root) {
    char path[8192];
    buffer storage = {NULL, 0};
    snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
    free(used.storage.bytes);
    sk_meter_open(&used, root, sk_read_file(path, &storage));
    free(storage.bytes);
}

static void sample(long long now) {
    sk_meter_sample(&used, now);
    printf("%lld %lld %lld %lld %d", used.cpu_microseconds, used.busiest_millicpus, used.need_bytes, used.cache_bytes,
           sk_meter_saw_memory_kill(&used));
}

static void suggest(const long long *n) {
    job_run run = {n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10], n[11], n[12], n[13],
                   n[14], n[15], n[16], n[17], n[18], n[19]};
    suggestion next = sk_suggest(&run);
    printf("%lld %lld %lld %lld", next.cpus_per_task, next.mib, next.minutes, next.mib_per_cpu);
    for (size_t i = 0; i < next.remark_count; i++) printf("\n%s", next.remarks[i]);
}

static void report(const long long *n) {
    char lines[LONGEST_REPORT];
    batch_job job = {n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], (int)n[10], n[11], n[12], n[13],
                     n[14], n[15], n[16], n[17]};
    fwrite(lines, 1, sk_format_report(&job, &used, lines), stdout);
}

static void lead(char *script) {
    for (char *at = script; (at = strchr(at, '|'));) *at = '\n';
    printf("%lld", sk_lead_of_script(text_of(script)));
}

static void crash(const char *path) {
    char new_path[8192];
    buffer storage = {NULL, 0};
    int answers = dup(STDOUT_FILENO), output = open(path, O_WRONLY | O_APPEND);
    dup2(output, STDOUT_FILENO);
    sk_output_hand_over();
    dup2(answers, STDOUT_FILENO);
    snprintf(new_path, sizeof new_path, "%s.new", path);
    text printed = sk_read_file(new_path, &storage);
    if (write(output, printed.start, printed.length) >= 0) printf("%d", (int)sk_output_sign());
    free(storage.bytes);
    close(output);
    close(answers);
}

int main(void) {
    char line[4096];
    sk_output_prepare();
    while (fgets(line, sizeof line, stdin)) {
        long long numbers[20];
        char *rest = line + 2;
        line[strcspn(line, "\n")] = '\0';
        if (line[0] == 'o') open_meter(rest);
        if (line[0] == 'c') crash(rest);
        if (line[0] == 'l') lead(rest);
        for (int i = 0; i < 20; i++) numbers[i] = strtoll(rest, &rest, 10);
        if (line[0] == 'm') sample(numbers[0]);
        if (line[0] == 's') suggest(numbers);
        if (line[0] == 'r') report(numbers);
        putchar('\0');
        fflush(stdout);
    }
}
