#define _GNU_SOURCE
#include "job_output.h"

#include <fcntl.h>
#include <regex.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "text.h"

#define HEAD_BYTES (32 << 10) /* a script that sets itself up wrongly says so at the start */
#define MOST_BYTES (128 << 10)

static int channel[2] = {-1, -1};

/* slurmkit/site/plugin/crashes.py renders these from the table of `why`. Needles have line ends between them. */
static const struct {
    const char *needles, *pattern;
} crashes[] = {CRASHES};

/* Compiling takes longer than all the rest, so it waits for the first line that needs it. */
typedef struct {
    const char *source;
    int flags;
    bool is_compiled;
    regex_t compiled;
} pattern;

/* Returns 0 for a match, REG_NOMATCH, or an error. */
static int match(pattern *wanted, const char *line) {
    if (!wanted->is_compiled) {
        int error = regcomp(&wanted->compiled, wanted->source, REG_EXTENDED | REG_NOSUB | wanted->flags);
        if (error) return error;
        wanted->is_compiled = true;
    }
    return regexec(&wanted->compiled, line, 0, NULL, 0);
}

static void forget(pattern *wanted) {
    if (wanted->is_compiled) regfree(&wanted->compiled);
}

static bool ends_line(char byte) { return byte == '\n' || byte == '\r'; }

static bool has_line(text output, text needle, pattern *wanted, pattern *unless) {
    const char *at = output.start, *end = output.start + output.length;
    while ((at = memmem(at, (size_t)(end - at), needle.start, needle.length))) {
        char line[LONGEST_MESSAGE + 1];
        const char *start = at;
        while (start > output.start && !ends_line(start[-1])) start--;
        if (at - start >= LONGEST_MESSAGE - (ptrdiff_t)needle.length) start = at - LONGEST_MESSAGE / 2;
        while (at < end && !ends_line(*at)) at++;
        size_t length = at - start < LONGEST_MESSAGE ? (size_t)(at - start) : LONGEST_MESSAGE;
        while (length && start[length - 1] == ' ') length--;
        memcpy(line, start, length);
        line[length] = '\0';
        if (match(wanted, line) != REG_NOMATCH && match(unless, line)) return true;
    }
    return false;
}

static bool has_any_line(text output, const char *all_needles, pattern wanted, pattern *unless) {
    bool is_found = false;
    for (text needles = text_of(all_needles); needles.start && !is_found;)
        is_found = has_line(output, text_take(&needles, '\n'), &wanted, unless);
    forget(&wanted);
    return is_found;
}

/* It lowers the case of the output, as slurmkit/model/resumption.py does. */
static bool has_resumed(char *output, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (output[i] >= 'A' && output[i] <= 'Z') output[i] += 'a' - 'A';
    pattern fresh = {.source = NOT_RESUMED};
    bool is_found = has_any_line((text){output, length}, RESUMED_NEEDLES, (pattern){.source = RESUMED}, &fresh);
    forget(&fresh);
    return is_found;
}

static bool has_crash(text output) {
    pattern survived = {.source = SURVIVED};
    bool is_found = false;
    for (size_t row = 0; row < sizeof crashes / sizeof *crashes && !is_found; row++) {
        pattern fatal = {.source = crashes[row].pattern, .flags = REG_ICASE};
        is_found = has_any_line(output, crashes[row].needles, fatal, &survived);
    }
    forget(&survived);
    return is_found;
}

static size_t read_part(int file, char *into, size_t most, off_t from) {
    ssize_t length = pread(file, into, most, from);
    return length > 0 ? (size_t)length : 0;
}

static output_sign sign_in_file(int file, off_t start) {
    static char bytes[MOST_BYTES];
    struct stat status;
    if (fstat(file, &status)) return SHOWS_NOTHING;
    if (status.st_size < start) start = 0;
    bool is_long = status.st_size - start > MOST_BYTES;
    size_t length = read_part(file, bytes, is_long ? HEAD_BYTES : MOST_BYTES, start);
    if (is_long) {
        bytes[length++] = '\n';
        length += read_part(file, bytes + length, MOST_BYTES - length, status.st_size - (off_t)(MOST_BYTES - length));
    }
    if (has_crash((text){bytes, length})) return SHOWS_CRASH;
    return has_resumed(bytes, length) ? SHOWS_EARLIER_WORK : SHOWS_NOTHING;
}

/* A message has one file, and its size as the script started: under --open-mode=append, the rest is another job's. */
typedef struct {
    off_t start;
    struct iovec data;
    struct msghdr message;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} envelope;

static struct msghdr *message_in(envelope *empty) {
    empty->data = (struct iovec){&empty->start, sizeof empty->start};
    empty->message = (struct msghdr){.msg_iov = &empty->data, .msg_iovlen = 1, .msg_control = empty->control};
    empty->message.msg_controllen = sizeof empty->control;
    return &empty->message;
}

void sk_output_prepare(void) {
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, channel)) channel[0] = channel[1] = -1;
}

/* Slurm opened the file only for writing. */
static void hand_over(const char *path, const struct stat *status) {
    int file = S_ISREG(status->st_mode) ? open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (file < 0) return;
    envelope letter = {.start = status->st_size};
    struct msghdr *message = message_in(&letter);
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof file);
    memcpy(CMSG_DATA(header), &file, sizeof file);
    sendmsg(channel[1], message, MSG_NOSIGNAL);
    close(file);
}

void sk_output_hand_over(void) {
    struct stat out, err;
    if (channel[1] < 0 || fstat(STDOUT_FILENO, &out) || fstat(STDERR_FILENO, &err)) return;
    hand_over("/proc/self/fd/2", &err);
    if (out.st_dev != err.st_dev || out.st_ino != err.st_ino) hand_over("/proc/self/fd/1", &out);
}

output_sign sk_output_sign(void) {
    output_sign worst = SHOWS_NOTHING;
    for (envelope letter; worst != SHOWS_CRASH && recvmsg(channel[0], message_in(&letter), MSG_CMSG_CLOEXEC) > 0;) {
        int file;
        struct cmsghdr *header = CMSG_FIRSTHDR(&letter.message);
        if (!header) continue;
        memcpy(&file, CMSG_DATA(header), sizeof file);
        output_sign sign = sign_in_file(file, letter.start);
        if (sign > worst) worst = sign;
        close(file);
    }
    return worst;
}
