#define _GNU_SOURCE
#include "step_news.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "text.h"

#define LONGEST_SEND_SECONDS 2 /* a full queue is emptied within one */
#define MOST_AT_ONCE 1000
#define SMALL_BYTES (32LL << 20) /* any advice has room for such a process */

static socklen_t address_of(uint32_t job_id, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "slurmkit-report-%u", job_id);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

int sk_news_listen(uint32_t job_id) {
    struct sockaddr_un address;
    socklen_t length = address_of(job_id, &address);
    int on = 1, listener = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0) return -1;
    if (!setsockopt(listener, SOL_SOCKET, SO_PASSCRED, &on, sizeof on) && !bind(listener, (void *)&address, length))
        return listener;
    close(listener);
    return -1;
}

void sk_news_collect(int listener, uid_t user, step_news *so_far) {
    for (int i = 0; i < MOST_AT_ONCE; i++) {
        step_news news;
        struct ucred sender;
        /* With room only for the credentials, the kernel closes any descriptor that was sent along. */
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof sender)];
        struct iovec into = {&news, sizeof news};
        struct msghdr message = {.msg_iov = &into, .msg_iovlen = 1, .msg_control = control};
        message.msg_controllen = sizeof control;
        ssize_t length = recvmsg(listener, &message, 0);
        if (length < 0) return;
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        if (length != sizeof news || !header || header->cmsg_type != SCM_CREDENTIALS) continue;
        memcpy(&sender, CMSG_DATA(header), sizeof sender);
        if (sender.uid && sender.uid != user) continue;
        so_far->failed_sruns += news.failed_sruns != 0;
        if (news.largest_process_bytes > so_far->largest_process_bytes && news.largest_process_bytes < 1LL << 50)
            so_far->largest_process_bytes = news.largest_process_bytes;
    }
}

static void tell(uint32_t job_id, step_news news, int flags) {
    struct sockaddr_un address;
    socklen_t length = address_of(job_id, &address);
    struct timeval longest = {LONGEST_SEND_SECONDS, 0};
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0) return;
    setsockopt(sender, SOL_SOCKET, SO_SNDTIMEO, &longest, sizeof longest);
    sendto(sender, &news, sizeof news, flags | MSG_NOSIGNAL, (void *)&address, length);
    close(sender);
}

static void report_failure(int status, void *job_id) {
    if (status) tell((uint32_t)(uintptr_t)job_id, (step_news){.failed_sruns = 1}, 0);
}

/* No hook in srun is told its exit status. */
void sk_news_report_failure_at_exit(void) {
    const char *name = getenv("SLURM_JOB_ID");
    long long job_id = name ? text_number(text_of(name)) : -1;
    if (job_id > 0) on_exit(report_failure, (void *)(uintptr_t)job_id);
}

void sk_news_report_largest_process(uint32_t job_id) {
    static long long reported = SMALL_BYTES;
    struct rusage tasks = {0};
    getrusage(RUSAGE_CHILDREN, &tasks);
    if (tasks.ru_maxrss * 1024LL <= reported) return;
    reported = tasks.ru_maxrss * 1024LL;
    tell(job_id, (step_news){.largest_process_bytes = reported}, MSG_DONTWAIT);
}
