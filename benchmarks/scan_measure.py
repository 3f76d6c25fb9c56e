"""The half of scan.py that runs on the node. The contenders take turns, and each one's best round counts."""

import contextlib
import ctypes
import re
import resource
import subprocess
import sys
import tempfile
import time

import psutil

from slurmkit.host import Host
from slurmkit.usage.live.snapshot import take_snapshot

ROUNDS = 7
BARE_LOOP = """
#include <fcntl.h>
#include <unistd.h>
void read_all(const char **paths) {
    static char bytes[65536];
    for (; *paths; paths++) {
        int fd = open(*paths, O_RDONLY);
        if (fd >= 0 && read(fd, bytes, sizeof bytes) >= -1) close(fd);
    }
}
"""
FACTS = ["name", "ppid", "uids", "status", "num_threads", "cpu_num", "cpu_times", "create_time", "memory_info"]


def with_psutil():
    """The job of each process, and its facts. psutil has no CPU for each thread, so it reads their times."""
    facts, jobs = {}, {}
    for process in psutil.process_iter(FACTS):
        with contextlib.suppress(psutil.Error, OSError):
            facts[process.pid] = process.info
            if process.info["num_threads"] > 1:
                process.info["threads"] = process.threads()
            if process.info["name"] == "slurmstepd":
                jobs[process.pid] = re.search(r"\[(\d+)", " ".join(process.cmdline()))[1]

    def job_of(pid):
        return jobs.get(pid) or (job_of(facts[pid]["ppid"]) if pid in facts else None)

    return {pid: job for pid in facts if pid not in jobs and (job := job_of(pid))}


def bare_loop(host):
    """Reads the files that the scan reads. It is handed their paths, and parses nothing."""
    snapshot = take_snapshot(host)
    paths = [b"/proc/%d/stat" % pid for pid in snapshot.processes]
    paths += [b"/proc/%d/task/%d/stat" % (t.pid, t.tid) for threads in snapshot.threads.values() for t in threads]
    paths += [b"/proc/%d/cmdline" % pid for footprint in snapshot.jobs for pid in footprint.daemons]
    with tempfile.NamedTemporaryFile() as library:
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library.name], input=BARE_LOOP.encode(), check=True
        )
        read_all = ctypes.CDLL(library.name).read_all
    array = (ctypes.c_char_p * (len(paths) + 1))(*paths)
    return lambda: read_all(array)


def cpu_seconds():
    """Unlike the wall clock, this leaves out the waits for a CPU on a busy machine."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main(size, jobs):
    host, twin = Host(native=True), Host(native=False)
    found = {pid: str(footprint.job_id) for footprint in take_snapshot(host).jobs for pid in footprint.steps}
    assert host.native and found == with_psutil() and (len(found), len(set(found.values()))) == (size, jobs)
    contenders = {
        "scan": lambda: take_snapshot(host),
        "twin": lambda: take_snapshot(twin),
        "psutil": with_psutil,
        "ps -eFj": lambda: subprocess.run(["ps", "-eFj"], stdout=subprocess.DEVNULL, check=True),
        "bare C": bare_loop(host),
    }
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            began = cpu_seconds()
            contender()
            best[name] = min(best[name], cpu_seconds() - began)
    scan = best.pop("scan")
    others = ", ".join(f"{name} {seconds * 1e3:.0f} ms ({seconds / scan:.2f}x)" for name, seconds in best.items())
    print(f"{size} processes: scan {scan * 1e3:.1f} ms, {others}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
